"""The coordinate updates of Tipping and Faul (2003), on a working set of basis functions.

The model is t = Φw + ε, with wⱼ ~ N(0, σ²/αⱼ) and ε ~ N(0, σ²I). The tableau is [Φ t]ᵀ[Φ t] +
diag(α), swept on the active functions, which are those whose α is finite. In the row of such a
function, the diagonal entry is −Σⱼⱼ and the last entry is its mean μⱼ. In the row of another they
are Sⱼ = φⱼᵀC⁻¹φⱼ and Qⱼ = φⱼᵀC⁻¹t. Adding, deleting or re-estimating a function changes the
tableau by a matrix of rank one.
"""

import math

import numpy as np

from mercer.backends.arrays import Array
from mercer.backends.runtime.jit import jit, jit_inline

#: The smallest α of a function of unit norm. It bounds the condition of the normal equations.
MIN_PRECISION = 1e-10


@jit
def compute_best_updates(
    diagonal: Array, last_row: Array, alpha: Array, noise: float
) -> tuple[Array, Array]:
    """Compute each basis function's best precision given the others, and its gain in log evidence.

    `alpha` holds the current prior precisions, which are infinite for a function that is left out,
    and `noise` is σ². `diagonal` and `last_row` are those of the swept tableau: Tipping and Faul's
    Sⱼ and Qⱼ for an inactive function, and −Σⱼⱼ and the posterior mean for an active one.
    """
    best_alpha = np.empty(len(alpha))
    gains = np.zeros(len(alpha))
    for j in range(len(alpha)):
        s = diagonal[j]
        q = last_row[j]
        old = alpha[j]
        if old < np.inf:  # the values that S and Q would have without the function
            q = -q / s
            s = -1 / s - old
        signal = q * q / noise
        is_relevant = signal - s > 0 and s > 1e-3 * MIN_PRECISION
        new = max(s * s / (signal - s), MIN_PRECISION) if is_relevant else np.inf
        best_alpha[j] = new
        if new < np.inf and old < np.inf:  # in a form that keeps the digits of a small gain
            change = (old - new) / (new + s)
            gains[j] = (signal * change / (old + s) + math.log1p(-change * s / old)) / 2
        elif new != old:
            finite_alpha = min(new, old)
            contribution = (signal / (finite_alpha + s) - math.log1p(s / finite_alpha)) / 2
            gains[j] = contribution if new < np.inf else -contribution
    return best_alpha, gains


_compute_best_updates_inline = jit_inline(compute_best_updates)


@jit
def apply_best_updates(
    tableau: Array,
    alpha: Array,
    n_observations: float,
    min_noise: float,
    min_gain: float,
    max_updates: int,
) -> int:
    """Repeatedly apply the update with the largest gain, and return the number of updates.

    Parameters
    ----------
    tableau : ndarray of shape (n_functions + 1, n_functions + 1)
        [Φ t]ᵀ[Φ t] + diag(α), for the basis Φ and the targets t, swept on the active functions.
        It is updated in place, and only its lower triangle is used.
    alpha : ndarray of shape (n_functions,)
        The precisions, updated in place.
    n_observations, min_noise : float
        After each update, σ² is the tableau's last entry over `n_observations`, or `min_noise` if
        that is larger.
    min_gain : float
        It stops once no update adds more than this to the log evidence.
    max_updates : int
    """
    m = len(alpha)
    diagonal = np.empty(m)
    column = np.empty(m + 1)
    for n_updates in range(max_updates):
        for j in range(m):
            diagonal[j] = tableau[j, j]
        noise = max(tableau[m, m] / n_observations, min_noise)
        best_alpha, gains = _compute_best_updates_inline(diagonal, tableau[m], alpha, noise)
        j = 0
        for candidate in range(m):
            j = candidate if gains[candidate] > gains[j] else j
        if not gains[j] > min_gain:
            return n_updates
        old = alpha[j]
        new = best_alpha[j]
        pivot = tableau[j, j]
        if old == np.inf:
            pivot += new
        elif new < np.inf:
            pivot -= 1 / (new - old)
        for i in range(m + 1):
            column[i] = tableau[max(i, j), min(i, j)]
        for i in range(m + 1):
            row = tableau[i]
            factor = column[i] / pivot
            for k in range(i + 1):
                row[k] -= factor * column[k]
        # The function's new row is a multiple of its old one. As a difference it would cancel.
        stays_active = old < np.inf and new < np.inf
        sign = 1 if old == np.inf else -1
        factor = 1 / ((old - new) * pivot) if stays_active else sign / pivot
        for i in range(m + 1):
            tableau[max(i, j), min(i, j)] = factor * column[i]
        if not stays_active:
            tableau[j, j] = -1 / pivot - (old if old < np.inf else 0)
        alpha[j] = new
    return max_updates
