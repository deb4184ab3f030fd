"""Cross-validated search."""

import functools
import math
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from joblib import effective_n_jobs
from scipy.stats import rankdata
from sklearn import config_context, get_config
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor
from sklearn.metrics import accuracy_score, check_scoring, r2_score
from sklearn.model_selection import BaseCrossValidator, ParameterGrid, check_cv
from sklearn.utils import assert_all_finite, indexable
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.parallel import Parallel, delayed

from mercer.backends.arrays import Input, Samples
from mercer.backends.dask import is_collection
from mercer.backends.runtime.progress import ProgressCallback, ignore_progress, show_progress_bar
from mercer.backends.runtime.threads import parallel_map, use_serial_blas
from mercer.base.estimator import Estimator, build_dask_error
from mercer.base.parameters import Count, Integer, Positive, Verbose, declare_parameters
from mercer.base.prediction import dispatch_rowwise, score_predictions
from mercer.model_selection.callbacks import CallbackTask
from mercer.model_selection.lattice import LatticePoint, ParameterLattice
from mercer.model_selection.sampling import draw_sampling_keys, subsample_rows
from mercer.model_selection.scoring import CrossValidator, Fold, Scores, get_final_step
from mercer.model_selection.search_log import SearchLog
from mercer.scikit_learn import (
    SEARCH_CONSTRAINTS,
    BaseSearchCV,
    decorate_search_method,
    get_callback_metadata,
    get_named_scorers,
    open_callback_context,
)

# With no grid, the training rows of the first level: so many for each class, up to 8 classes. A
# regression counts as two.
_INITIAL_ROWS_PER_CLASS = 500
_MAX_COUNTED_CLASSES = 8
_LEVEL_GROWTH = 6  # the factor by which the training rows grow from one level to the next
_MIN_LEVEL_GROWTH = 1.6  # a level that is smaller than the next by less would not pay

type Grid = Mapping[str, Sequence[Any]]


class _RoutedMetadata(NamedTuple):
    """The keyword arguments of the estimator's fit, the splitter, the scorer and the callbacks."""

    fit: dict[str, Any]
    split: dict[str, Any]
    score: dict[str, Any]
    callbacks: dict[str, Any]


