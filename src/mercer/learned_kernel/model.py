"""A fitted model of a table, and its one prediction path."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from mercer.backends.arrays import Array, Samples
from mercer.kernels.table.formula import EncodedRows
from mercer.kernels.table.kernel import TableKernel
from mercer.learned_kernel.duplicates import SiteTable
from mercer.learned_kernel.likelihoods import MAX_LOG_MEAN, Likelihood
from mercer.learned_kernel.quantiles import Extrapolation, ResidualModel
from mercer.learned_kernel.stacking import Component
from mercer.learned_kernel.terms import Term


class Uncertainty(NamedTuple):
    """The residuals of each numeric target: of new rows, and of duplicates of training rows."""

    new_rows: list[ResidualModel]
    duplicates: list[ResidualModel] | None = None
    extrapolation: Extrapolation | None = None


@dataclass(frozen=True)
class LearnedModel:
    """The score exp(link₀) Σ components + link₁…, which the duplicate effect may replace.

    Attributes
    ----------
    kernel : TableKernel
    likelihood : Likelihood
    components : list of Component
    link : ndarray or None
        The log slope and the intercepts. None is the identity.
    sample : EncodedRows
        Some training sites, on which the effects of the columns are measured.
    uncertainty : Uncertainty or None
        None for classes.
    duplicates : SiteTable or None
    lower_bounds : ndarray or None
        For each target: 0 if it was never negative, and otherwise −inf.
    cache : dict
        Results that are costly to compute from the model, and are not saved.
    """

    kernel: TableKernel
    likelihood: Likelihood
    components: list[Component]
    link: Array | None
    sample: EncodedRows
    uncertainty: Uncertainty | None = None
    duplicates: SiteTable | None = None
    lower_bounds: Array | None = None
    cache: dict[str, Array] = field(default_factory=dict, init=False, repr=False)

    def combine_terms(self, evaluate: Callable[[Term], Any]) -> Any:
        """Return the stacked scores, without the lookup of duplicates of training rows.

        ``evaluate(term)`` gives a term's values, as an array or an ONNX symbol.
        """
        total = sum(c.transform(sum(map(evaluate, c.terms))) for c in self.components)
        return total if self.link is None else np.exp(self.link[0]) * total + self.link[1:]

    def compute_scores(self, rows: EncodedRows) -> tuple[Array, Array]:
        """Return the link-scale scores of `rows`, and the number of training rows equal to each.

        The count is 0 for a row that is not in the table `duplicates`.
        """
        scores = self.combine_terms(lambda term: term(rows))
        counts = np.zeros(len(rows))
        if self.duplicates is not None:
            is_match, indices = self.duplicates.find_rows(rows, self.kernel.formula.warp_anchors)
            scores[is_match] = self.duplicates.scores[indices]
            counts[is_match] = self.duplicates.counts[indices]
        return scores, counts

    def convert_scores(self, scores: Any) -> Any:
        """Convert link-scale `scores`, an array or ONNX symbol, to the numeric target's units."""
        if self.likelihood.power:
            scores = np.exp(np.clip(scores, -MAX_LOG_MEAN, MAX_LOG_MEAN))
        means = self.likelihood.mean + self.likelihood.scale * scores
        return means if self.lower_bounds is None else np.maximum(means, self.lower_bounds)

    def predict_scores(self, X: Samples) -> Array:
        """Return the link-scale scores of the table `X`, of shape (n_samples, n_outputs)."""
        return np.concatenate(
            [self.compute_scores(rows)[0] for _, rows in self.kernel.iterate_encoded_batches(X)]
        )

    def predict_quantiles(
        self, X: Samples, probabilities: Array, is_interval: bool = False
    ) -> Array:
        """Return the mean at each row of `X`, followed by the quantiles at `probabilities`.

        The shape is (n_samples, n_targets, 1 + n_quantiles). If `is_interval`, the two quantiles
        are infinite when the fit had too few rows for them.
        """
        batches = self.kernel.iterate_encoded_batches(X)
        return np.concatenate(
            [self._compute_quantiles(rows, probabilities, is_interval) for _, rows in batches]
        )

    def _compute_quantiles(
        self, rows: EncodedRows, probabilities: Array, is_interval: bool
    ) -> Array:
        """Return `predict_quantiles` for one batch of encoded `rows`."""
        assert self.uncertainty is not None
        new_rows, duplicates, extrapolation = self.uncertainty
        scores, counts = self.compute_scores(rows)
        residuals = np.empty((*scores.shape, len(probabilities)))
        is_zero = np.zeros(residuals.shape, bool)
        is_new = counts == 0
        for mask, models in ((is_new, new_rows), (~is_new, duplicates)):
            for target, model in enumerate(models if models and mask.any() else []):
                if models is duplicates and model.max_coverage < np.ptp(probabilities):
                    model = new_rows[target]
                arguments = rows[mask], scores[mask, target], counts[mask], probabilities
                residuals[mask, target], is_zero[mask, target] = model.compute_quantiles(*arguments)
                if is_interval and model.max_coverage < np.ptp(probabilities) - 1e-12:
                    residuals[mask, target] = [-np.inf, np.inf]
        shifts = np.zeros(residuals.shape)
        if extrapolation is not None and is_new.any():
            shifts[is_new] = extrapolation.compute_std(rows[is_new])[..., None] * ndtri(
                probabilities
            )
        likelihood = self.likelihood
        means = likelihood.compute_means(scores)[..., None]
        if likelihood.power:
            quantiles = means * (1 + residuals) * np.exp(shifts.clip(-MAX_LOG_MEAN, MAX_LOG_MEAN))
        else:
            quantiles = means + residuals + shifts
        quantiles = likelihood.mean[:, None] + likelihood.scale[:, None] * quantiles
        if self.lower_bounds is not None:
            quantiles = np.where(is_zero, 0, np.maximum(quantiles, self.lower_bounds[:, None]))
        return np.concatenate([self.convert_scores(scores)[..., None], quantiles], 2)
