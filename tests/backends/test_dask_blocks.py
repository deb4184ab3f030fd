"""Lazy predictions on Dask collections."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import mercer
from tests.oracles import assert_close


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("as_frame", [False, True])
@pytest.mark.parametrize(
    "step",
    [OneHotEncoder(), OneHotEncoder(handle_unknown="warn"), FunctionTransformer(np.log)],
    ids=repr,
)
def test_predict_supports_a_pipeline_that_is_undefined_at_zero(step, as_frame, rng):
    X = rng.integers(1, 4, (40, 2))
    y = X.sum(axis=1)
    X = pd.DataFrame(X, columns=["a", "b"]) if as_frame else X
    model = mercer.KernelSearchCV(make_pipeline(step, mercer.SVR()), {"svr__C": [1]}, cv=2).fit(
        X, y
    )
    collection = dd.from_pandas(X, 3) if as_frame else da.from_array(X, ((0, 25, 15), 2))
    assert_close(model.predict(collection).compute(), model.predict(X), 1e-12)


def test_numeric_partitions_are_not_computed_early(rng):
    def raise_on_read():
        raise OSError("the partition was read")

    X = rng.normal(size=(20, 2))
    model = mercer.SVR().fit(X, X[:, 0])
    predictions = model.predict(da.from_delayed(dask.delayed(raise_on_read)(), (5, 2), float))
    with pytest.raises(OSError, match="the partition was read"):
        predictions.compute()
    with pytest.raises(ValueError, match="X has 3 features"):
        model.predict(da.ones((5, 3)))
