"""Sums over subsets of the features of the product of one Gaussian kernel kⱼ per feature.

The sum e_d over subsets of size d is an elementary symmetric polynomial. It follows from e_d ← e_d
+ kⱼ e_{d−1}, one feature at a time. All terms are positive, so nothing cancels.
"""

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.codegen.microkernels import PANEL_BYTES, call_routine
from mercer.backends.codegen.pairings import CompiledProfile
from mercer.backends.runtime.jit import jit, jit_inline

_LANES = 128  # samples that are paired with one sample at once
_PANELS = _LANES * 8 // PANEL_BYTES


@jit_inline
def _transpose_to_panel(Y: Array, cols: Index) -> Array:
    """Return ``Y[cols].T``, padded with zeros to `_LANES` columns."""
    out = np.zeros((Y.shape[1], _LANES))
    for lane in range(len(cols)):
        for j in range(Y.shape[1]):
            out[j, lane] = Y[cols[lane], j]
    return out


@jit_inline
def _compute_gaussians(x: float, y: Array, gamma: float, exp: CompiledProfile, out: Array) -> None:
    """Set out = exp(−gamma (x − y)²) for a scalar `x` and the `_LANES` values of `y`.

    `exp` is the compiled routine for e⁻ᵗ.
    """
    for lane in range(_LANES):
        out[lane] = gamma * (x - y[lane]) ** 2
    call_routine(exp[0], (out, _PANELS, exp[1]))


@jit_inline
def _compute_symmetric_polynomials(
    x: Array, panel: Array, gamma: Array, exp: CompiledProfile, k: Array, e: Array
) -> None:
    """Set e[d] to the elementary symmetric polynomial of degree d in the per-feature kernels.

    These are exp(−gamma[j] (x[j] − y[j])²), for the sample `x` and each column y of `panel`. `exp`
    is the compiled routine for e⁻ᵗ, and `k` is scratch space.
    """
    e[0] = 1
    e[1:] = 0
    for j in range(len(x)):
        _compute_gaussians(x[j], panel[j], gamma[j], exp, k)
        for d in range(len(e) - 1, 0, -1):
            lower = e[d - 1]
            current = e[d]
            for lane in range(_LANES):
                current[lane] += k[lane] * lower[lane]


@jit
def compute_subset_sums(
    X: Array,
    rows: Index,
    Y: Array,
    cols: Index,
    gamma: Array,
    order_weights: Array,
    exp: CompiledProfile,
) -> Array:
    """Return Σ_d order_weights[d − 1] e_d for each pair from ``X[rows]`` and ``Y[cols]``.

    e_d sums, over the subsets of d features, the product of exp(−gamma[j] (xⱼ − yⱼ)²). `exp` is the
    compiled routine for e⁻ᵗ.
    """
    out = np.zeros((len(rows), len(cols)))
    k = np.empty(_LANES)
    e = np.empty((len(order_weights) + 1, _LANES))
    for panel_start in range(0, len(cols), _LANES):
        panel = _transpose_to_panel(Y, cols[panel_start : panel_start + _LANES])
        for i in range(len(rows)):
            _compute_symmetric_polynomials(X[rows[i]], panel, gamma, exp, k, e)
            row = out[i, panel_start : panel_start + _LANES]
            for d in range(len(order_weights)):
                for lane in range(len(row)):
                    row[lane] += order_weights[d] * e[d + 1, lane]
    return out


@jit
def compute_subset_gradient(
    X: Array, Y: Array, W: Array, gamma: Array, order_weights: Array, exp: CompiledProfile
) -> tuple[Array, Array]:
    """Return the gradients of Σᵢⱼ W[i, j] K[i, j] in log `gamma` and in log `order_weights`.

    K = Σ_d order_weights[d − 1] e_d on the rows of `X` and `Y`, where e_d sums, over the subsets of
    d features, the product of exp(−gamma[j] (xⱼ − yⱼ)²). `exp` is the compiled routine for e⁻ᵗ.
    """
    gamma_gradient = np.zeros(len(gamma))
    weight_gradient = np.zeros(len(order_weights))
    k = np.empty(_LANES)
    leave_one_out = np.empty(_LANES)
    e = np.empty((len(order_weights) + 1, _LANES))
    for panel_start in range(0, len(Y), _LANES):
        panel = _transpose_to_panel(Y, np.arange(panel_start, min(panel_start + _LANES, len(Y))))
        for i in range(len(X)):
            _compute_symmetric_polynomials(X[i], panel, gamma, exp, k, e)
            w = W[i, panel_start : panel_start + _LANES]
            for d in range(len(order_weights)):
                for lane in range(len(w)):
                    weight_gradient[d] += order_weights[d] * w[lane] * e[d + 1, lane]
            for j in range(len(gamma)):
                x = X[i, j]
                y = panel[j]
                _compute_gaussians(x, y, gamma[j], exp, k)
                leave_one_out[:] = 1  # e_d of the other features
                for d in range(len(order_weights)):
                    total = 0.0
                    for lane in range(len(w)):
                        total += (
                            w[lane] * k[lane] * leave_one_out[lane] * (x - y[lane]) ** 2
                            if k[lane]
                            else 0.0
                        )
                        leave_one_out[lane] = e[d + 1, lane] - k[lane] * leave_one_out[lane]
                    gamma_gradient[j] -= order_weights[d] * gamma[j] * total
    return gamma_gradient, weight_gradient
