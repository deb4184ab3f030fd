"""The search with no grid: hill climbing on a lattice of penalties and bandwidths."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import numpy as np
from sklearn.base import BaseEstimator, clone, is_regressor
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyRegressor
from sklearn.pipeline import Pipeline

from mercer.backends.arrays import Array, Samples
from mercer.base.estimator import Estimator
from mercer.base.hooks import build_unresolved_kernel, get_search_start, has_tunable_bandwidth
from mercer.base.kernel_estimator import KernelEstimator
from mercer.base.parameters import SearchStart
from mercer.base.validation import read_dataset
from mercer.kernels import Kernel
from mercer.kernels.samples import to_canonical
from mercer.model_selection.scoring import Candidate, get_final_step
from mercer.svm.base import get_tube_search_start

#: (i, j): 2ⁱ times less penalty and 2ʲ times the gamma of the lattice's origin.
type LatticePoint = tuple[int, int]

_MAX_PENALTY_STEPS = 14  # the largest |i|
_MAX_BANDWIDTH_STEPS = 40  # the largest |j|
_MIN_RELATIVE_GAIN = 1e-3  # of the score; a smaller improvement ends a climb
_N_PROBE_ROWS = 300  # on which the range of useful bandwidths is estimated
_MAX_MEAN_SIMILARITY = 0.05  # of a sample to the others; the initial grid needs no wider kernel
_MIN_SIMILAR_ROWS = 8  # the effective neighbors of a sample; it needs no narrower kernel
_DEFAULT_C = 4.0  # at the origin, for a classifier from another library


def _narrow_bandwidths(bandwidths: Candidate, n_steps: int) -> Candidate:
    """Return the parameters `bandwidths`, changed as by multiplying gamma by 2 ** `n_steps`."""
    return {
        name: value * 2.0 ** (n_steps if name.endswith("gamma") else -n_steps / 2)
        for name, value in bandwidths.items()
    }


def _get_bandwidths(kernel: Kernel) -> Candidate:
    """Return the bandwidth parameters of `kernel` and of its sub-kernels, by name."""
    suffixes = "gamma", "length_scale", "sigma"
    return {
        name: value
        for name, value in kernel.get_learnable_params().items()
        if name.endswith(suffixes)
    }


def _find_bandwidth_steps(kernel: Kernel, X: Samples) -> list[int]:
    """Return the even j for which `kernel`, with its gamma multiplied by 2ʲ, is informative on `X`.

    They range from where a sample is similar to many others, to where it is similar to only a few.
    """
    n_samples = X.shape[0]
    bandwidths = _get_bandwidths(kernel)
    probe = to_canonical(
        X[np.sort(np.random.default_rng(0).permutation(n_samples)[:_N_PROBE_ROWS])]
    )

    def compute_similarity(step: int) -> float:
        """Return mean off-diagonal / mean diagonal of K, with gamma times 2 ** `step`."""
        K = (
            clone(kernel)
            .set_params(**_narrow_bandwidths(bandwidths, step))
            .compute_matrix(probe, probe)
        )
        return float((K.sum() - K.trace()) / max(len(K) - 1, 1) / (K.trace() or 1))

    steps = [0]
    with suppress(ValueError):  # an overflow ends the range
        while steps[0] > -_MAX_BANDWIDTH_STEPS:
            similarity = compute_similarity(steps[0])
            if not 0 <= similarity < _MAX_MEAN_SIMILARITY:
                break
            if not similarity < compute_similarity(-_MAX_BANDWIDTH_STEPS) / 2:
                break  # widening cannot raise the similarity much further
            steps.insert(0, steps[0] - 2)
        min_similarity = _MIN_SIMILAR_ROWS / min(n_samples, 3000)
        previous_similarity = compute_similarity(0)
        while steps[-1] < _MAX_BANDWIDTH_STEPS:
            similarity = compute_similarity(steps[-1] + 2)
            if not min_similarity < similarity < 0.999 * previous_similarity:
                break
            steps.append(steps[-1] + 2)
            previous_similarity = similarity
    return steps


def _choose_origin(model: BaseEstimator, y: Array | None) -> SearchStart:
    """Return the starting values of a hyperparameter search of `model` on the targets `y`.

    They are two dicts by parameter name: the values to keep constant, and the initial penalty. For
    another library's model, the penalty is its parameter C.
    """
    if isinstance(model, Estimator) and (
        model.capabilities.penalty or isinstance(model, KernelEstimator)
    ):
        return get_search_start(model, y)
    if "C" not in model.get_params():
        raise ValueError(
            f"{type(model).__name__} has no penalty or kernel to tune. Give a param_grid."
        )
    return get_tube_search_start(model, y) if is_regressor(model) else ({}, {"C": _DEFAULT_C})


def _unwrap_estimator(
    model: BaseEstimator, X: Samples, y: Samples, prefix: str = ""
) -> tuple[str, BaseEstimator, Samples, Samples]:
    """Find the innermost estimator of `model`, through pipelines and meta-estimators.

    Return the prefix of its parameter names (after `prefix`), the estimator, and `X` and `y` as it
    would receive them.
    """
    if isinstance(model, Pipeline):
        for _, step in model.steps[:-1]:
            if hasattr(step, "fit_resample"):  # one of imbalanced-learn's samplers
                X, y = clone(step).fit_resample(X, y)
            elif hasattr(step, "fit"):
                X = Pipeline([("step", clone(step)), ("end", "passthrough")]).fit_transform(X, y)
        step_prefix, final_step = get_final_step(model)
        return _unwrap_estimator(final_step, X, y, prefix + step_prefix)
    if isinstance(model, TransformedTargetRegressor) and model.regressor is not None:
        columns = np.reshape(y, (len(y), -1))
        fitted = clone(model).set_params(regressor=DummyRegressor()).fit(columns, y)
        y = fitted.transformer_.transform(columns)
        return _unwrap_estimator(model.regressor, X, y, f"{prefix}regressor__")
    if hasattr(getattr(model, "estimator", None), "fit"):
        return _unwrap_estimator(model.estimator, X, y, f"{prefix}estimator__")
    return prefix, model, X, y


class ParameterLattice:
    """The candidates of `estimator` at each `LatticePoint`, around an origin set by `X` and `y`.

    The parameters that are named in `fixed` are left out of every candidate.
    """

    def __init__(
        self, estimator: BaseEstimator, X: Samples, y: Samples, fixed: Sequence[str] = ()
    ) -> None:
        """Derive the initial penalty and bandwidths of `estimator` from the data `X` and `y`.

        The parameters that are named in `fixed` are not searched.
        """
        prefix, model, X, y = _unwrap_estimator(estimator, X, y)
        constants, penalties = _choose_origin(model, y)
        bandwidths: Candidate = {}
        self._bandwidth_steps = [0]
        if isinstance(model, KernelEstimator) and has_tunable_bandwidth(model):
            data = read_dataset(clone(model), X, None, None, "none")
            kernel = build_unresolved_kernel(model).resolve_params(data)
            kernel_prefix = "" if isinstance(model.kernel, str) else "kernel__"
            for name, value in _get_bandwidths(kernel).items():
                bandwidths[kernel_prefix + name] = value
            if bandwidths:
                self._bandwidth_steps = _find_bandwidth_steps(
                    kernel.center_linear_terms(data.X), data.X
                )
        self._constants, self._penalties, self._bandwidths = (
            {prefix + name: value for name, value in params.items() if prefix + name not in fixed}
            for params in (constants, penalties, bandwidths)
        )

    def build_candidate(self, point: LatticePoint) -> Candidate:
        """Return the parameters at `point` = (i, j): 2ⁱ times less penalty, 2ʲ times gamma."""
        i, j = point
        candidate = dict(self._constants)
        for name, value in self._penalties.items():
            if name.endswith("nu"):  # it lies in (0, 1), so its odds are scaled
                candidate[name] = 1 / (1 + (1 / value - 1) * 2.0 ** (i / 2))
            else:
                candidate[name] = value * 2.0 ** (i if name.endswith("C") else -i)
        return candidate | _narrow_bandwidths(self._bandwidths, j)

    def _restrict_points(self, points: Iterable[LatticePoint]) -> list[LatticePoint]:
        """Return the distinct (penalty step, bandwidth step) `points` that are within range.

        A coordinate is first set to 0 if its parameter is not searched.
        """
        projected = ((i * bool(self._penalties), j * bool(self._bandwidths)) for i, j in points)
        return [
            (i, j)
            for i, j in dict.fromkeys(projected)
            if abs(i) <= _MAX_PENALTY_STEPS and abs(j) <= _MAX_BANDWIDTH_STEPS
        ]

    def build_initial_grid(self) -> list[LatticePoint]:
        """Return a coarse grid of (penalty step, bandwidth step) points, most promising first."""
        grid = [(i, j) for j, i in itertools.product((0, -2, 2, -4), (0, -3, 3, 6)) if i + j < 5]
        return self._restrict_points(grid + [(0, j) for j in self._bandwidth_steps])

    def find_local_maximum(
        self,
        initial_points: Sequence[LatticePoint],
        score_points: Callable[[list[LatticePoint]], dict[LatticePoint, float]],
        is_coarse: bool,
    ) -> LatticePoint | None:
        """Hill-climb from the best of `initial_points`, and return the best point found.

        A point is (penalty step, bandwidth step). `score_points` returns scores by point, and omits
        the points that it has no time for; if that is all of them, return None. If `is_coarse`, the
        climb starts with longer steps, and also follows the ridge on which a wider kernel
        compensates for a weaker penalty.
        """
        scores = score_points(list(initial_points))
        if not scores:
            return None

        def get_rank(point: LatticePoint) -> tuple[float, int, int]:
            """Return the sort key of `point`: score, then stronger penalty, then default gamma."""
            return np.nan_to_num(scores[point], nan=-np.inf), -point[0], -abs(point[1])

        best = max(scores, key=get_rank)
        for di, dj in ((3, 2), (2, 1)) if is_coarse else ((2, 1),):
            while True:
                i, j = center = best
                neighbors = [(i, j - dj), (i, j + dj), (i - di, j), (i + di, j)]
                if is_coarse:
                    neighbors += [(i - di, j + dj), (i + di, j - dj)]
                neighbors = self._restrict_points(neighbors)
                scores |= score_points([point for point in neighbors if point not in scores])
                best = max(scores, key=get_rank)
                if not scores[best] > scores[center] + _MIN_RELATIVE_GAIN * abs(scores[center]):
                    break
        return best
