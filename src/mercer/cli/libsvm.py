"""The predict command for a LIBSVM model file."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mercer.backends.arrays import SparseMatrix
from mercer.backends.runtime.device import use_device
from mercer.base.hooks import has_precomputed_kernel
from mercer.cli import inputs
from mercer.columns.vectors import SPARSE_COLUMN_NAME, build_sparse_matrix, find_used_features
from mercer.io.libsvm.model_reader import MAX_FEATURES, predict_inlier_probability
from mercer.io.readers.table import read_batches

#: An SVC, NuSVC, SVR, NuSVR or OneClassSVM, with the attributes that the LIBSVM reader adds.
type LibsvmModel = Any
#: What ``svm-train -b 1`` adds to a classifier, a one-class model and a regressor.
_PROBABILITY_ATTRIBUTES = "predict_proba", "density_marks_", "laplace_scale_"


def predict_batches(model: LibsvmModel, options: Namespace) -> Iterator[pd.DataFrame]:
    """Yield the output of `model` for each batch of the LIBSVM text in ``options.data``."""
    for name in ("deviations", "interval", "scheduler"):
        if getattr(options, name):
            raise ValueError(f"--{name} is not supported for the LIBSVM model {options.source}.")
    if options.probabilities and not any(hasattr(model, name) for name in _PROBABILITY_ATTRIBUTES):
        raise ValueError(
            f"--probabilities: {options.source} has no probability estimates. Train it with -b 1."
        )
    if options.probabilities and hasattr(model, "laplace_scale_"):
        scale = model.laplace_scale_
        print(f"The errors follow a Laplace distribution, sigma={scale:g}.", file=sys.stderr)
    if hasattr(model, "probability"):
        model.probability = options.probabilities  # svm-predict votes, unless it is given -b 1
    with use_device(options.device):  # which raises for an unavailable device
        model.device = options.device
    for table in read_batches(options.data, **inputs.get_reader_options(options)):
        X = _build_feature_matrix(table, model)
        result = pd.DataFrame({"prediction": model.predict(X)}, table.index)
        if options.probabilities and hasattr(model, "density_marks_"):
            result["probability normal"] = predict_inlier_probability(model, X)
            result["probability outlier"] = 1 - result["probability normal"]
        elif options.probabilities and hasattr(model, "classes_"):
            result[[f"probability {label}" for label in model.classes_]] = model.predict_proba(X)
        yield inputs.prepend_input_columns(result, table, options.keep)


def _build_feature_matrix(table: pd.DataFrame, model: LibsvmModel) -> SparseMatrix:
    """Convert a LIBSVM `table` to a CSR matrix whose first column is `model`'s first feature."""
    if not table.attrs.get("libsvm"):
        raise ValueError("A LIBSVM model has numbered features, and so needs LIBSVM text as DATA.")
    if SPARSE_COLUMN_NAME in table:
        features = find_used_features(table[SPARSE_COLUMN_NAME])
        X = build_sparse_matrix(table[SPARSE_COLUMN_NAME], features)
    else:
        names = [name for name in table if name.isdecimal()]
        X = sparse.csr_array(table[names].to_numpy(np.float64))
        features = np.array(names, np.intp)
    last_feature = int(features.max(initial=1))
    if last_feature >= MAX_FEATURES:
        raise ValueError(f"There is a feature {last_feature:,}, and the limit is {MAX_FEATURES:,}.")
    if has_precomputed_kernel(model):
        # Feature 0 is a serial number, and feature j is k(x, training row j).
        if (last_required := int(model.support_.max(initial=0)) + 1) > last_feature:
            raise ValueError(
                f"The model has a precomputed kernel, so each row needs the kernel values 1 to "
                f"{last_required:,}; the last feature in this file is {last_feature:,}."
            )
        shape = X.shape[0], last_feature + 1
        return sparse.csr_array((X.data, features[X.indices], X.indptr), shape)[:, 1:]
    # For a model that starts at feature 1, feature 0 becomes an extra column after its last.
    first_feature = model.first_index_
    extra_column = max(last_feature + 1, model.support_vectors_.shape[1])
    columns = np.where(features < first_feature, extra_column, features - first_feature)
    shape = X.shape[0], int(columns.max(initial=0)) + 1
    return sparse.csr_array((X.data, columns[X.indices], X.indptr), shape)
