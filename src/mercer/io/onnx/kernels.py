"""Kernels and fitted functions in a graph. A vector kernel's own formula runs on symbols."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from mercer import kernels
from mercer.backends.arrays import Array, Index, Indexer, Samples
from mercer.backends.codegen.pairings import DOT, SQUARED_DISTANCE, KernelSpec
from mercer.io.export_support import UnsupportedModelError
from mercer.io.onnx.tensors import VALUES_PER_BATCH, Symbolic
from mercer.kernels import algebra
from mercer.kernels.base import Kernel
from mercer.kernels.dot import ShiftedLinear
from mercer.kernels.fourier import FourierBasis
from mercer.kernels.learning.fold import KernelPath, combine_values, fold_kernel
from mercer.kernels.samples import to_canonical, to_dense
from mercer.kernels.vector import VectorKernel
from mercer.kernels.zero_padded import ZeroPaddedKernel
from mercer.models.expansion import Expansion, FeatureModel, Model, Terms

_MIN_BATCH_ROWS = 64  # for efficient matrix products
_NEGATIVE_TOLERANCE = 1e-6  # by which rounding in an earlier step may take a zero below zero
#: The composite kernels whose features follow from those of their operands.
_FEATURE_COMPOSITES = (
    algebra.Sum,
    algebra.Scaled,
    algebra.OnColumns,
    algebra.Named,
    ZeroPaddedKernel,
)
_COMPOSITES = (*_FEATURE_COMPOSITES, algebra.Product, algebra.Power)


def evaluate_model(model: Model, X: Symbolic, n_features: int) -> Symbolic:
    """Return the outputs of a fitted function at `X`, of shape (n_samples, n_outputs)."""
    if type(model) is FeatureModel:
        return _evaluate_feature_model(model, X, n_features)
    if type(model) is not Expansion:
        raise UnsupportedModelError(f"a fitted function of type {type(model).__name__}")
    return _evaluate_expansion(model, X)


def _evaluate_feature_model(model: FeatureModel, X: Symbolic, n_features: int) -> Symbolic:
    """Return (φ(X) − origin) @ weights + intercept for `model`, computed in batches of rows."""
    origin = 0 if model.origin is None else to_dense(model.origin)

    def evaluate_batch(batch: Symbolic) -> Symbolic:
        features = compute_features(model.kernel, batch, n_features)
        return (features - origin) @ model.weights + model.intercept

    return X.map_batches(evaluate_batch, model.weights.shape[0] // _MIN_BATCH_ROWS)


def _evaluate_expansion(model: Expansion, X: Symbolic) -> Symbolic:
    """Return k(X, centers) @ coef + intercept for `model`, computed in batches of rows."""
    if model.centers.dtype == object or model.centers.ndim == 1:
        raise UnsupportedModelError(
            f"the kernel {model.kernel!r:.200} on samples that are not vectors"
        )
    centers = to_canonical(model.centers)
    n_outputs = len(model.intercept)

    def evaluate_batch(batch: Symbolic) -> Symbolic:
        K = compute_matrix(model.kernel, batch, centers)
        return _sum_terms(K, model.terms, n_outputs) + model.intercept if model.terms else K

    values_per_row = min(centers.shape[0] + n_outputs, VALUES_PER_BATCH // _MIN_BATCH_ROWS)
    return X.map_batches(evaluate_batch, values_per_row)


def evaluate_model_diagonal(model: Model, X: Symbolic, n_features: int) -> Symbolic:
    """Return k(x, x) for each row of `X`, as a column, with any feature centering of `model`."""
    if isinstance(model, FeatureModel) and model.origin is not None:
        centered = compute_features(model.kernel, X, n_features) - model.origin
        return np.square(centered).sum(1, keepdims=True)
    return compute_diagonal(model.kernel, X, n_features)


def _sum_terms(K: Symbolic, terms: Sequence[Terms], n_outputs: int) -> Symbolic:
    """Multiply the kernel matrix `K` by the coefficient blocks `terms`, and sum them by output.

    The result has `n_outputs` columns. Several blocks may contribute to one output, as both classes
    of a one-vs-one pair do.
    """
    terms = [term for term in terms if len(term.centers)]
    products = [K[:, _convert_to_slice(term.centers)] @ term.coef for term in terms]
    output_of_column = np.concatenate([np.arange(0), *(term.outputs for term in terms)])
    if len(products) == 1 and np.array_equal(output_of_column, np.arange(n_outputs)):
        return products[0]
    # sources[i, j] is the i-th column that contributes to output j, or else a column of zeros.
    order = np.argsort(output_of_column, kind="stable")
    counts = np.bincount(output_of_column, minlength=n_outputs)
    ranks = np.arange(len(order)) - (np.cumsum(counts) - counts).repeat(counts)
    sources = np.full((counts.max(initial=1), n_outputs), len(output_of_column))
    sources[ranks, output_of_column[order]] = order
    return np.hstack([*products, K.broadcast_row(0)]).take(sources, 1).sum(1)


def _convert_to_slice(indices: Index) -> Indexer:
    """Return `indices` as a slice if they are consecutive, and otherwise unchanged."""
    is_consecutive = (np.diff(indices) == 1).all()
    return slice(int(indices[0]), int(indices[-1]) + 1) if is_consecutive else indices


def _is_composite(kernel: Kernel) -> bool:
    """Return whether `kernel` is a sum, product, power or wrapper of other kernels.

    Subclasses count too: if one changes the formula, verification rejects the graph.
    """
    return isinstance(kernel, _COMPOSITES)


def _select_columns(X: Symbolic, path: KernelPath) -> Symbolic:
    """Return the columns of `X` that the sub-kernel at `path` receives."""
    return X if path.columns is None else X[:, path.columns]


def _count_columns(n_features: int, path: KernelPath) -> int:
    """Return how many of the root kernel's `n_features` columns the sub-kernel at `path` has."""
    return n_features if path.columns is None else len(path.columns)


