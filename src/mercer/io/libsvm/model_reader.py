"""Reading LIBSVM's model files: a header of keys and values, "SV", and a line for each vector.

A ValueError from this module has a clause as its message, which `load` appends to the file name.
"""

import io
from collections.abc import Collection, Iterator
from typing import IO

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator

import mercer
from mercer import kernels
from mercer.backends.arrays import Array, Index, Input
from mercer.base.hooks import mark_fitted
from mercer.base.kernel_names import NAMED_KERNELS
from mercer.base.labels import MAX_CLASSES
from mercer.io.export_support import split_terms_by_class
from mercer.io.readers.libsvm import (
    CHARACTERS_PER_BATCH,
    LINE_OVERHEAD,
    TokenizedLine,
    parse_features,
)
from mercer.kernels.samples import densify_if_faster, to_canonical, to_dense
from mercer.kernels.user_defined import Precomputed
from mercer.kernels.zero_padded import ZeroPaddedKernel
from mercer.models.expansion import Expansion, FeatureModel, Terms
from mercer.svm.pairs import build_pair_table

_ESTIMATOR_OF_SVM_TYPE = {
    "c_svc": mercer.SVC,
    "nu_svc": mercer.NuSVC,
    "one_class": mercer.OneClassSVM,
    "epsilon_svr": mercer.SVR,
    "nu_svr": mercer.NuSVR,
}
_KERNEL_TYPES = ("linear", "polynomial", "rbf", "sigmoid", "precomputed")
_HEADER_KEYS = {
    *("svm_type", "kernel_type", "degree", "gamma", "coef0", "nr_class", "total_sv", "rho"),
    *("label", "probA", "probB", "prob_density_marks", "nr_sv"),
}
MAX_FEATURES = 10**8
_MAX_DEGREE = 1000
_MAX_HEADER_LINES = 999  # beyond which even a blank line is an error
_MAX_HEADER_LINE_CHARACTERS = 32 * MAX_CLASSES**2 // 2  # a number for each pair of classes
_N_DENSITY_THRESHOLDS = 10  # in the line "prob_density_marks"
# A linear model is collapsed to dense weights if they number at most this multiple of the support
# vectors' nonzeros, or are few anyway.
_MAX_WEIGHTS_PER_NONZERO = 64
_MAX_SMALL_WEIGHTS = 2**20


class _ModelHeader(dict[str, list[str]]):
    """The tokens of each header line, by the line's key."""

    def __missing__(self, key: str) -> list[str]:
        raise ValueError(f"its header has no line {key!r}")

    def parse_choice(self, key: str, choices: Collection[str]) -> str:
        """Return the value of the line `key`, which must be one of `choices`."""
        value = " ".join(self[key])
        if value not in choices:
            raise ValueError(f"its {key} must be one of {', '.join(choices)}; got {value!r:.40}")
        return value

    def parse_floats(self, key: str, n_values: int) -> Array:
        """Return the `n_values` finite numbers on the line `key`."""
        if len(self[key]) != n_values:
            raise ValueError(f"its line {key!r} must have {n_values} values; got {len(self[key])}")
        return _parse_finite_floats(self[key], f"its line {key!r}")

    def parse_integers(
        self, key: str, n_values: int = 1, minimum: int = 0, maximum: int = 2**31
    ) -> Index:
        """Return the `n_values` integers on the line `key`, each within the inclusive bounds."""
        values = self.parse_floats(key, n_values)
        if (values % 1).any() or values.min() < minimum or values.max() > maximum:
            raise ValueError(
                f"its line {key!r} must contain integers from {minimum:,} to {maximum:,}"
            )
        return values.astype(np.intp)


def _parse_finite_floats(tokens: list[str], location: str) -> Array:
    """Convert `tokens` to finite numbers. An error message names their `location` in the file."""
    try:
        values = np.array(tokens, np.float64)
    except ValueError as error:
        raise ValueError(f"{location} must contain numbers: {error!s:.80}") from None
    if not np.isfinite(values).all():
        raise ValueError(f"{location} contains NaN or infinity")
    return values


