"""Writing LIBSVM's model files.

A file holds a kernel expansion for each pair of classes. Each support vector belongs to one class,
and has a coefficient for that class's pair with each other class.
"""

import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator, is_classifier, is_outlier_detector, is_regressor

from mercer import kernels
from mercer.backends.arrays import Array, Index, Samples
from mercer.base.hooks import get_head, has_precomputed_kernel
from mercer.base.kernel_estimator import KernelEstimator
from mercer.io.export_support import (
    UnsupportedModelError,
    create_test_samples,
    get_pair_outputs,
    split_terms_by_class,
    unwrap_estimator,
)
from mercer.kernels.algebra import Named, Scaled
from mercer.kernels.samples import to_dense
from mercer.kernels.user_defined import Precomputed
from mercer.kernels.zero_padded import ZeroPaddedKernel
from mercer.models.expansion import Expansion, FeatureModel, Terms, build_dense_expansion
from mercer.models.heads import Coupling, Head, NearestMean, Vote, compute_pair_differences
from mercer.svm.classification import NuSVC
from mercer.svm.novelty import SVDD
from mercer.svm.regression import NuSVR

#: The value or values of each header line, by its key.
type HeaderLines = dict[str, ArrayLike]

_VECTORS_PER_BATCH = 256  # that are formatted at once
#: Header lines that only a model read from LIBSVM's format has, and the attributes that hold them.
_IMPORTED_LINES = {"probA": "laplace_scale_", "prob_density_marks": "density_marks_"}


class _SupportVectors(NamedTuple):
    """An expansion in LIBSVM's layout.

    Attributes
    ----------
    header : dict
        The lines that depend on the coefficients: "rho" and, for a classifier, "label" and others.
    center_indices : ndarray of shape (n_vectors,)
        The expansion's centers in the order of the file. One center may occur in several classes.
    coef : ndarray of shape (n_vectors, n_classes - 1)
    """

    header: HeaderLines
    center_indices: Index
    coef: Array


def write_model(model: BaseEstimator, path: Path) -> None:
    """Write a fitted estimator to `path`. Raise ValueError if the format cannot represent it."""
    try:
        header, vector_lines = _convert_model(unwrap_estimator(model))
    except UnsupportedModelError as component:
        raise ValueError(
            f"LIBSVM's format does not support {component}. Try an .onnx file."
        ) from None
    with path.open("w", encoding="ascii", newline="\n") as file:
        for key, values in header.items():
            print(key, *np.ravel(values).tolist(), file=file)
        print("SV", file=file)
        file.writelines(vector_lines)


def _convert_model(model: BaseEstimator) -> tuple[HeaderLines, Iterator[str]]:
    """Return the header of the file for `model`, and a line for each support vector."""
    name = type(model).__name__
    if not isinstance(model, KernelEstimator):
        raise UnsupportedModelError(
            f"a {name}: it stores one kernel estimator, without preprocessing"
        )
    if not (is_classifier(model) or is_regressor(model) or is_outlier_detector(model)):
        raise UnsupportedModelError(
            f"a {name}, which is not a classifier, regressor or outlier detector"
        )
    expansion = _convert_to_expansion(model)
    kernel_lines, kernel_weight = _describe_kernel(expansion.kernel)
    if is_classifier(model):
        vectors = _convert_classifier(model, expansion)
    else:
        vectors = _convert_single_output(model, expansion, kernel_weight)
    header: HeaderLines = {
        "svm_type": _get_svm_type(model),
        **kernel_lines,
        "nr_class": vectors.coef.shape[1] + 1,
        "total_sv": len(vectors.center_indices),
        **vectors.header,
    }
    for key, attribute in _IMPORTED_LINES.items():
        if hasattr(model, attribute):
            header[key] = getattr(model, attribute)
    coef = vectors.coef * kernel_weight
    first_index = vars(model).get("first_index_", 1)
    return header, _format_vectors(coef, expansion.centers, vectors.center_indices, first_index)


def _get_svm_type(model: BaseEstimator) -> str:
    """Return the value of the header line "svm_type" for `model`."""
    if is_outlier_detector(model):
        return "one_class"
    if is_classifier(model):
        return "nu_svc" if type(model) is NuSVC else "c_svc"
    return "nu_svr" if type(model) is NuSVR else "epsilon_svr"


