"""Cross-validation of parameter candidates, sharing work wherever that leaks no test data.

Candidates that differ only in their penalty form a regularization path. On each fold, a path has
one fit of a pipeline's earlier steps and one function space, and each fit is warm-started from the
previous one. None of these has seen the fold's test rows. An expensive kernel that takes nothing
from the data is computed once for all folds.
"""

import functools
import io
import math
import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from mercer.backends.arrays import Index, Samples
from mercer.backends.runtime import costs
from mercer.backends.runtime.memory import get_memory_budget
from mercer.backends.runtime.progress import ProgressCallback
from mercer.backends.runtime.threads import parallel_map, raise_if_canceled
from mercer.base.context import SharedWork
from mercer.base.estimator import Classifier
from mercer.base.hooks import (
    accepts_sample_weight,
    build_unresolved_kernel,
    can_share_work,
    fit_with_shared_work,
    has_precomputed_kernel,
)
from mercer.base.kernel_estimator import KernelEstimator
from mercer.base.kernel_names import SHORTHAND_PARAMETERS
from mercer.base.space import build_exact_gram
from mercer.base.validation import read_dataset
from mercer.kernels.base import Kernel
from mercer.model_selection.callbacks import CallbackTask
from mercer.scikit_learn import has_callbacks, index_method_params, safe_indexing

#: One combination of parameter values, as ``set_params`` takes them.
type Candidate = dict[str, Any]
#: The indices of the training rows and of the test rows.
Fold = tuple[Index, Index]
#: A score, or several by the names of their metrics.
type Scores = float | dict[str, float]

_BYTES_PER_MATRIX_ENTRY = 24  # a shared Gram matrix, and the copies of it that folds take


def get_final_step(model: BaseEstimator) -> tuple[str, BaseEstimator]:
    """Return the parameter prefix of the last step of a pipeline `model`, and that step.

    For any other `model`, return "" and the model itself.
    """
    if isinstance(model, Pipeline):
        name, step = model.steps[-1]
        return f"{name}__", step
    return "", model


def _get_separable_step(model: BaseEstimator) -> tuple[str, BaseEstimator]:
    """Return the parameter prefix and the last step of a pipeline `model`, or else ("", model).

    The step is returned only if it can be fitted apart from the earlier ones. A subclass of
    `Pipeline` may resample the rows, and routed metadata and callbacks need `Pipeline.fit`.
    """
    is_separable = (
        type(model) is Pipeline
        and not get_config()["enable_metadata_routing"]
        and not has_callbacks(model)
        and hasattr(model.steps[-1][1], "fit")
    )
    return get_final_step(model) if is_separable else ("", model)


class _KernelPickler(pickle.Pickler):
    """A pickler that represents a user's function by its identity, so that any can be compared."""

    def persistent_id(self, value: object) -> int | None:
        """Return the ``id`` of `value` if it is a user's function, or None to pickle it."""
        return id(value) if callable(value) and not isinstance(value, Kernel) else None


def _fingerprint_kernel(kernel: Kernel) -> bytes:
    """Return bytes that are equal for two kernels only if their states are equal."""
    file = io.BytesIO()
    _KernelPickler(file).dump(kernel)
    return file.getvalue()


class FoldResult(NamedTuple):
    """The result of one candidate on one fold. The field names are scikit-learn's.

    If the fit failed, the scores are None and `fit_error` describes the exception.
    """

    test_scores: Scores | None
    train_scores: Scores | None
    fit_time: float
    score_time: float
    fit_error: str | None


@dataclass
class _FoldState:
    """What the fits of one regularization path share on one fold. The first fit fills it in.

    Attributes
    ----------
    n_fits : int
        The length of the path.
    X, y : array-like
        The training data of the final step.
    preprocessor : Pipeline or None
        The fitted earlier steps, if there are any.
    shared_work : SharedWork or None
        None until the other attributes are set.
    """

    n_fits: int
    X: Samples = None
    y: Samples = None
    preprocessor: Pipeline | None = None
    shared_work: SharedWork | None = None


