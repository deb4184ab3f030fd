"""The record of the candidates that a search has scored, including those that failed."""

import math
import warnings
from collections.abc import Callable

import numpy as np
from sklearn.exceptions import FitFailedWarning

from mercer.backends.runtime.progress import ProgressCallback
from mercer.model_selection.scoring import Candidate, CrossValidator, Fold, FoldResult, Scores


class SearchLog:
    """Scores candidates through `validator`, and records the results.

    `refit` and `error_score` are the search's parameters of those names.

    Attributes
    ----------
    candidates : list of dict
        The candidates that have been scored.
    train_sizes : list of int
        The number of rows in each one's largest training fold.
    errors : list of str or None
        Each one's first error, if a fit failed.
    """

    def __init__(
        self,
        validator: CrossValidator,
        refit: bool | str | Callable[..., int],
        error_score: float | str,
    ) -> None:
        self.validator = validator
        self._refit = refit
        self._error_score = error_score
        self.candidates = list[Candidate]()
        self.train_sizes = list[int]()
        self.errors = list[str | None]()
        self._results = list[FoldResult]()

    def score_candidates(
        self, candidates: list[Candidate], folds: list[Fold], report: ProgressCallback
    ) -> list[float | None]:
        """Score and record `candidates` on `folds`, with progress sent to `report`.

        Return each one's mean test score, or None if the deadline passed before it was complete.
        """
        mean_scores: list[float | None] = []
        all_results = self.validator.evaluate_candidates(candidates, folds, report)
        for candidate, results in zip(candidates, all_results, strict=True):
            if results is None:
                mean_scores.append(None)
                continue
            scores = [self._get_primary_score(result.test_scores) for result in results]
            mean_scores.append(float(np.mean(scores)))
            self.candidates.append(candidate)
            self.train_sizes.append(max(len(train) for train, _ in folds))
            errors = (result.fit_error for result in results if result.fit_error)
            self.errors.append(next(errors, None))
            self._results += results
        return mean_scores

    def _get_primary_score(self, scores: Scores | None) -> float:
        """Return the metric of `scores` that `refit` names, or the first; NaN for a failed fit."""
        if isinstance(scores, dict):
            return float(scores.get(str(self._refit), next(iter(scores.values()))))
        return math.nan if scores is None else float(scores)

    def report_failures(self) -> None:
        """Warn if any fit failed, and raise ValueError if all did."""
        failures = [
            f"{candidate}: {error}"
            for candidate, error in zip(self.candidates, self.errors, strict=True)
            if error
        ]
        if all(result.fit_error for result in self._results):
            raise ValueError(f"All {len(failures)} candidates failed. The first was {failures[0]}")
        if failures:
            message = (
                f"{len(failures)} of {len(self.candidates)} candidates failed; see "
                f"cv_results_['error']. The first was {failures[0]}"
            )
            warnings.warn(message, FitFailedWarning, stacklevel=5)

    def build_records(self) -> list[dict[str, object]]:
        """Return a dict for each fit, as scikit-learn's ``_format_results`` takes them."""
        example = next(result.test_scores for result in self._results if not result.fit_error)
        error_scores: object = self._error_score
        if isinstance(example, dict):
            error_scores = dict.fromkeys(example, self._error_score)
        failed_fields = {"test_scores": error_scores, "train_scores": error_scores}
        return [
            result._asdict() | (failed_fields if result.fit_error else {})
            for result in self._results
        ]
