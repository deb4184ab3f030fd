"""The duplicate effect: what the training rows at a site say about a new row at the same site.

The mean at a site is (κ f + Σ w y) / (κ + Σ w), where f is the prediction from the other sites. The
prior weight κ = κ₀ · countᵟ is fitted by leaving out one row at a time. It is small for copies and
lookup tables, and large for rows that agree by chance.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from mercer.backends.arrays import Array, Index
from mercer.kernels.table.formula import EncodedRows
from mercer.learned_kernel.likelihoods import Likelihood
from mercer.learned_kernel.sites import (
    KEY_RESOLUTION,
    Observations,
    SiteStatistics,
    compute_row_keys,
)

_PRIOR_WEIGHTS = np.geomspace(1e-4, 3e3, 22)  # κ₀
_EXPONENTS = np.array([0.0, 0.4, 0.8])  # δ
_KEY_MARGIN = 0.02  # in steps of a key
_MAX_ROWS = 5000  # that are left out
_MIN_LARGE_SITE = 10  # rows
_MAX_SITE_ROWS = 30  # that one site contributes to the likelihood


@dataclass(frozen=True)
class SiteTable:
    """The sorted keys of some training sites, with their scores and counts."""

    keys: Array
    scores: Array
    counts: Array

    def shift_scores(self, shifts: Array) -> SiteTable:
        """Return the table with `shifts` added to each site's scores."""
        return SiteTable(self.keys, self.scores + shifts, self.counts)

    def find_rows(self, rows: EncodedRows, warp_anchors: Array) -> tuple[Array, Index]:
        """Return a mask of the `rows` whose hash is in `keys`, and the index of each match.

        `warp_anchors` is `Encoding.warp_anchors`, on which the hash depends.
        """
        keys = compute_row_keys(rows, warp_anchors)
        indices = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        is_match = self.keys[indices] == keys
        return is_match, indices[is_match]


class DuplicateFit(NamedTuple):
    """The table, and rows that have duplicates.

    `scores` are each row's from the other rows. `site_scores` are the same, but equal within a
    large site, where the small differences would reveal the targets.
    """

    table: SiteTable
    observations: Observations
    scores: Array
    site_scores: Array


def fit_duplicate_effect(
    likelihood: Likelihood,
    sites: SiteStatistics,
    observations: Observations,
    site_scores: Array,
    warp_anchors: Array,
    include_single_rows: bool,
) -> DuplicateFit | None:
    """Fit a lookup table that shifts the score of a known row toward its training targets.

    `sites` are the distinct rows, and `observations` the training rows at them. The table covers
    the first sites, which have the leave-one-out `site_scores`: those with two or more rows, or all
    if `include_single_rows`. Its keys depend on the encoding's `warp_anchors`. Return None if none
    of these sites has two rows.
    """
    counts = sites.counts
    index = observations.site_indices
    observations = observations[(counts[index] > 1) & (index < len(site_scores))]
    if not len(observations.weights):
        return None
    observations = sample_observations(observations, counts, _MAX_ROWS)
    index = observations.site_indices
    means = likelihood.compute_means(site_scores)
    totals = sites.row_weights * counts
    other_totals = np.maximum(totals[index] - observations.weights, 0)
    other_sums = (
        totals[index, None] * sites.Y[index] - observations.weights[:, None] * observations.Y
    )
    # The rows of a site with a wide range of weights count as much as the site does.
    weights = observations.weights / sites.row_weights[index]
    weights *= np.minimum(_MAX_SITE_ROWS / np.bincount(index)[index], 1)

    def predict_left_out(prior_weight: float, exponent: float) -> Array:
        """Return each row's score from its duplicates, for κ₀ = `prior_weight`, δ = `exponent`."""
        kappa = (prior_weight * (counts[index] - 1) ** exponent)[:, None]
        return likelihood.compute_scores(
            (kappa * means[index] + other_sums) / (kappa + other_totals[:, None])
        )

    grid = np.array([(kappa, delta) for kappa in _PRIOR_WEIGHTS for delta in _EXPONENTS])
    loss_weights = weights * sites.row_weights[index]
    loss_weights *= weights.sum() / loss_weights.sum()
    losses = [
        likelihood.compute_profile_loss(predict_left_out(*pair), observations.Y, loss_weights)[0]
        for pair in grid
    ]
    # Both rows of a pair give the same evidence, which halves the log likelihood.
    posterior = softmax(np.array(losses) / -2 - np.log(grid[:, 0] / 3) ** 2 / 50)
    prior_weight = float(np.exp(posterior @ np.log(grid[:, 0])))
    exponent = float(posterior @ grid[:, 1])
    stored = np.flatnonzero(counts[: len(site_scores)] > (not include_single_rows))
    kappa = prior_weight * counts[stored] ** exponent
    fractions = (totals[stored] / (totals[stored] + kappa))[:, None]
    scores = likelihood.compute_scores(
        means[stored] + fractions * (sites.Y[stored] - means[stored])
    )
    keys, entries = _list_keys(sites.rows[stored], warp_anchors)
    table = SiteTable(keys, scores[entries], counts[stored][entries])
    row_scores = predict_left_out(prior_weight, exponent)
    site_scores = site_scores.copy()
    site_scores[stored] = scores
    shared_scores = np.where(counts[index, None] > _MIN_LARGE_SITE, site_scores[index], row_scores)
    return DuplicateFit(table, observations, row_scores, shared_scores)


def _list_keys(rows: EncodedRows, warp_anchors: Array) -> tuple[Array, Index]:
    """Return the sorted hashes of `rows` under the encoding's `warp_anchors`, and the row of each.

    A row near a rounding boundary also gets the key beyond it, which a cast to float32 may reach.
    """
    shifts = np.array([0, -_KEY_MARGIN, _KEY_MARGIN]) / KEY_RESOLUTION
    keys = [
        compute_row_keys(replace(rows, positions=rows.positions + s), warp_anchors) for s in shifts
    ]
    distinct, first_indices = np.unique(np.concatenate(keys), return_index=True)
    return distinct, first_indices % len(rows)


def sample_observations(observations: Observations, counts: Array, size: int) -> Observations:
    """Return up to `size` `observations`, spread evenly over the sites and the targets of each.

    A site is a distinct row, and `counts` has the number of rows at each. The result is sorted by
    site, and does not depend on the input order.
    """
    index = observations.site_indices
    targets = np.round(observations.Y @ np.arange(1, observations.Y.shape[1] + 1), 6)
    order = np.lexsort((observations.weights, targets, index))
    if len(order) <= size:
        return observations[order]
    # A low-discrepancy sequence within each site, whose first rows so cover its targets.
    ranks = np.arange(len(order)) - np.searchsorted(index[order], index[order])
    phases = np.random.default_rng(0).random(len(counts))[index[order]]
    priorities = ((ranks * (np.sqrt(5) - 1) / 2 + phases) % 1) * np.sqrt(counts[index[order]])
    return observations[order[np.sort(np.argsort(priorities, kind="stable")[:size])]]


def drop_exact_copies(observations: Observations) -> Observations:
    """Keep only one of the `observations` at each site (distinct row) whose targets are all equal.

    The observations must be sorted by site.
    """
    index = observations.site_indices
    first_rows = np.searchsorted(index, index)
    differs = (abs(observations.Y - observations.Y[first_rows]) > 1e-6).any(1)
    return observations[
        (np.bincount(index, differs) > 0)[index] | (first_rows == np.arange(len(index)))
    ]