def _convert_to_expansion(model: BaseEstimator) -> Expansion:
    """Return the fitted function of `model` as an expansion, even if it has feature weights."""
    state = vars(model)
    function = state.get("model_")
    name = type(model).__name__
    if isinstance(function, Expansion):
        return function
    if not isinstance(function, FeatureModel):
        raise UnsupportedModelError(f"a {name}, which is not an expansion in one kernel")
    kernel = function.kernel
    intercept = function.compute_plain_intercept()
    outputs = np.arange(len(intercept))
    if "support_vectors_" in state:
        coef = to_dense(model.dual_coef_).T
        if is_classifier(model) and isinstance(_get_score_head(get_head(model)), Vote):
            terms = split_terms_by_class(coef, model.n_support_)
        else:
            terms = [Terms(np.arange(len(coef)), outputs, coef)]
        return Expansion(kernel, intercept, model.support_vectors_, terms)
    if type(kernel) is kernels.Linear:  # each output's weights are its one support vector
        terms = [Terms(output, output, np.ones((1, 1))) for output in outputs[:, None]]
        return Expansion(kernel, intercept, function.weights.T, terms)
    if "X_fit_" in state and "dual_coef_" in state:
        coef = model.dual_coef_.reshape(-1, len(outputs))
        return build_dense_expansion(kernel, model.X_fit_, coef, intercept)
    raise UnsupportedModelError(f"a {name} with kernel={kernel!r}, which stores no support vectors")


def _describe_kernel(kernel: kernels.Kernel) -> tuple[HeaderLines, float]:
    """Return the header lines for `kernel`, and the constant factor that they omit."""
    # Only the exact types count, since a subclass may change the formula.
    if type(kernel) is Scaled:
        header, weight = _describe_kernel(kernel.kernel)
        return header, weight * kernel.weight
    if type(kernel) is Named or type(kernel) is ZeroPaddedKernel:
        return _describe_kernel(kernel.kernel)
    header = {"kernel_type": type(kernel).__name__.lower()}
    if type(kernel) in (kernels.Linear, Precomputed):
        return header, 1.0
    if type(kernel) is kernels.RBF and not np.ptp(kernel.scale()):
        return header | {"gamma": float(np.max(kernel.scale()))}, 1.0
    if type(kernel) is kernels.Sigmoid or type(kernel) is kernels.Polynomial:
        header |= {"gamma": float(np.max(kernel.scale())), "coef0": float(kernel.coef0)}
        degree = 1.0
        if isinstance(kernel, kernels.Polynomial):
            degree = kernel.degree
            header["degree"] = int(degree)
        if not np.ptp(kernel.scale()) and degree % 1 == 0:
            return header, 1.0
    raise UnsupportedModelError(
        f"the kernel {kernel!r:.200}: it supports linear, RBF, sigmoid and polynomial kernels, "
        "with one gamma and an integer degree"
    )


def _get_score_head(head: Head) -> Head:
    """Return `head`, the rule from outputs to class scores, without any probability wrapper."""
    return head.inner if isinstance(head, Coupling) else head


def _assemble_coefficients(expansion: Expansion) -> Array:
    """Join the coefficient blocks of `expansion` into a matrix of shape (n_centers, n_outputs)."""
    coef = np.zeros((expansion.centers.shape[0], len(expansion.intercept)))
    for center_indices, outputs, term_coef in expansion.terms:
        coef[np.ix_(center_indices, outputs)] = term_coef
    return coef


def _convert_single_output(
    model: BaseEstimator, expansion: Expansion, kernel_weight: float
) -> _SupportVectors:
    """Convert the `expansion` of a regressor or an outlier detector to LIBSVM's layout.

    `kernel_weight` is the constant factor in its kernel, and so k(x, x) for an RBF kernel.
    """
    name = type(model).__name__
    if len(expansion.intercept) > 1:
        raise UnsupportedModelError(f"a {name} with several targets")
    coef = _assemble_coefficients(expansion)
    intercept = expansion.intercept
    if isinstance(model, SVDD):  # its decision function is 2f(x) − k(x, x)
        if _describe_kernel(expansion.kernel)[0]["kernel_type"] != "rbf":
            raise UnsupportedModelError("an SVDD with a kernel other than RBF")
        coef = 2 * coef
        intercept = 2 * intercept - kernel_weight
    elif not has_precomputed_kernel(model) and "n_features_in_" in vars(model):
        X = create_test_samples(model, model.n_features_in_)
        with warnings.catch_warnings(action="ignore"):  # about missing feature names
            expected = model.predict(X) if is_regressor(model) else model.decision_function(X)
        if not np.allclose(np.ravel(expected), model.model_(X)[:, 0], rtol=1e-9, atol=0):
            raise UnsupportedModelError(
                f"a {name}, whose outputs are not the values of its expansion"
            )
    support = np.flatnonzero(coef[:, 0])
    return _SupportVectors({"rho": -intercept}, support, coef[support])