def compute_matrix(kernel: Kernel, X: Symbolic, centers: Samples) -> Symbolic:
    """Return k(X, centers), of shape (n_samples, n_centers), for constant `centers`."""

    def visit_leaf(leaf: Kernel, path: KernelPath) -> Symbolic:
        return _compute_leaf_matrix(leaf, _select_columns(X, path), path.select_columns(centers))

    return fold_kernel(kernel, visit_leaf, combine_values, _is_composite)


def _compute_leaf_matrix(kernel: Kernel, X: Symbolic, centers: Samples) -> Symbolic:
    """Return k(X, centers) for a kernel that is not an arithmetic combination of others."""
    n_centers, n_features = centers.shape
    match kernel:
        case algebra.Constant():
            return X.broadcast_row(np.full(n_centers, kernel.value))
        case algebra.Normalized():
            inverse_norms = _compute_inverse_sqrt(compute_diagonal(kernel.kernel, X, n_features))
            center_inverse_norms = kernel.prepare_samples(centers)[1]
            return inverse_norms * compute_matrix(kernel.kernel, X, centers) * center_inverse_norms
        case kernels.Tanimoto() | kernels.MinMax():
            overlap = _get_overlap_kernel(kernel)
            intersection = compute_matrix(overlap, X, centers)
            sizes = compute_diagonal(overlap, X, n_features)
            union = (
                sizes + overlap.compute_diagonal(overlap.prepare_samples(centers)) - intersection
            )
            return np.where(union > 0, intersection / union, 0)
        case kernels.ANOVA():
            return X.map_batches(
                lambda batch: _compute_anova(kernel, batch, batch.graph.convert_to_dense(centers)),
                n_centers * n_features,
            )
    kernel = _check_vector_kernel(kernel)
    X = _prepare_samples(kernel, X)
    prepared_centers = kernel.prepare_samples(centers)
    return trace_function(
        kernel, lambda X: evaluate_kernel_spec(kernel.build_spec(), X, prepared_centers.T), X
    )


def compute_diagonal(kernel: Kernel, X: Symbolic, n_features: int) -> Symbolic:
    """Return k(x, x) for each row of `X`, as a column."""

    def visit_leaf(leaf: Kernel, path: KernelPath) -> Symbolic:
        n_columns = _count_columns(n_features, path)
        return _compute_leaf_diagonal(leaf, _select_columns(X, path), n_columns)

    return fold_kernel(kernel, visit_leaf, combine_values, _is_composite)