def read_model(file: IO[bytes]) -> BaseEstimator:
    """Read `file` into a fitted estimator that predicts as ``svm-predict`` does."""
    with io.TextIOWrapper(file, "utf-8-sig") as text:
        header, n_header_lines = _read_header(text)
        svm_type = header.parse_choice("svm_type", _ESTIMATOR_OF_SVM_TYPE)
        model: BaseEstimator = _ESTIMATOR_OF_SVM_TYPE[svm_type]()
        is_classifier = svm_type in ("c_svc", "nu_svc")
        class_bounds = (1, MAX_CLASSES) if is_classifier else (2, 2)
        n_classes = int(header.parse_integers("nr_class", 1, *class_bounds)[0])
        intercept = -header.parse_floats("rho", n_classes * (n_classes - 1) // 2)
        n_vectors = int(header.parse_integers("total_sv")[0])
        if n_classes == 1 and n_vectors:
            raise ValueError(f"it has one class, so its total_sv must be 0; got {n_vectors}")
        model.kernel_ = _configure_kernel(header, model)
        lines = enumerate(text, n_header_lines + 1)
        coef, X = _read_support_vectors(lines, n_vectors, n_classes - 1)

    model.n_support_ = np.array([n_vectors], np.int32)
    if is_classifier:
        order, coef, intercept = _sort_classes(header, model, n_classes, coef, intercept)
        X = X[order]
    elif svm_type == "one_class":
        model.offset_ = -intercept
        if "prob_density_marks" in header:
            model.density_marks_ = header.parse_floats("prob_density_marks", _N_DENSITY_THRESHOLDS)
    elif "probA" in header:
        model.laplace_scale_ = header.parse_floats("probA", 1).item()
    if n_classes == 1:  # there is no pair of classes: a negative constant selects the first class
        coef = np.zeros((0, 1))
        intercept = np.array([-1.0])
    if n_classes > 2:
        terms = split_terms_by_class(coef, model.n_support_)
    else:
        terms = [Terms(np.arange(n_vectors), np.arange(1), coef)]
    model.dual_coef_ = coef.T
    model.intercept_ = intercept
    if isinstance(model.kernel_, Precomputed):
        model.model_ = _build_precomputed_function(model, X, terms)
    else:
        model.model_ = _build_vector_function(model, X, terms)
    mark_fitted(model)
    return model


def predict_inlier_probability(model: BaseEstimator, X: Input) -> Array:
    """Return the probability of "normal" that ``svm-predict -b 1`` gives for a one-class model.

    The decision value is binned by the file's ``prob_density_marks`` (Que and Lin's method).
    """
    bins = np.searchsorted(model.density_marks_, model.decision_function(X), side="right")
    return np.asarray(np.clip(bins / _N_DENSITY_THRESHOLDS, 0.001, 0.999))


def _read_header(text: IO[str]) -> tuple[_ModelHeader, int]:
    """Read `text` up to the line "SV". Return the header and the number of lines read."""
    header = _ModelHeader()
    lines = iter(lambda: text.readline(_MAX_HEADER_LINE_CHARACTERS), "")
    for line_number, line in enumerate(lines, 1):
        key, *values = line.split() or [""]
        if key == "SV" and not values:
            return header, line_number
        if key == "solver_type":
            raise ValueError("it is a LIBLINEAR model")
        if not key and line_number <= _MAX_HEADER_LINES:
            continue
        if key in header or key not in _HEADER_KEYS:
            raise ValueError(f"line {line_number} has the unknown or repeated key {key!r:.40}")
        header[key] = values
    raise ValueError("it has no line 'SV'")


def _configure_kernel(header: _ModelHeader, model: BaseEstimator) -> kernels.Kernel:
    """Return the kernel in `header`, and set its parameters on `model` for any later fit."""
    name = header.parse_choice("kernel_type", _KERNEL_TYPES)
    create_kernel, parameter_names = NAMED_KERNELS[name]
    parameters = {key: header.parse_floats(key, 1).item() for key in parameter_names}
    if "degree" in parameters:
        parameters["degree"] = header.parse_integers("degree", maximum=_MAX_DEGREE).item()
    if parameters.get("gamma", 0) < 0:
        raise ValueError(f"its gamma must not be negative; got {parameters['gamma']}")
    model.set_params(kernel="poly" if name == "polynomial" else name, **parameters)
    return create_kernel(**parameters)


def _read_support_vectors(
    lines: Iterator[tuple[int, str]], n_vectors: int, n_coefs: int
) -> tuple[Array, sparse.csr_array]:
    """Parse numbered `lines`, each with `n_coefs` coefficients and then index:value pairs.

    Returns
    -------
    coef : ndarray of shape (n_vectors, n_coefs)
    X : sparse array of shape (n_vectors, largest index + 1)
    """
    coef_rows: list[Array] = []
    blocks = [sparse.csr_array((0, 1))]
    batch = list[TokenizedLine]()
    n_characters = 0
    for line_number, line in lines:
        if not (tokens := line.split()):
            continue
        if len(coef_rows) == n_vectors:
            raise ValueError(f"line {line_number} exceeds its total_sv of {n_vectors:,}")
        if len(tokens) < n_coefs or not line[-1].isspace():
            raise ValueError(f"line {line_number} is truncated")
        coef_rows.append(_parse_finite_floats(tokens[:n_coefs], f"the start of line {line_number}"))
        batch.append((line_number, tokens[n_coefs - 1 :]))  # the last one stands for the label
        n_characters += len(line) + LINE_OVERHEAD
        if n_characters > CHARACTERS_PER_BATCH or len(coef_rows) == n_vectors:
            blocks.append(sparse.csr_array(parse_features(batch)))
            batch = []
            n_characters = 0
    if len(coef_rows) < n_vectors:
        raise ValueError(f"it ends after {len(coef_rows):,} of its {n_vectors:,} support vectors")
    n_columns = max(block.shape[1] for block in blocks)
    if n_columns > MAX_FEATURES:
        raise ValueError(f"it has feature {n_columns - 1:,}, and the limit is {MAX_FEATURES:,}")
    for block in blocks:
        block.resize((block.shape[0], max(n_columns, 2)))
    X = sparse.vstack(blocks, format="csr")
    if not np.isfinite(X.data).all():
        raise ValueError("a support vector contains NaN or infinity")
    return np.vstack([np.zeros((0, n_coefs)), *coef_rows]), X


def _sort_classes(
    header: _ModelHeader, model: BaseEstimator, n_classes: int, coef: Array, intercept: Array
) -> tuple[Index, Array, Array]:
    """Reorder a classifier from the file's class order to sorted order, as in scikit-learn.

    This sets the class and probability attributes of `model`. Where the two classes of a pair
    change order, the pair's decision function changes sign.

    Returns
    -------
    order : ndarray of shape (n_vectors,)
        The file's support vectors, in their new order.
    coef : ndarray of shape (n_vectors, n_classes - 1)
    intercept : ndarray of shape (n_pairs,)
    """
    labels = header.parse_integers("label", n_classes, minimum=-(2**31))
    n_support = header.parse_integers("nr_sv", n_classes)
    if len(set(labels)) < n_classes or n_support.sum() != len(coef):
        raise ValueError("its labels repeat, or its line 'nr_sv' does not sum to total_sv")
    file_indices = np.argsort(labels)  # of each sorted class
    first, second = np.triu_indices(n_classes, 1)
    file_pairs = build_pair_table(n_classes)[file_indices[first], file_indices[second]]
    pair_signs = np.where(file_indices[first] < file_indices[second], 1.0, -1.0)
    offsets = np.cumsum(n_support) - n_support
    row_blocks = []
    coef_blocks = []
    for class_index, file_index in enumerate(file_indices):
        rows = offsets[file_index] + np.arange(n_support[file_index])
        opponents = np.delete(file_indices, class_index)
        is_swapped = (opponents < file_index) != (np.arange(n_classes - 1) < class_index)
        columns = opponents - (opponents > file_index)
        row_blocks.append(rows)
        coef_blocks.append(coef[rows][:, columns] * np.where(is_swapped, -1.0, 1.0))

    model.classes_ = labels[file_indices]
    model.class_weight_ = np.ones(n_classes)
    model.n_support_ = n_support[file_indices].astype(np.int32)
    model.label_places_ = file_indices
    model._pairwise = n_classes > 2  # noqa: SLF001
    if "probA" in header or "probB" in header:
        model.probability = True
        model.probA_ = header.parse_floats("probA", len(file_pairs))[file_pairs]
        model.probB_ = pair_signs * header.parse_floats("probB", len(file_pairs))[file_pairs]
    sign = 1.0 if n_classes > 2 else -1.0  # a binary decision value is positive for class 1
    order = np.concatenate(row_blocks)
    return order, sign * np.vstack(coef_blocks), sign * pair_signs * intercept[file_pairs]


def _build_precomputed_function(
    model: BaseEstimator, X: sparse.csr_array, terms: list[Terms]
) -> Expansion:
    """Return the fitted function for a precomputed kernel, and set the support of `model`.

    Column 0 of `X` has each support vector's number among the training rows, from 1.
    """
    model.first_index_ = 1
    serial_numbers = to_dense(X[:, [0]]).ravel()
    if (serial_numbers % 1).any() or not ((serial_numbers >= 1) & (serial_numbers < 2**31)).all():
        raise ValueError("each support vector of a precomputed kernel needs 0: and its row number")
    model.support_ = (serial_numbers - 1).astype(np.int32)
    model.support_vectors_ = np.empty((0, 0))
    centers = model.support_.astype(np.intp) if len(serial_numbers) else np.zeros(1, np.intp)
    return Expansion(model.kernel_, model.intercept_, centers, terms)


def _build_vector_function(
    model: BaseEstimator, X: sparse.csr_array, terms: list[Terms]
) -> Expansion | FeatureModel:
    """Return the fitted function with the support vectors `X`, and set them on `model`."""
    model.first_index_ = int(not (X.indices == 0).any())
    X = to_canonical(X[:, model.first_index_ :])
    model.support_vectors_ = densify_if_faster(X)
    n_vectors, n_features = X.shape
    n_outputs = len(model.intercept_)
    kernel = ZeroPaddedKernel(model.kernel_, n_features)
    max_weights = max(_MAX_WEIGHTS_PER_NONZERO * X.nnz, _MAX_SMALL_WEIGHTS)
    if isinstance(model.kernel_, kernels.Linear) and n_outputs * n_features <= max_weights:
        weights = np.zeros((n_features, n_outputs))
        for rows, outputs, coef in terms:
            weights[:, outputs] += X[rows].T @ coef
        return FeatureModel(kernel, model.intercept_, weights, None)
    centers = model.support_vectors_ if n_vectors else sparse.csr_array((1, n_features))
    return Expansion(kernel, model.intercept_, centers, terms)