def _convert_classifier(model: BaseEstimator, expansion: Expansion) -> _SupportVectors:
    """Convert `expansion`, the fitted function of the classifier `model`, to LIBSVM's layout.

    That layout is one-vs-one, so the scores of any other scheme become pairwise differences.
    """
    labels = _convert_labels(model.classes_)
    if len(labels) == 1:
        raise UnsupportedModelError("a classifier with one class")
    head = get_head(model)
    score_head = _get_score_head(head)
    is_pairwise = isinstance(score_head, Vote)
    if not is_pairwise and type(score_head) not in (Head, NearestMean):
        raise UnsupportedModelError(f"the outputs of a {type(model).__name__}")
    intercept = expansion.intercept
    pair_outputs = get_pair_outputs(len(labels))
    if is_pairwise and np.array_equal([term.outputs for term in expansion.terms], pair_outputs):
        class_blocks = [(term.centers, term.coef) for term in expansion.terms]
    else:
        coef = _assemble_coefficients(expansion)
        if not is_pairwise:
            coef, intercept = _convert_to_pairwise(score_head, coef, intercept)
        class_blocks = _assign_centers_to_classes(coef, pair_outputs)
    header: HeaderLines = {"rho": -intercept, "label": labels}
    if isinstance(head, Coupling):
        header |= {"probA": head.A, "probB": head.B}
    header["nr_sv"] = [len(center_indices) for center_indices, _ in class_blocks]
    center_indices, coef = map(np.concatenate, zip(*class_blocks, strict=True))
    return _SupportVectors(header, center_indices, coef)


def _convert_to_pairwise(head: Head, coef: Array, intercept: Array) -> tuple[Array, Array]:
    """Convert a function's `coef` and `intercept` to those of each class pair's score difference.

    `head` maps the function's outputs to class scores, and must be affine. The class with the
    highest score then wins all its pairs.
    """

    def compute_scores(values: Array) -> Array:
        return head.compute_scores(values).reshape(len(values), -1)

    coef_scores = compute_scores(coef) - compute_scores(np.zeros((1, len(intercept))))
    return compute_pair_differences(coef_scores), compute_pair_differences(
        compute_scores(intercept[None])
    )[0]


def _assign_centers_to_classes(coef: Array, pair_outputs: Index) -> list[tuple[Index, Array]]:
    """Return the indices and the coefficients of each class's support vectors.

    `coef` has shape (n_centers, n_pairs), and `pair_outputs` is from `get_pair_outputs`. The first
    class of a pair takes its positive coefficients, and the second its negative ones.
    """
    class_blocks = []
    for class_index, outputs in enumerate(pair_outputs):
        is_first_class = np.arange(len(outputs)) >= class_index
        pair_coef = coef[:, outputs]
        class_coef = np.where(is_first_class, pair_coef.clip(min=0), pair_coef.clip(max=0))
        support = np.flatnonzero(class_coef.any(axis=1))
        class_blocks.append((support, class_coef[support]))
    return class_blocks


def _convert_labels(classes: Array) -> Index:
    """Return `classes` as integers. Raise UnsupportedModelError unless they fit in 32 bits."""
    is_integral = classes.dtype.kind in "biuf" and (classes % 1 == 0).all()
    if not (is_integral and (np.abs(classes.astype(np.float64)) < 2**31).all()):
        raise UnsupportedModelError(
            f"the classes {classes.tolist()!r:.80}: its labels are 32-bit integers, such as "
            "LabelEncoder gives"
        )
    return classes.astype(np.intp)


def _format_vectors(
    coef: Array, centers: Samples, center_indices: Index, first_index: int
) -> Iterator[str]:
    """Yield a line for each row of `coef` and of ``centers[center_indices]``.

    `first_index` is the feature number of column 0. Python's float formatting round-trips exactly.
    """
    for start in range(0, len(center_indices), _VECTORS_PER_BATCH):
        batch = slice(start, start + _VECTORS_PER_BATCH)
        vectors = centers[center_indices[batch]]
        if vectors.ndim == 1:  # the columns of a precomputed matrix
            features = [[f"0:{column + 1}"] for column in vectors]
        else:
            X = sparse.csr_array(vectors, dtype=np.float64).sorted_indices()
            feature_numbers = (X.indices + first_index).tolist()
            pairs = list(map("{}:{}".format, feature_numbers, X.data.tolist(), strict=True))
            features = [pairs[begin:end] for begin, end in itertools.pairwise(X.indptr)]
        for coef_row, tokens in zip(coef[batch].tolist(), features, strict=True):
            yield " ".join([*map(str, coef_row), *tokens, "\n"])
