"""On random tables with a known truth, the model is never far behind a simple one.

MERCER_SEEDS=1000:1200 runs other seeds in place of the slow suite's.
"""

import os
import warnings

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from mercer import AutoKernelClassifier, AutoKernelRegressor
from tests.learned_kernel.generator import compute_error, generate_table, predict_with_baselines

SLOW_SEEDS = range(*map(int, os.environ.get("MERCER_SEEDS", "0:30").split(":")))


def fit_and_predict(table, train, queries):
    model = AutoKernelClassifier() if table.n_classes else AutoKernelRegressor()
    weights = None if table.weights is None else table.weights[train]
    model.fit(table.take(train), table.y[train], weights)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of unseen groups
        return model, (model.predict_proba if table.n_classes else model.predict)(
            table.take(queries)
        )


def check_table(table):
    """Return the error over the best baseline's, and the coverage or the calibration slope."""
    train, queries = table.split()
    model, predictions = fit_and_predict(table, train, queries)
    with threadpool_limits(1):
        baselines = predict_with_baselines(table, train, queries)
    best_error = min(compute_error(table, queries, baseline) for baseline in baselines.values())
    ratio = compute_error(table, queries, predictions) / best_error
    # The best of four is partly luck, and more so on few rows.
    n = len(train) // (2 if "copies" in table.description else 1)
    assert ratio < 1.03 + 1.5 / np.sqrt(n), table.description
    y = table.y[queries]
    if table.n_classes:
        # The mean confidence in the predicted class is that class's true mean probability.
        predicted = predictions.argmax(1)
        gap = np.mean((predictions - table.means[queries])[np.arange(len(y)), predicted])
        assert abs(gap) < 0.01 + 1.5 / np.sqrt(n), table.description
        return ratio, gap
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        lower, upper = model.predict_interval(table.take(queries)).T
    assert np.isfinite(upper).all()
    assert table.y[train].min() < 0 or min(lower.min(), predictions.min()) >= 0
    # Four standard errors of a conformal interval's coverage. A point mass at 0 is covered whole.
    coverage = np.mean((lower <= y) & (y <= upper))
    margin = 4 * np.sqrt(0.09 / n + 0.09 / len(y))
    assert 0.9 - margin < coverage < 0.9 + margin + min(np.mean(y == 0), 0.05), table.description
    return ratio, coverage


@pytest.mark.parametrize(("seed", "n_rows"), [(s, [30, 60, 120][s % 3]) for s in range(500, 512)])
def test_small_tables(seed, n_rows):
    check_table(generate_table(seed, n_rows))


@pytest.mark.slow
@pytest.mark.parametrize("seed", SLOW_SEEDS)
def test_tables_of_any_size(seed):
    check_table(generate_table(seed))


@pytest.mark.slow
@pytest.mark.parametrize("seed", SLOW_SEEDS[::10])
def test_the_error_does_not_rise_with_more_rows(seed):
    table = generate_table(seed, 5200)
    errors = []
    for n_rows in (240, 1000, 4900, 5200):
        train, queries = table.split(n_rows)
        errors.append(compute_error(table, queries, fit_and_predict(table, train, queries)[1]))
    assert (np.divide(errors[1:], errors[:-1]) < 1.03).all(), (table.description, errors)