def _compute_leaf_diagonal(kernel: Kernel, X: Symbolic, n_features: int) -> Symbolic:
    """Return k(x, x) for a kernel that is not an arithmetic combination of others."""
    match kernel:
        case algebra.Constant():
            return X.broadcast_row(kernel.value)
        case algebra.Normalized():
            return np.sign(compute_diagonal(kernel.kernel, X, n_features))
        case FourierBasis():
            return X.broadcast_row(kernel.variance)
        case kernels.Tanimoto() | kernels.MinMax():
            return np.sign(compute_diagonal(_get_overlap_kernel(kernel), X, n_features))
        case kernels.ANOVA():
            return X.broadcast_row(np.sum(kernel.weights))
    kernel = _check_vector_kernel(kernel)
    X = _prepare_samples(kernel, X)
    spec = kernel.build_spec()
    t = (spec.pairing.term(X, X) * spec.weights).sum(1, keepdims=True)
    return trace_function(kernel, spec.profile, t)


def compute_features(kernel: Kernel, X: Symbolic, n_features: int) -> Symbolic:
    """Return φ(X), for a kernel with an explicit feature map. `X` has `n_features` columns."""

    def visit_leaf(leaf: Kernel, path: KernelPath) -> Symbolic:
        n_columns = _count_columns(n_features, path)
        return _compute_leaf_features(leaf, _select_columns(X, path), n_columns)

    return fold_kernel(
        kernel, visit_leaf, _combine_features, lambda node: isinstance(node, _FEATURE_COMPOSITES)
    )


def _combine_features(kernel: Kernel, operands: dict[str, Symbolic], path: KernelPath) -> Symbolic:
    """Return the features of a composite `kernel`, from those of its `operands`, by name.

    `path` is unused; `fold_kernel` passes it.
    """
    match kernel:
        case algebra.Sum():
            return np.hstack([operands["k1"], operands["k2"]])
        case algebra.Scaled():
            return operands["kernel"] * math.sqrt(kernel.weight)
    return operands["kernel"]


def _compute_leaf_features(kernel: Kernel, X: Symbolic, n_features: int) -> Symbolic:
    """Return φ(X) for a kernel that is not a sum or a multiple of others."""
    match kernel:
        case algebra.Constant():
            return X.broadcast_row(math.sqrt(kernel.value))
        case algebra.Normalized():
            inverse_norms = _compute_inverse_sqrt(compute_diagonal(kernel.kernel, X, n_features))
            return compute_features(kernel.kernel, X, n_features) * inverse_norms
        case kernels.Polynomial():
            # Each feature is a monomial in x and 1, whose coefficient is its value at x = 1.
            columns = range(n_features + (kernel.coef0 > 0))
            monomials = itertools.combinations_with_replacement(columns, int(kernel.degree))
            factor_columns = np.array(list(monomials), np.intp).T
            augmented = np.hstack([X, X.broadcast_row(1)])
            coefficients = X.broadcast_row(kernel.compute_features(np.ones((1, n_features))))
            return math.prod((augmented[:, index] for index in factor_columns), start=coefficients)
    kernel = _check_vector_kernel(kernel)
    return trace_function(kernel, kernel.compute_features, _prepare_samples(kernel, X))


def _get_overlap_kernel(kernel: Kernel) -> VectorKernel:
    """Return the kernel that measures the intersection in a Tanimoto or MinMax `kernel`."""
    return kernels.Linear() if isinstance(kernel, kernels.Tanimoto) else kernels.Intersection()


def _compute_anova(kernel: kernels.ANOVA, X: Symbolic, centers: Array) -> Symbolic:
    """Return an ANOVA kernel's matrix, by dynamic programming over the order of interaction."""
    n_features = centers.shape[1]
    gammas = np.full(n_features, kernel.gamma)[:, None]
    factors = np.exp(-gammas * np.square(X[:, :, None] - centers.T))
    # subset_sums[:, j] sums over the feature subsets of the current order whose last member is j.
    subset_sums = factors
    total = 0.0
    for order, weight in enumerate(kernel.weights, 1):
        total = total + subset_sums.sum(1) * (weight / math.comb(n_features, order))
        if order < kernel.degree:
            subset_sums = factors * subset_sums.apply_operator("CumSum", 1, exclusive=1)
    return total


def _compute_inverse_sqrt(values: Symbolic) -> Symbolic:
    """Return 1 / √values, or 0 where `values` is not positive."""
    return 1 / np.sqrt(np.where(values > 0, values, np.inf))