@dataclass
class CrossValidator:
    """The data and the scorer of a search, which evaluates candidates on folds.

    Attributes
    ----------
    estimator : estimator
    X, y : array-like
    fit_params, score_params : dict
        Further arguments of ``fit``, and of `scorer`.
    scorer : callable
    has_builtin_scorer : bool
        Whether `scorer` uses X only to predict, so that kernel values may replace it.
    has_default_scorer : bool
        Whether `scorer` is the estimator's ``score``, which for a classifier is accuracy.
    return_train_score : bool
    raise_errors : bool
        Whether a failed fit raises, and is not recorded.
    deadline : float
        The value of ``time.monotonic`` after which no fit starts.
    map_tasks : callable
        Maps a function over a list of tasks, in parallel.
    task : CallbackTask
        The parent of each fit's callback task.
    """

    estimator: BaseEstimator
    X: Samples
    y: Samples
    fit_params: dict[str, Any]
    scorer: Callable[..., Scores]
    score_params: dict[str, Any]
    has_builtin_scorer: bool
    has_default_scorer: bool
    return_train_score: bool = False
    raise_errors: bool = False
    deadline: float = math.inf
    map_tasks: Callable[..., list[list[FoldResult]]] = field(default=parallel_map)
    task: CallbackTask = field(default_factory=CallbackTask)

    def evaluate_candidates(
        self, candidates: Sequence[Candidate], folds: Sequence[Fold], report: ProgressCallback
    ) -> list[list[FoldResult] | None]:
        """Return each candidate's results on the `folds`, with progress sent to `report`.

        The entry is None if the deadline passed before it was complete. One candidate always runs.
        """
        if not candidates:
            return []
        paths = self._group_into_paths(candidates)
        n_folds = len(folds)
        factories = [self._plan_shared_matrix(candidates[path[0]], folds) for path in paths]
        # Created here, as a worker process could not add them to this process's task tree.
        subtasks = [
            [self.task.create_subtask("candidate-split-evaluation") for _ in folds]
            for _ in candidates
        ]

        def run_task(validator: CrossValidator, task: tuple[int, int]) -> list[FoldResult]:
            """Run `validator` on `task`: the indices of a regularization path and of a fold."""
            path, fold = task
            fits = [(candidates[i], subtasks[i][fold]) for i in paths[path]]
            path_results = validator.evaluate_path(fits, folds[fold], is_required=path == 0)
            report((path * n_folds + fold) / (len(paths) * n_folds))
            return path_results

        # A shared matrix is held for one path at a time. Without any, all paths run together.
        path_indices = list(range(len(paths)))
        batches = [[path] for path in path_indices] if any(factories) else [path_indices]
        results = [list[FoldResult]() for _ in candidates]
        for batch in batches:
            make_validator = factories[batch[0]]
            has_time = batch[0] == 0 or time.monotonic() < self.deadline
            validator = make_validator() if make_validator and has_time else self
            tasks = [(path, fold) for path in batch for fold in range(n_folds)]
            task_results = self.map_tasks(functools.partial(run_task, validator), tasks)
            for (path, _), path_results in zip(tasks, task_results, strict=True):
                for i, result in zip(paths[path], path_results, strict=False):
                    results[i].append(result)
        return [row if len(row) == n_folds else None for row in results]

    def _group_into_paths(self, candidates: Sequence[Candidate]) -> list[list[int]]:
        """Group the indices of `candidates` that differ only in their penalty, strongest first."""
        prefix, final_step = _get_separable_step(self.estimator)
        penalty = final_step.capabilities.penalty if can_share_work(final_step) else None
        penalty_name = f"{prefix}{penalty}"
        paths = defaultdict(list)
        for i, candidate in enumerate(candidates):
            has_penalty = isinstance(candidate.get(penalty_name), int | float | np.number)
            other_params = [
                (name, value if isinstance(value, str | int | float) else id(value))
                for name, value in candidate.items()
                if name != penalty_name
            ]
            paths[repr(other_params) if has_penalty else i].append(i)
        sign = 1 if penalty_name.endswith("C") else -1
        return [
            sorted(path, key=lambda i: sign * candidates[i][penalty_name])
            if len(path) > 1
            else path
            for path in paths.values()
        ]

    def _plan_shared_matrix(
        self, candidate: Candidate, folds: Sequence[Fold]
    ) -> Callable[[], CrossValidator] | None:
        """Return a factory of a validator on the precomputed Gram matrix of `candidate`.

        Return None unless that gives the same results on all `folds`, and is faster.
        """
        if self.task.context is not None:  # callbacks get the user's X
            return None
        try:
            model = self._build_model(candidate)
            if not (
                self.has_builtin_scorer
                and can_share_work(model)
                and model.capabilities.penalty
                and not model.approximation
                and (is_classifier(model) or is_regressor(model))
            ):
                return None
            data = read_dataset(model, self.X, None, None, "none")
            may_be_expensive = (
                data.X.dtype == object or data.n_features > costs.SHARED_MATRIX_MIN_FEATURES
            )
            if (
                has_precomputed_kernel(model)
                or not may_be_expensive
                or _BYTES_PER_MATRIX_ENTRY * data.size**2 > get_memory_budget(model.cache_size)
            ):
                return None
            user_kernel = build_unresolved_kernel(model)
            kernels = [user_kernel.resolve_params(data.take(train)) for train, _ in folds]
            if kernels[0].center_linear_terms(data.X).is_shifted():
                return None  # an estimator centers linear terms on its own training rows
            gram = build_exact_gram(kernels[0], data.X)
        except TypeError, ValueError:  # the candidate's own fits will report the error
            return None
        if (
            gram.entry_cost < costs.SHARED_MATRIX_MIN_COST
            or len(set(map(_fingerprint_kernel, kernels))) > 1
        ):
            return None
        settings = {name: value for name, value in vars(self).items() if name != "X"}
        return lambda: _PrecomputedCrossValidator(X=gram.to_dense(), **settings)

    def _build_model(self, candidate: Candidate) -> BaseEstimator:
        """Return an unfitted clone of the estimator, with the parameters `candidate`."""
        return clone(self.estimator).set_params(**clone(candidate, safe=False))

    def evaluate_path(
        self, fits: list[tuple[Candidate, CallbackTask]], fold: Fold, is_required: bool
    ) -> list[FoldResult]:
        """Fit and score parameter candidates in order on one `fold`, until the deadline.

        `fits` pairs each candidate with its callback task. The candidates differ only in their
        penalty, and so share work. If `is_required`, the first one runs even after the deadline.
        """
        results = list[FoldResult]()
        state = _FoldState(len(fits))
        train, test = fold
        for candidate, task in fits:
            raise_if_canceled()
            if time.monotonic() > self.deadline and (results or not is_required):
                break
            start = time.perf_counter()
            try:
                model = self._build_model(candidate)
                with task.call_hooks(model, train):
                    self._fit_model(model, train, state)
                fit_time = time.perf_counter() - start
                test_scores = self._score_model(model, test, train)
                train_scores = None
                if self.return_train_score:
                    train_scores = self._score_model(model, train, train)
                score_time = time.perf_counter() - start - fit_time
                results.append(FoldResult(test_scores, train_scores, fit_time, score_time, None))
            except Exception as error:
                raise_if_canceled()
                if self.raise_errors:
                    raise
                message = f"{type(error).__name__}: {error}"
                results.append(FoldResult(None, None, time.perf_counter() - start, 0.0, message))
        return results

    def _take_rows(
        self, model: BaseEstimator, rows: Index, train: Index
    ) -> tuple[Samples, Samples]:
        """Return the `rows` of X and y. For a pairwise `model`, X has only the columns `train`."""
        X = safe_indexing(self.X, rows)
        X = safe_indexing(X, train, axis=1) if get_tags(model).input_tags.pairwise else X
        return X, None if self.y is None else safe_indexing(self.y, rows)

    def _fit_model(self, model: BaseEstimator, train: Index, state: _FoldState) -> None:
        """Fit `model` on the rows `train`, reusing the work in `state`, or else recording it."""
        prefix, final_step = _get_separable_step(model)
        step_params = {}
        preprocessor_params = {}
        for name, value in index_method_params(self.X, self.fit_params, train).items():
            if name.startswith(prefix):
                step_params[name.removeprefix(prefix)] = value
            else:
                preprocessor_params[name] = value
        if state.shared_work is None:
            state.X, state.y = self._take_rows(model, train, train)
            if prefix and len(model) > 1:
                state.preprocessor = model[:-1]
                state.X = state.preprocessor.fit_transform(state.X, state.y, **preprocessor_params)
            state.shared_work = SharedWork(state.n_fits)
        supported_params = {"sample_weight"} if accepts_sample_weight(final_step) else set()
        if state.n_fits > 1 and set(step_params) <= supported_params and can_share_work(final_step):
            fit_with_shared_work(final_step, state.shared_work, state.X, state.y, **step_params)
        else:
            final_step.fit(state.X, state.y, **step_params)
        if state.preprocessor is not None:
            model.steps = [*state.preprocessor.steps, model.steps[-1]]

    def _score_model(self, model: BaseEstimator, rows: Index, train: Index) -> Scores:
        """Return the scores on `rows` of `model`, which was fitted on the rows `train`."""
        score_params = index_method_params(self.X, self.score_params, rows)
        X, y = self._take_rows(model, rows, train)
        final_step = _get_separable_step(model)[1]
        if (
            self.has_default_scorer
            and isinstance(final_step, Classifier)
            and isinstance(final_step, KernelEstimator)
            and type(final_step).score is Classifier.score
        ):
            # The validation in scikit-learn's accuracy_score takes longer than the prediction.
            is_correct = model.predict(X) == np.ravel(y)
            return float(np.average(is_correct, weights=score_params.get("sample_weight")))
        return self.scorer(model, X, y, **score_params)


class _PrecomputedCrossValidator(CrossValidator):
    """A `CrossValidator` whose X is the Gram matrix of all the rows."""

    def _build_model(self, candidate: Candidate) -> BaseEstimator:
        """Return an unfitted clone with the parameters `candidate`, but a precomputed kernel."""
        model = super()._build_model(candidate)
        defaults = {name: model.__dataclass_fields__[name].default for name in SHORTHAND_PARAMETERS}
        return model.set_params(kernel="precomputed", **defaults)
