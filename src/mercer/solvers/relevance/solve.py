"""The marginal likelihood of a sparse Bayesian model, maximized over working sets.

Each round scores every basis function. The best inactive ones join the active ones in a working
set, on which the compiled updates run.
"""

from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.runtime.costs import log_route
from mercer.backends.runtime.memory import MEGABYTE, check_memory
from mercer.backends.runtime.progress import compute_progress_fraction
from mercer.backends.runtime.threads import raise_if_canceled
from mercer.gram.base import Gram
from mercer.solvers.limits import Limits
from mercer.solvers.relevance.likelihoods import RelevanceLikelihood
from mercer.solvers.relevance.regression import BasisPosterior
from mercer.solvers.relevance.steps import apply_best_updates, compute_best_updates

_MAX_NEW_FUNCTIONS = 128  # that join the working set in a round
_MAX_INITIAL_FUNCTIONS = 64
_INITIAL_NOISE_FRACTION = 1e-4  # of the empty model's σ², for the overfitted start
_INITIAL_MIN_GAIN = 0.01  # in log evidence, of an update in either start
_MAX_ROUNDS = 1000
_MAX_LAPLACE_UPDATES = 20  # on one working set
_MAX_DELETIONS = 5  # of one function from a classifier, after which it stays out
_MAX_ENTRIES_PER_CALL = 2e8  # that one compiled call may update, so that Ctrl-C is handled


class SparseSolution(NamedTuple):
    """A fitted sparse Bayesian model.

    Attributes
    ----------
    support : ndarray of shape (n_vectors,)
        The rows of the Gram matrix that are active.
    precisions : ndarray of shape (n_vectors,)
        The prior precisions of their coefficients, times σ².
    posterior : BasisPosterior
    noise : float
        σ².
    gap : float
        The most that one update could add to the log evidence.
    n_iter : int
        The number of updates.
    """

    support: Index
    precisions: Array
    posterior: BasisPosterior
    noise: float
    gap: float
    n_iter: int


def solve_sparse_bayes(
    gram: Gram, likelihood: RelevanceLikelihood, candidates: Index, limits: Limits
) -> SparseSolution:
    """Maximize the evidence under `likelihood`, with the rows `candidates` of `gram` as a basis.

    The search continues from the better of two starts, of which one begins by overfitting. It ends
    once no update adds ``limits.tol`` to the log evidence, or after ``limits.max_iter`` updates.
    """
    log_route("sparse Bayesian learning on %d of %d functions", len(candidates), gram.size)
    search = _RelevanceSearch(gram, likelihood, candidates, limits)
    overfitted = _RelevanceSearch(gram, likelihood, candidates, limits)
    log_evidence = search.fit_initial_set(overfit=False)
    if overfitted.fit_initial_set(overfit=True) - log_evidence > _INITIAL_MIN_GAIN:
        search = overfitted
    max_gap = 0.0
    for n_rounds in range(1, _MAX_ROUNDS + 1):
        posterior = search.update_posterior()
        noise = likelihood.estimate_noise(posterior)
        gains = search.compute_gains(posterior, noise)
        gap = float(gains.max())
        max_gap = max(max_gap, gap)
        limits.report(compute_progress_fraction(max_gap, gap, limits.tol))
        if not gap >= limits.tol or search.n_iter >= limits.max_iter or n_rounds == _MAX_ROUNDS:
            break
        search.run_round(gains, max(gap / 100, limits.tol / 2))
    return SparseSolution(search.rows, search.precisions, posterior, noise, gap, search.n_iter)