def _check_vector_kernel(kernel: Kernel) -> VectorKernel:
    """Return `kernel` if it is a scalar function of a sum over features, as RBF is.

    Otherwise raise UnsupportedModelError.
    """
    if (
        not isinstance(kernel, VectorKernel)
        or type(kernel).build_tiles is not VectorKernel.build_tiles
    ):
        raise UnsupportedModelError(
            f"the kernel {kernel!r:.200}, which is not a formula on vectors"
        )
    return kernel


def _prepare_samples(kernel: VectorKernel, X: Symbolic) -> Symbolic:
    """Return the symbolic equivalent of ``kernel.prepare_samples(X)``, a transform of each row."""
    prepare = type(kernel).prepare_samples
    if isinstance(kernel, ShiftedLinear | FourierBasis):
        X = X - to_dense(kernel.origin)
        return np.hstack([X, X.broadcast_row(1)]) if isinstance(kernel, FourierBasis) else X
    if isinstance(kernel, kernels.Periodic) and prepare is kernels.Periodic.prepare_samples:
        angle = np.fmod(X, kernel.period) * (2 * np.pi / kernel.period)
        return np.hstack([np.cos(angle), np.sin(angle)])
    if prepare is kernels.Intersection.prepare_samples:
        message = f"{type(kernel).__name__} does not accept negative values"
        return np.maximum(X.assert_all(X >= -_NEGATIVE_TOLERANCE, message), 0)
    return (
        X
        if prepare is VectorKernel.prepare_samples
        else trace_function(kernel, kernel.prepare_samples, X)
    )


def trace_function(
    owner: object, function: Callable[[Symbolic], Symbolic], X: Symbolic
) -> Symbolic:
    """Call `function`, which may be user code, on the symbolic tensor `X`, and return the result.

    If it does not support tensors, raise UnsupportedModelError with the repr of `owner`.
    """
    try:
        return function(X)
    except (TypeError, AttributeError, UnsupportedModelError) as error:
        raise UnsupportedModelError(f"the formula of {owner!r:.200} ({error})") from None


def evaluate_kernel_spec(spec: KernelSpec, X: Symbolic, C: Samples) -> Symbolic:
    """Return the kernel matrix profile(Σₖ wₖ term(xₖ, cₖ)) between `X` and the centers `C`.

    `spec` has the per-feature term, the weights w and the scalar function `profile`. `X` has shape
    (n_samples, n_features), and the constant `C` (n_features, n_centers).
    """
    weights = spec.weights
    if spec.pairing is DOT:
        return spec.profile((X * weights if spec.weighted else X) @ C)
    C = X.graph.convert_to_dense(C)
    weights = np.broadcast_to(weights, len(C))
    if spec.pairing is SQUARED_DISTANCE:
        origin = np.median(C, axis=1)
        B = C - origin[:, None]
        squared_norms = weights @ B**2
        if _is_expanded_distance_accurate(spec, squared_norms, X.graph.root.kernel_tolerance):
            A = X - origin
            t = (A * A) @ weights[:, None] + squared_norms + A @ (-2 * weights[:, None] * B)
            return spec.profile(np.maximum(t, 0))

    def sum_pairing(batch: Symbolic) -> Symbolic:
        """Return Σₖ wₖ term(xₖ, cₖ) for each row x of `batch` and each center c."""
        return (weights[None] @ spec.pairing.term(batch[:, :, None], C))[:, 0]

    return spec.profile(X.map_batches(sum_pairing, C.size))


def _is_expanded_distance_accurate(
    spec: KernelSpec, squared_norms: Array, tolerance: float
) -> bool:
    """Test whether ‖a‖² + ‖b‖² − 2a·b can replace ‖a − b‖² in the kernel formula `spec`.

    Its rounding error grows with `squared_norms`, those of the centers about their median, and must
    change the kernel by less than the relative `tolerance`.
    """
    rounding_error = 4 * np.finfo(np.float64).eps * squared_norms.max()
    t = np.r_[0, rounding_error * np.geomspace(1, 1e16, 200)]
    exact = spec.evaluate_profile(t)
    perturbed = spec.evaluate_profile(t + rounding_error)
    return bool(np.abs(perturbed - exact).max() < tolerance * np.abs(exact).max())