@declare_parameters
class KernelSearchCV(BaseSearchCV, Estimator, stored_as="KernelSearchCV"):
    """argmax over parameters of the mean score on held-out folds, as ``GridSearchCV`` finds it.

    Candidates share their work, and none sees its held-out rows. With no grid it searches the
    penalty and the kernel's bandwidth: in ranges derived from the data, coarse to fine, on a
    subsample of the rows first, and beyond a range if the best value is at its boundary.

    Parameters
    ----------
    estimator : estimator or Pipeline
        The model to tune, which may be any scikit-learn estimator.
    param_grid : dict or list of dict, optional
        The values to try for each parameter. Each combination is a candidate.
    cv : int, splitter or iterable, default=5
        The folds, or their number. A classifier's are stratified.
    scoring : str, callable, list or dict, optional
        One or several of scikit-learn's scorers. By default the estimator's own ``score``.
    refit : bool, str or callable, default=True
        Whether to fit the best candidate on all the rows; or the scorer or function that picks it.
    error_score : float or "raise", default=nan
        The score of a fit that fails.
    return_train_score : bool, default=False
        Whether ``cv_results_`` holds the scores on the training rows too.
    fixed : list of str, default=()
        With no grid, parameters that keep the estimator's values.
    time_budget : float, optional
        Seconds after which no candidate is started. The refit is not counted.
    max_samples : int, optional
        With no grid, the most training rows of a fold to use. The refit uses all.
    n_jobs : int, optional
        If given, or set by ``joblib.parallel_config``, fits run through joblib, and so on a
        cluster under its "dask" backend. By default they run on Mercer's threads.
    pre_dispatch : int or str, default="2*n_jobs"
        The number of tasks that joblib dispatches in advance.
    verbose : bool, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    best_params_, best_score_, best_index_, best_estimator_, scorer_, n_splits_, refit_time_
        As in ``GridSearchCV``.
    cv_results_ : dict
        As there, with each candidate's "n_samples" and the "error" that it failed with, or None.
        Candidates that were scored on fewer rows than the best rank last.

    Examples
    --------
    >>> from sklearn.datasets import make_circles
    >>> from mercer import SVC, KernelSearchCV
    >>> X, y = make_circles(100, factor=0.3, noise=0.03, random_state=0)
    >>> KernelSearchCV(SVC(), {"kernel": ["linear", "rbf"]}).fit(X, y).best_params_
    {'kernel': 'rbf'}
    >>> search = KernelSearchCV(SVC()).fit(X, y)
    >>> print(sorted(search.best_params_), search.best_score_)
    ['C', 'gamma'] 1.0
    """

    estimator: BaseEstimator
    param_grid: Annotated[Grid | Sequence[Grid], dict, list] | None = None
    cv: int | BaseCrossValidator | Iterable[Fold] | None = 5
    scoring: str | Callable[..., Any] | Sequence[str] | Mapping[str, Any] | None = None
    _: KW_ONLY
    refit: bool | str | Callable[..., int] = True
    error_score: float | str = np.nan
    return_train_score: bool = False
    fixed: Annotated[Sequence[str], list, tuple] = ()
    time_budget: Positive | None = None
    max_samples: Count | None = None
    n_jobs: Integer | None = None
    pre_dispatch: int | str = "2*n_jobs"
    verbose: Verbose = False

    _parameter_constraints = SEARCH_CONSTRAINTS

    @property
    def _uses_joblib(self) -> bool:
        """Whether `n_jobs` or ``joblib.parallel_config`` sends the fits through joblib."""
        return self.n_jobs is not None or effective_n_jobs(None) != 1

    def fit(
        self, X: Input, y: Input | None = None, *, groups: Input | None = None, **parameters: Any
    ) -> Self:
        """Search on `X` and `y`, and refit the best candidate.

        `groups` goes to the splitter. `parameters`, such as ``sample_weight``, go to the
        estimator's ``fit``.
        """
        if is_collection(X):
            raise build_dask_error(type(self).__name__)
        with (
            self._replace_fitted_state(),
            open_callback_context(self, 1 + bool(self.refit)) as context,
        ):
            X, y, groups = indexable(X, y, groups)
            metadata = self._route_metadata(parameters, groups)
            task = CallbackTask(self if context else None, context, X, y, metadata.callbacks)
            with task.call_hooks():
                self._search_candidates(X, y, task, metadata)
                if self.refit:
                    self._refit_best_candidate(X, y, task, metadata.fit)
        return self

    def _search_candidates(
        self, X: Samples, y: Samples, task: CallbackTask, metadata: _RoutedMetadata
    ) -> None:
        """Cross-validate the parameter candidates on `X` and `y`, and store the results.

        `task` is the parent task for callbacks. `metadata` holds the keyword arguments of the
        estimator's fit, the splitter and the scorer.
        """
        scorer = check_scoring(self.estimator, self.scoring)
        if getattr(getattr(y, "dtype", None), "kind", "") == "f":
            assert_all_finite(np.asarray(y), input_name="y")
        splitter = check_cv(self.cv, y, classifier=is_classifier(self.estimator))
        folds = list(splitter.split(X, y, **metadata.split))
        if not folds:
            raise ValueError(f"cv gives no folds; got cv={self.cv!r}.")
        grid = None if self.param_grid is None else list(ParameterGrid(self.param_grid))
        map_with_joblib = functools.partial(_map_with_joblib, self.n_jobs, self.pre_dispatch)
        validator = CrossValidator(
            self.estimator,
            X,
            y,
            fit_params=metadata.fit,
            scorer=scorer,
            score_params=metadata.score,
            has_builtin_scorer=self.scoring is None or isinstance(self.scoring, str),
            has_default_scorer=self.scoring is None,
            return_train_score=self.return_train_score,
            raise_errors=self.error_score == "raise",
            deadline=time.monotonic() + (self.time_budget or math.inf),
            map_tasks=map_with_joblib if self._uses_joblib else _map_on_threads,
            task=task.create_subtask("search", len(grid) * len(folds) if grid else None),
        )
        log = SearchLog(validator, self.refit, self.error_score)
        with (
            validator.task.call_hooks(),
            use_serial_blas(),
            show_progress_bar(type(self).__name__, bool(self.verbose)) as report,
        ):
            report = ignore_progress if self._uses_joblib else report
            if grid is None:
                lattice = ParameterLattice(self.estimator, X, y, self.fixed)
                self._search_lattice(lattice, log, folds, y, report)
            else:
                log.score_candidates(grid, folds, report)
        log.report_failures()
        self._store_results(log, scorer, len(folds))

    def _refit_best_candidate(
        self, X: Input, y: Input | None, task: CallbackTask, fit_params: dict[str, Any]
    ) -> None:
        """Fit ``best_estimator_`` on `X` and `y` with `fit_params`, under the callback `task`."""
        start = time.perf_counter()
        best = clone(self.estimator).set_params(**clone(self.best_params_, safe=False))
        with task.create_subtask("refit-with-best-params").call_hooks(best):
            self.best_estimator_ = best.fit(X, y, **fit_params)
        self.refit_time_ = time.perf_counter() - start
        if hasattr(best, "feature_names_in_"):
            self.feature_names_in_ = best.feature_names_in_

    # A pipeline's first steps would gather a Dask collection, so its partitions are mapped here.
    predict = decorate_search_method("predict", dispatch_rowwise)
    predict_proba = decorate_search_method("predict_proba", dispatch_rowwise)
    predict_log_proba = decorate_search_method("predict_log_proba", dispatch_rowwise)
    decision_function = decorate_search_method("decision_function", dispatch_rowwise)
    score_samples = decorate_search_method("score_samples", dispatch_rowwise)
    transform = decorate_search_method("transform", dispatch_rowwise)
    inverse_transform = decorate_search_method("inverse_transform", dispatch_rowwise)

    def score(self, X: Input, y: Input | None = None, **parameters: Any) -> float:
        """Score the refitted estimator on `X` and `y` by `scoring`, which gets `parameters`."""
        if not is_collection(X):
            return float(super().score(X, y, **parameters))
        if self.scoring is not None or not (is_classifier(self) or is_regressor(self)):
            raise ValueError(
                f"scoring={self.scoring!r} would gather the Dask collection. Score the result of "
                "predict, which is lazy, or pass X.compute()."
            )
        metric = accuracy_score if is_classifier(self) else r2_score
        return score_predictions(metric, self, X, y, parameters.get("sample_weight"))

    def _route_metadata(self, metadata: dict[str, Any], groups: Input | None) -> _RoutedMetadata:
        """Distribute `metadata` and `groups`, the arguments of `fit`, to their consumers."""
        if get_config()["enable_metadata_routing"]:
            metadata = metadata if groups is None else metadata | {"groups": groups}
            routed = process_routing(self, "fit", **metadata)
            callback_params = routed.get("callback", {}) if metadata else {}
            return _RoutedMetadata(
                routed.estimator.fit, routed.splitter.split, routed.scorer.score, callback_params
            )
        prefix = get_final_step(self.estimator)[0]
        fit_params = {
            name if "__" in name else prefix + name: value
            for name, value in metadata.items()
            if value is not None
        }
        weights = metadata.get("sample_weight")
        is_weighted = weights is not None and self._check_scorers_accept_sample_weight()
        score_params = {"sample_weight": weights} if is_weighted else {}
        callback_params = get_callback_metadata(self, weights)
        return _RoutedMetadata(fit_params, {"groups": groups}, score_params, callback_params)

    def _search_lattice(
        self,
        lattice: ParameterLattice,
        log: SearchLog,
        folds: list[Fold],
        y: Samples,
        report: ProgressCallback,
    ) -> None:
        """Hill-climb on a `lattice` of penalties and bandwidths, on growing subsamples of `folds`.

        Each subsample size starts from the previous optimum. A classifier's subsamples are
        stratified by `y`. Scores go to `log`, and progress to `report`.
        """
        is_stratified = is_classifier(self.estimator)
        n_classes = len(np.unique(y)) if is_stratified else 2
        min_size = min(n_classes, _MAX_COUNTED_CLASSES) * _INITIAL_ROWS_PER_CLASS
        sizes = [min(max(len(train) for train, _ in folds), self.max_samples or math.inf)]
        while sizes[0] > _MIN_LEVEL_GROWTH * min_size:
            sizes.insert(0, max(sizes[0] // _LEVEL_GROWTH, min_size))
        n_samples = 1 + max(int(rows.max()) for fold in folds for rows in fold)
        keys = draw_sampling_keys(y if is_stratified else None, n_samples)

        def score_points(
            level: int, level_folds: list[Fold], n_earlier: int, points: list[LatticePoint]
        ) -> dict[LatticePoint, float]:
            """Return the mean score on `level_folds` of each of `points` that meets the deadline.

            `level` is the index of the subsample size, and `n_earlier` the number of candidates
            scored at smaller sizes. Both only set the progress bar.
            """
            if log.candidates and time.monotonic() > log.validator.deadline:
                return {}
            report((level + 1 - 0.9 ** (len(log.candidates) - n_earlier)) / len(sizes))
            candidates = [lattice.build_candidate(point) for point in points]
            scores = zip(
                points, log.score_candidates(candidates, level_folds, ignore_progress), strict=True
            )
            return {point: score for point, score in scores if score is not None}

        points = lattice.build_initial_grid()
        for level, size in enumerate(sizes):
            level_folds = [
                (subsample_rows(train, keys, size), subsample_rows(test, keys, size))
                for train, test in folds
            ]
            score_level = functools.partial(score_points, level, level_folds, len(log.candidates))
            best = lattice.find_local_maximum(points, score_level, is_coarse=level == 0)
            if best is None:
                break
            points = [best]

    def _store_results(self, log: SearchLog, scorer: Callable[..., Scores], n_splits: int) -> None:
        """Set ``cv_results_`` and the other attributes of ``GridSearchCV``.

        `log` holds each candidate's results from `scorer` on `n_splits` folds.
        """
        extra_columns = {"n_samples": log.train_sizes, "error": log.errors}
        with warnings.catch_warnings(action="ignore"):  # of failed fits, which have been reported
            results = self._format_results(
                log.candidates, n_splits, log.build_records(), extra_columns
            )
        has_named_metrics = isinstance(self.scoring, list | dict | tuple | set)
        self.multimetric_ = "mean_test_score" not in results or has_named_metrics
        metrics = [
            key.removeprefix("mean_test_") for key in results if key.startswith("mean_test_")
        ]
        if self.multimetric_:
            self._check_refit_for_multimetric(metrics)
        # Candidates rank by their training size before their score, and failed ones come last.
        max_size = max(log.train_sizes)
        for name in metrics:
            has_failed = np.isnan(results[f"mean_test_{name}"])
            tiers = np.where(has_failed, 1 + max_size, max_size - np.array(log.train_sizes))
            ranks = results[f"rank_test_{name}"] + len(log.candidates) * tiers
            results[f"rank_test_{name}"] = rankdata(ranks, "min").astype(np.int32)
        self.cv_results_ = results
        self.n_splits_ = n_splits
        self.scorer_ = get_named_scorers(scorer)
        if self.refit or not self.multimetric_:
            metric = self.refit if self.multimetric_ else "score"
            self.best_index_ = self._select_best_index(self.refit, metric, results)
            self.best_params_ = results["params"][self.best_index_]
            if not callable(self.refit):
                self.best_score_ = results[f"mean_test_{metric}"][self.best_index_]


def _map_on_threads[T, R](function: Callable[[T], R], tasks: Sequence[T]) -> list[R]:
    """Map `function` over `tasks` on Mercer's threads, with the caller's scikit-learn settings."""
    config = get_config()  # scikit-learn keeps it in thread-local storage

    def run_task(task: T) -> R:
        with config_context(**config):
            return function(task)

    return parallel_map(run_task, tasks)


def _map_with_joblib[T, R](
    n_jobs: int | None, pre_dispatch: int | str, function: Callable[[T], R], tasks: Sequence[T]
) -> list[R]:
    """Map `function` over `tasks` through joblib, with its options `n_jobs` and `pre_dispatch`."""
    parallel = Parallel(n_jobs, pre_dispatch=pre_dispatch)
    return list(parallel(delayed(function)(task) for task in tasks))