class _RelevanceSearch:
    """The state of a search: a working set of `rows` of the Gram matrix, the active ones first.

    Updating Laplace's approximation maximizes no objective, so a classifier can cycle. To end that,
    a precision that oscillates is damped, and a function that is deleted too often stays out.
    """

    def __init__(
        self, gram: Gram, likelihood: RelevanceLikelihood, candidates: Index, limits: Limits
    ) -> None:
        """Start from an empty model, to which only the rows `candidates` of `gram` may be added.

        `limits` holds the memory limit and the maximum number of updates.
        """
        n = gram.size
        self.rows = np.zeros(0, np.intp)
        self.precisions = np.zeros(0)
        self.n_iter = 0
        self._gram = gram
        self._likelihood = likelihood
        self._limits = limits
        self._K = np.zeros((0, n))  # the working set's rows of the Gram matrix
        self._coef = np.zeros(0)
        # These have an entry for each row of the Gram matrix.
        self._remaining_deletions = _MAX_DELETIONS * np.isin(np.arange(n), candidates)
        self._last_log_changes = np.zeros(n)
        self._step_lengths = np.ones(n)

    def update_posterior(self) -> BasisPosterior:
        """Compute the posterior for the current precisions, store its mean, and return it."""
        posterior = self._likelihood.compute_posterior(self._K, self.precisions, self._coef)
        self._coef = posterior.coef
        return posterior

    def compute_gains(self, posterior: BasisPosterior, noise: float) -> Array:
        """Compute what each function's best update adds to the log evidence, at σ² = `noise`."""
        diagonal, last_row = posterior.regression.compute_sparsity_and_quality(posterior, self.rows)
        diagonal[self.rows] = -(posterior.inverse_factor**2).sum(axis=0)
        last_row[self.rows] = posterior.mean
        alpha = np.full(self._gram.size, np.inf)
        alpha[self.rows] = posterior.alpha
        gains = compute_best_updates(diagonal, last_row, alpha, noise)[1]
        return np.where(self._remaining_deletions > 0, gains, 0)

    def fit_initial_set(self, overfit: bool) -> float:
        """Fit functions at even ranks of their correlation with y, and return the log evidence.

        If `overfit`, begin as if there were little noise. The functions of a wide kernel are
        useful only together, so that none of them would enter an empty model.
        """
        empty = self.update_posterior()
        quality = empty.regression.compute_sparsity_and_quality(empty, self.rows)[1]
        candidates = np.flatnonzero(self._remaining_deletions)
        ranked = candidates[np.argsort(quality[candidates], kind="stable")]
        ranks = np.linspace(0, len(ranked) - 1, min(1 + len(ranked) // 2, _MAX_INITIAL_FUNCTIONS))
        self._extend_working_set(ranked[ranks.round().astype(np.intp)])
        if overfit:
            noise = _INITIAL_NOISE_FRACTION * self._likelihood.estimate_noise(empty)
            self._update_precisions(1.0, np.inf, noise)
        self._optimize_working_set(_INITIAL_MIN_GAIN)
        return self._likelihood.compute_log_evidence(self.update_posterior())

    def run_round(self, gains: Array, min_gain: float) -> None:
        """Add the inactive basis functions with the largest `gains` to the working set.

        `gains` holds each function's best increase in log evidence. Only updates that increase it
        by more than `min_gain` are applied.
        """
        gains[self.rows] = 0
        best = np.argsort(-gains, kind="stable")[:_MAX_NEW_FUNCTIONS]
        self._extend_working_set(best[gains[best] > 0])
        self._optimize_working_set(min_gain)

    def _optimize_working_set(self, min_gain: float) -> None:
        """Apply updates that add over `min_gain` to the log evidence; drop inactive functions."""
        likelihood = self._likelihood
        for _ in range(1 if likelihood.is_gaussian else _MAX_LAPLACE_UPDATES):
            if not self._update_precisions(
                min_gain, likelihood.n_observations, likelihood.min_noise
            ):
                break
        self.rows = self.rows[: len(self._coef)]
        self._K = self._K[: len(self._coef)]

    def _extend_working_set(self, new_rows: Index) -> None:
        """Append `new_rows` of the Gram matrix to the working set, if the memory limit allows."""
        n_bytes = 32 * self._gram.size * (len(self.rows) + len(new_rows))
        task_name = f"A model of {len(self.rows)} vectors"
        hint = "Raise cache_size, or use fewer rows."
        check_memory(n_bytes, task_name, hint, max(self._limits.memory, 16 * MEGABYTE))
        if len(new_rows):
            self.rows = np.r_[self.rows, new_rows]
            self._K = np.vstack(
                [self._K, self._gram.compute_block(new_rows, self._gram.get_all_indices())]
            )

    def _update_precisions(self, min_gain: float, n_observations: float, min_noise: float) -> int:
        """Optimize the working set's prior precisions, and return the number of updates.

        Each update adds more than `min_gain` to the log evidence. σ² is the penalized error over
        `n_observations`, and at least `min_noise`. The active functions are then moved to the
        front.
        """
        posterior = self.update_posterior()
        tableau = posterior.build_tableau()
        alpha = posterior.alpha.copy()
        # Rounding errors accumulate in the tableau, so it is rebuilt after this many updates.
        max_updates = min(self._limits.max_iter - self.n_iter, 100 * len(tableau))
        max_per_call = 1 + _MAX_ENTRIES_PER_CALL / tableau.size
        n_updates = 0
        while (n_requested := int(min(max_updates - n_updates, max_per_call))) > 0:
            raise_if_canceled()
            n_applied = apply_best_updates(
                tableau, alpha, n_observations, min_noise, min_gain, n_requested
            )
            n_updates += n_applied
            if n_applied < n_requested:
                break
        if not self._likelihood.is_gaussian:
            self._damp_oscillations(posterior.alpha, alpha)
        is_active = np.isfinite(alpha)
        is_eligible = np.isinf(alpha) & (self._remaining_deletions[self.rows] > 0)
        order = np.r_[np.flatnonzero(is_active), np.flatnonzero(is_eligible)]
        scales = posterior.scales[is_active]
        self.precisions = alpha[is_active] / scales**2
        self._coef = tableau[-1, :-1][is_active] * scales
        self.rows = self.rows[order]
        self._K = self._K[order]
        self.n_iter += n_updates
        return n_updates

    def _damp_oscillations(self, old_alpha: Array, alpha: Array) -> None:
        """Shorten, in place, the changes in the precisions `alpha` that keep reversing direction.

        `old_alpha` holds their previous values. A precision that became infinite counts as a
        deletion.
        """
        self._remaining_deletions[self.rows[np.isfinite(old_alpha) & np.isinf(alpha)]] -= 1
        is_changed = np.isfinite(old_alpha) & np.isfinite(alpha) & (alpha != old_alpha)
        rows = self.rows[is_changed]
        log_changes = np.log(alpha[is_changed] / old_alpha[is_changed])
        last_changes = self._last_log_changes[rows]
        is_reversed = log_changes * last_changes < -0.7 * last_changes**2
        lengths = self._step_lengths[rows]
        lengths = np.where(is_reversed, lengths / 2, np.minimum(1.2 * lengths, 1))
        self._step_lengths[rows] = lengths
        self._last_log_changes[rows] = log_changes
        alpha[is_changed] = old_alpha[is_changed] * np.exp(lengths * log_changes)
