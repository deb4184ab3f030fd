"""The gradient of a kernel with respect to its first sample."""

from collections.abc import Callable

import numpy as np

from mercer.backends.arrays import Array
from mercer.backends.codegen.derivative import compute_derivative
from mercer.backends.codegen.pairings import DOT, KernelSpec
from mercer.backends.tiles.dense import DenseTiles
from mercer.kernels.algebra import Constant
from mercer.kernels.base import Kernel
from mercer.kernels.dot import ShiftedLinear
from mercer.kernels.learning.fold import KernelPath, differentiate_operator, fold_kernel
from mercer.kernels.learning.neighborhoods import is_plain_vector_kernel
from mercer.kernels.radial import Periodic
from mercer.kernels.samples import to_dense
from mercer.kernels.vector import VectorKernel

_DEFAULT_STEP = 1e-6  # of a central difference, in the units of a feature that has no spread
_MIN_RELATIVE_STEP = 1e-13  # of a feature's magnitude, so that rounding does not erase the step

#: Takes the weights on a sub-kernel's matrix, and adds its contribution to a gradient.
type _Backward = Callable[[Array], None]


def compute_input_gradient(kernel: Kernel, X: Array, Y: Array, W: Array, steps: Array) -> Array:
    """Return Σⱼ W[i, j] ∂k(X[i], Y[j]) / ∂X[i], by reverse-mode differentiation.

    Parameters
    ----------
    kernel : Kernel
        The kernel k, a result of `resolve_params`.
    X : ndarray of shape (n_queries, n_features)
    Y : ndarray of shape (n_samples, n_features)
    W : ndarray of shape (n_queries, n_samples)
    steps : ndarray of shape (n_features,)
        The steps of central differences, for leaves whose derivative is not known.

    Returns
    -------
    ndarray of shape (n_queries, n_features)
    """
    gradient = np.zeros(X.shape)

    def visit_leaf(leaf: Kernel, path: KernelPath) -> _Backward:
        """Return a function that adds the gradient of `leaf`, given weights on its matrix."""

        def add_gradient(weights: Array) -> None:
            if path.columns is None:
                gradient[...] += _compute_leaf_gradient(leaf, X, Y, weights, steps)
                return
            A = path.select_columns(X)
            B = path.select_columns(Y)
            leaf_gradient = _compute_leaf_gradient(leaf, A, B, weights, steps[path.columns])
            np.add.at(gradient.T, path.columns, leaf_gradient.T)  # a column may be selected twice

        return add_gradient

    def apply_chain_rule(
        node: Kernel, operands: dict[str, _Backward], path: KernelPath
    ) -> _Backward:
        """Return a function that backpropagates weights on `node`'s matrix to its `operands`."""

        def evaluate_operand(name: str) -> Array:
            operand: Kernel = getattr(node, name)
            return operand.compute_matrix(path.select_columns(X), path.select_columns(Y))

        def propagate_weights(weights: Array) -> None:
            for name, backward in operands.items():
                backward(weights * differentiate_operator(node, name, evaluate_operand))

        return propagate_weights

    fold_kernel(kernel, visit_leaf, apply_chain_rule)(W)
    return gradient


def compute_diagonal_gradient(kernel: Kernel, X: Array, steps: Array) -> Array:
    """Return ∂k(x, x) / ∂x for each row of `X`. `steps` are central differences' step sizes."""
    return 2 * compute_input_gradient(kernel, X, X, np.eye(len(X)), steps)


def compute_central_differences(
    function: Callable[[Array], Array], X: Array, steps: Array
) -> Array:
    """Return the numerical gradient at each row of `X` of a `function` with one value per row.

    `steps` holds the step for each feature. A default replaces those that are zero.
    """
    steps = np.where(steps > 0, steps, _DEFAULT_STEP)
    gradient = np.empty(X.shape)
    for j, step in enumerate(np.maximum(steps, _MIN_RELATIVE_STEP * abs(X).max(0))):
        above = X.copy()
        below = X.copy()
        above[:, j] += step
        below[:, j] -= step
        gradient[:, j] = (function(above) - function(below)) / (above[:, j] - below[:, j])
    return gradient


def _compute_leaf_gradient(kernel: Kernel, X: Array, Y: Array, W: Array, steps: Array) -> Array:
    """Return Σⱼ W[i, j] ∂k(X[i], Y[j]) / ∂X[i] for a `kernel` that is not an arithmetic composite.

    If its derivative is not known, use central differences with `steps`, one for each feature.
    """
    if type(kernel) is Constant:
        return np.zeros(X.shape)
    prepare = type(kernel).prepare_samples
    if not (
        prepare
        in (VectorKernel.prepare_samples, ShiftedLinear.prepare_samples, Periodic.prepare_samples)
        and is_plain_vector_kernel(kernel)
        and (kernel.pairing.power or kernel.pairing is DOT)
    ):
        return compute_central_differences(
            lambda queries: (W * kernel.compute_matrix(queries, Y)).sum(axis=1), X, steps
        )
    prepared = to_dense(kernel.prepare_samples(X))
    gradient = _compute_profile_gradient(kernel, prepared, to_dense(kernel.prepare_samples(Y)), W)
    if prepare is not Periodic.prepare_samples:
        return gradient
    # The chain rule through the prepared features, cos(2πx / period) and sin(2πx / period).
    cosines, sines = np.hsplit(prepared, 2)
    cosine_gradient, sine_gradient = np.hsplit(gradient, 2)
    frequency = 2 * np.pi / vars(kernel)["period"]
    return np.asarray((sine_gradient * cosines - cosine_gradient * sines) * frequency)


def _compute_profile_gradient(kernel: VectorKernel, A: Array, B: Array, W: Array) -> Array:
    """Return Σⱼ W[i, j] ∂k(A[i], B[j]) / ∂A[i], for the preprocessed dense samples `A` and `B`.

    `kernel` must be a scalar function (its profile) of a dot product, or an L1 or squared distance.
    """
    pairing = kernel.pairing
    scale = kernel.scale()
    spec = KernelSpec(pairing, scale, lambda t: compute_derivative(kernel.profile, t, 1.0))
    with np.errstate(all="ignore"):
        derivatives = DenseTiles(spec, A, B).compute_tile(np.arange(len(A)), np.arange(len(B)))
    # At a cusp, the mean of the two one-sided derivatives is zero.
    G = W * np.where(np.isfinite(derivatives), derivatives, 0.0)
    if pairing is DOT:
        return np.asarray(scale * (G @ B))
    differentiate_term = np.sign if pairing.power == 1 else np.positive
    sums = [
        np.einsum("ij,ij->i", G, differentiate_term(a[:, None] - b))
        for a, b in zip(A.T, B.T, strict=True)
    ]
    return np.asarray(pairing.power * scale * np.column_stack(sums))
