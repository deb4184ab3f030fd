"""Dates and durations are rejected by column name, in any container."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

import mercer
from mercer import kernels

x = np.arange(6.0)
DATES = np.arange(6).astype("M8[D]").astype("M8[ns]")
TEMPORAL_INPUTS = {
    "datetime array": DATES[:, None],
    "timedelta array": (DATES - DATES[0])[:, None],
    "list": [[1.0, datetime.date(2020, 1, day)] for day in range(1, 7)],
    "list of timedelta64": [[1.0, duration] for duration in DATES - DATES[0]],
    "pandas alone": pd.DataFrame({"when": DATES}),
    "pandas zoned": pd.DataFrame({"x": x, "when": pd.to_datetime(DATES, utc=True)}),
    "pandas period": pd.DataFrame({"x": x, "when": pd.period_range("2020", periods=6, freq="M")}),
    "pandas objects": pd.DataFrame({"x": x, "when": pd.to_datetime(DATES).date}),
}
for frame_class in (pd.DataFrame, pl.DataFrame):
    for column in (DATES, DATES - DATES[0]):
        TEMPORAL_INPUTS[f"{frame_class.__module__} {column.dtype}"] = frame_class(
            {"x": x, "when": column}
        )


@pytest.mark.filterwarnings("ignore:X has feature names")
@pytest.mark.parametrize("X", TEMPORAL_INPUTS.values(), ids=TEMPORAL_INPUTS)
def test_temporal_columns_are_rejected(X):
    fitted = mercer.KernelRidge().fit(np.ones((6, np.shape(X)[1])), x)
    calls = [kernels.RBF(), kernels.RBF().on(-1), mercer.KernelPCA().fit, fitted.predict]
    for call in [*calls, lambda X: mercer.SVR().fit(X, x), lambda X: mercer.mmd_test(X, X)]:
        with pytest.raises(ValueError, match="dates, times or durations"):
            call(X)


def test_temporal_column_is_named_in_the_error_unless_unused(frame_class):
    table = frame_class({"x": x, "when": DATES})
    with pytest.raises(ValueError, match=r"\['when'\]"):
        mercer.KernelRidge().fit(table, x)
    np.testing.assert_allclose(kernels.RBF(1.0).on("x")(table), np.exp(-((x - x[:, None]) ** 2)))
    assert (
        mercer.KernelRidge(1e-9, kernel=kernels.RBF(1.0).on("x")).fit(table, x).score(table, x)
        > 0.999
    )
