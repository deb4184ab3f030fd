"""Platt scaling: a sigmoid for each pair of classes, fitted to held-out decision values."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.dataset import Dataset
from mercer.backends.runtime.costs import log_route
from mercer.backends.runtime.jit import jit
from mercer.backends.runtime.progress import ignore_progress
from mercer.backends.runtime.threads import parallel_map
from mercer.base.duplicates.groups import Duplicates, find_duplicates
from mercer.base.space import Space
from mercer.gram.base import FactoredGram, Gram
from mercer.gram.examples import Examples
from mercer.solvers.limits import Limits
from mercer.svm.formulations import NoMarginError
from mercer.svm.multiclass import MachineSet
from mercer.svm.pairs import build_pair_table

_N_MULTICLASS_FOLDS = 3
_N_BINARY_FOLDS = 4
_MAX_HELD_OUT = 5000  # observations: the folds stop once each class has its equal part of these
_FOLD_TOL_FACTOR = 100  # a fold's tolerance, relative to that of the fit
_MIN_RESOLUTION = 1e-6  # relative differences of decision values below this are solver error
# The Gaussian priors of a sigmoid of standardized values. That of its offset is about the log-odds.
_SLOPE_MEAN = 5.0
_SLOPE_PRECISION = 0.1
_OFFSET_PRECISION = 2.0
_MIN_SLOPE = 0.1  # so that a few unlucky rows cannot reverse a machine
_MAX_NEWTON_STEPS = 100
_NEWTON_STEP_TOL = 1e-3  # a step of this size leaves an error of about its square


def fit_sigmoids(
    solve_machines: Callable[[Space, Limits], MachineSet],
    space: Space,
    data: Dataset,
    class_weight: Array,
    limits: Limits,
) -> tuple[Array, Array]:
    """Fit P(first class | either class) = 1 / (1 + exp(A f + B)) for each pair of classes.

    Parameters
    ----------
    solve_machines : callable
        Fits the classifier's binary SVMs to the rows of a `Space`, here those of each fold.
    space : Space
        The Gram matrix of the full fit. The folds share it, and any approximation.
    data : Dataset
        The training rows, with class codes, and weights that include `class_weight`.
    class_weight : ndarray of shape (n_classes,)
        It affects the machines but not the sigmoids, which give the probabilities of the data.
    limits : Limits
        The solver's tolerance and resource limits in the full fit.

    Returns
    -------
    A, B : ndarray of shape (n_pairs,)
    """
    y = data.y
    n_classes = len(class_weight)
    gram = space.gram
    w = data.w / class_weight[y]
    duplicates = find_duplicates(data.X, y, w, gram, classes=True)
    w = w * duplicates.influence[duplicates.group]
    w = w * (duplicates.counts.sum() / w.sum())  # in independent observations
    resolution = max(limits.tol, _MIN_RESOLUTION)
    limits = dataclasses.replace(limits, tol=_FOLD_TOL_FACTOR * limits.tol, report=ignore_progress)
    held_out = []
    held_out_weights = np.zeros(n_classes)
    class_totals = np.bincount(y, data.w)
    for test_fraction, train_fraction in _generate_folds(duplicates, y, n_classes):
        # The classes keep their proportions. The full fit's total weight would give its scale, and
        # its weight for each row its smoothness, so the factor is their geometric mean.
        class_factors = class_totals / np.bincount(y, data.w * train_fraction)
        factor = math.sqrt(data.w @ train_fraction / class_totals.sum())
        train_weights = data.w * train_fraction * class_factors[y] * factor
        fold = copy.copy(space)
        fold.examples = Examples(space.examples.data.replace(w=train_weights).drop_zero_weights())
        try:
            fitted = solve_machines(fold, limits)
        except NoMarginError:  # its function is zero, which says nothing about the full fit's
            continue
        train_rows = np.flatnonzero(train_weights)
        test_rows = np.flatnonzero(test_fraction)
        values = _compute_pair_values(fitted, gram, train_rows, test_rows, y, limits.tol)
        held_out.append((values, y[test_rows], (w * test_fraction)[test_rows]))
        held_out_weights += np.bincount(y, w * test_fraction)
        if n_classes * held_out_weights.min() >= _MAX_HELD_OUT:
            break
    log_route("%d classes: sigmoids from %d folds", n_classes, len(held_out))
    empty = np.zeros((0, n_classes)), y[:0], w[:0]
    values, y, w = map(np.concatenate, zip(empty, *held_out, strict=True))
    order = np.argsort(y, kind="stable")
    class_offsets = np.searchsorted(y[order], np.arange(n_classes + 1))
    values = np.ascontiguousarray(values[order].T)
    return _solve_sigmoids(values, w[order], class_offsets, resolution)


def _generate_folds(
    duplicates: Duplicates, y: Index, n_classes: int
) -> Iterator[tuple[Array, Array]]:
    """Yield, for each fold, the fractions of each row's weight that are held out and fitted.

    The folds are stratified by the class codes `y`, which are below `n_classes`. Rows that
    `duplicates` marks as copies of one observation stay together. A class with one observation
    cannot be left out, so it is always fitted.
    """
    codes = y[duplicates.rows]
    sizes = np.bincount(codes, minlength=n_classes)
    rank_in_class = np.empty(len(codes), np.intp)
    class_starts = np.repeat(np.cumsum(sizes) - sizes, sizes)
    rank_in_class[np.argsort(codes, kind="stable")] = np.arange(len(codes)) - class_starts
    n_folds = _N_BINARY_FOLDS if n_classes == 2 else _N_MULTICLASS_FOLDS
    folds_per_group = np.clip(np.rint(duplicates.counts), 1, n_folds)
    for fold in range(n_folds):
        is_held_out = (fold - rank_in_class) % n_folds < folds_per_group
        test_fraction = (is_held_out / folds_per_group)[duplicates.group]
        if test_fraction.any():
            class_remains = np.bincount(y, 1 - test_fraction) > 0
            yield test_fraction, np.where(class_remains[y], 1 - test_fraction, 1.0)


def _compute_pair_values(
    fitted: MachineSet, gram: Gram, train_rows: Index, test_rows: Index, y: Index, tol: float
) -> Array:
    """Evaluate, for each held-out row, the pair of its own class with every class.

    Parameters
    ----------
    fitted : MachineSet
        The binary SVMs of one fold.
    gram : Gram
        The Gram matrix of all the rows.
    train_rows, test_rows : ndarray
        The rows on which the machines were fitted, and those to evaluate.
    y : ndarray of shape (n_samples,)
        The class code of each row.
    tol : float
        The error up to which float32 may be used.

    Returns
    -------
    ndarray of shape (n_test_rows, n_classes)
        Decision values, each positive for the lower code of its pair.
    """
    intercept = np.array([machine.intercept for machine in fitted.machines])
    codes = y[test_rows]
    n_classes = int(y.max()) + 1
    coef = fitted.coef
    is_pairwise = fitted.outputs is not None
    if coef is None:
        assert isinstance(gram, FactoredGram)
        W = np.array([machine.weights for machine in fitted.machines]).T
        outputs = gram.apply_factor(W, test_rows) + intercept
        if is_pairwise:
            return np.take_along_axis(outputs, build_pair_table(n_classes)[codes], axis=1)
        return _subtract_class_scores(outputs, codes)
    gram_float32 = gram.to_float32()
    support = np.flatnonzero(coef.any(axis=1))
    coef_norm = np.abs(coef).sum(axis=0).max() * (2 / n_classes if is_pairwise else 1)
    gram = gram_float32 if gram_float32.error_bound * coef_norm < tol else gram
    if not is_pairwise:
        outputs = gram.matmul(coef[support], test_rows, train_rows[support]) + intercept
        return _subtract_class_scores(outputs, codes)
    out = intercept[build_pair_table(n_classes)[codes]]
    test_indices = np.arange(len(test_rows))

    def evaluate_class(code: int) -> tuple[Array, Array]:
        """Return the contribution of the support vectors of class `code` to the decision values.

        The first array has each test row's pair with `code`. The second has all the pairs of the
        test rows that are in class `code`.
        """
        vectors = support[y[train_rows[support]] == code]
        F = gram.matmul(coef[vectors], test_rows, train_rows[vectors])
        return F[test_indices, codes - (codes >= code)], F[codes == code]

    for code, (column, class_block) in enumerate(parallel_map(evaluate_class, range(n_classes))):
        out[:, code] += column
        out[codes == code] += np.insert(class_block, code, 0.0, axis=1)
    return np.asarray(out)


def _subtract_class_scores(scores: Array, codes: Index) -> Array:
    """Return the decision value of each row's own class, in `codes`, against every class.

    Each is a difference of two class `scores`, and is positive for the lower code of the two. A
    single column of `scores` is that of the second of two classes.
    """
    if scores.shape[1] == 1:
        return np.hstack([-scores, -scores])
    differences = np.take_along_axis(scores, codes[:, None], axis=1) - scores
    is_lower_code = codes[:, None] < np.arange(scores.shape[1])
    return np.asarray(np.where(is_lower_code, differences, -differences))


@jit
def _solve_sigmoids(
    values: Array, w: Array, class_offsets: Index, resolution: float
) -> tuple[Array, Array]:
    """Fit a one-feature logistic regression for each pair of classes, by Newton's method.

    The values are standardized between the two classes. Gaussian priors on the slope and the offset
    keep the result finite where a pair is separable.

    This does not use `minimize_by_newton`, because there may be thousands of two-parameter problems
    and their slopes are bounded. With 26 classes and 1,000 rows, this compiled loop takes 5 ms of
    a 205 ms fit, where a call of that solver for each pair takes 516 ms.

    Parameters
    ----------
    values : ndarray of shape (n_classes, n_samples)
        The decision value of each row, in its pair with each class. The rows are sorted by class.
    w : ndarray of shape (n_samples,)
    class_offsets : ndarray of shape (n_classes + 1,)
        The first row of each class, and then the number of rows.
    resolution : float
        Relative differences of values below it are solver error, so that a constant machine gives
        the odds of the classes.

    Returns
    -------
    A, B : ndarray of shape (n_pairs,)
    """
    n_classes = len(class_offsets) - 1
    A = np.empty(n_classes * (n_classes - 1) // 2)
    B = np.empty(n_classes * (n_classes - 1) // 2)
    pair = 0
    for first in range(n_classes):
        for second in range(first + 1, n_classes):
            sides = (first, second, 1.0), (second, first, 0.0)
            mean = mean_square = log_odds = 0.0
            for code, other_code, target in sides:
                weight_sum = 1e-12
                value_sum = 0.0
                square_sum = 1e-12
                for i in range(class_offsets[code], class_offsets[code + 1]):
                    f = values[other_code, i]
                    weight_sum = weight_sum + w[i]
                    value_sum = value_sum + w[i] * f
                    square_sum = square_sum + w[i] * f * f
                mean = mean + value_sum / weight_sum / 2
                mean_square = mean_square + square_sum / weight_sum / 2
                log_odds += (2 * target - 1) * math.log(weight_sum)
            scale = 1 / math.sqrt(max(mean_square - mean**2, 0.0) + resolution**2 * mean_square)
            slope = 2.0
            offset = log_odds
            for _ in range(_MAX_NEWTON_STEPS):
                # The gradient g and the Hessian h, in the slope (0) and the offset (1).
                g0 = _SLOPE_PRECISION * (slope - _SLOPE_MEAN)
                g1 = _OFFSET_PRECISION * (offset - log_odds)
                h00 = _SLOPE_PRECISION
                h01 = 0.0
                h11 = _OFFSET_PRECISION
                for code, other_code, target in sides:
                    for i in range(class_offsets[code], class_offsets[code + 1]):
                        u = (values[other_code, i] - mean) * scale
                        p = 1 / (1 + math.exp(min(-slope * u - offset, 50.0)))
                        g = w[i] * (p - target)
                        h = w[i] * p * (1 - p)
                        g0 = g0 + g * u
                        g1 = g1 + g
                        h00 = h00 + h * u * u
                        h01 = h01 + h * u
                        h11 = h11 + h
                slope_step = min((h11 * g0 - h01 * g1) / (h00 * h11 - h01**2), slope - _MIN_SLOPE)
                offset_step = (g1 - h01 * slope_step) / h11
                step_size = abs(slope_step) + abs(offset_step)
                damping = 1 / max(1.0, step_size / (0.5 + slope))
                slope = slope - damping * slope_step
                offset = offset - damping * offset_step
                if step_size < _NEWTON_STEP_TOL:
                    break
            A[pair] = -slope * scale
            B[pair] = slope * scale * mean - offset
            pair += 1
    return A, B
