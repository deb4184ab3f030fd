"""The estimators that learn their kernel, on tables with a known generating function."""

import datetime
import time

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from scipy.special import expit
from sklearn.linear_model import LinearRegression

import mercer
from mercer.learned_kernel import clusters, fit, short_range


def compute_rmse(a, b):
    return np.sqrt(np.mean((a - b) ** 2))


def generate_mixed_table(n, seed):
    """A table with a column of each common type, and its noiseless target."""
    rng = np.random.default_rng(seed)
    days = pd.Timestamp("2021-01-04") + pd.to_timedelta(rng.integers(0, 700, n), "D")
    table = pd.DataFrame(
        {
            "income": np.exp(2 * rng.normal(size=n)) * 1e9,
            "color": rng.choice(["red", "green", "blue"], n),
            "day": days,
            "gappy": np.where(rng.random(n) < 0.3, np.nan, rng.normal(size=n)),
            "noise": rng.normal(size=n),
            "constant": 1,
        }
    )
    f = np.log(table.income / 1e9) / 2 + 2 * (table.color == "red") + 2 * (days.day_of_week >= 5)
    return table, (f + table.gappy.isna()).to_numpy()


@pytest.fixture(scope="module")
def fitted():
    table, f = generate_mixed_table(500, 0)
    y = f + 0.2 * np.random.default_rng(1).normal(size=len(f))
    return mercer.AutoKernelRegressor().fit(table, y), table, y


def test_a_mixed_table_is_fitted_to_within_its_noise(fitted):
    table, f = generate_mixed_table(300, 2)
    assert compute_rmse(fitted[0].predict(table), f) < 0.15
    kinds = list(fitted[0].kinds_.values())
    assert kinds == ["number", "category", "date", "number", "number", "number"]


def test_importances_and_effects_match_the_generating_function(fitted):
    variances = np.array([1, 4 * 2 / 9, 4 * 10 / 49, 0.21, 0, 0])
    assert np.allclose(fitted[0].feature_importances_, variances / variances.sum(), atol=0.06)
    levels, outputs = fitted[0].effect("color")
    assert np.ptp(outputs[:, 0] - 2 * (levels == "red")) < 0.15
    incomes, outputs = fitted[0].effect(0)
    assert np.std(outputs[:, 0] - np.log(incomes) / 2) < 0.12
    with pytest.raises(ValueError, match="'constant' has no effect curve"):
        fitted[0].effect("constant")


def test_the_container_and_the_spelling_do_not_matter(fitted):
    model, table, _ = fitted
    expected = model.predict(table)
    written = table.assign(day=table.day.dt.strftime("%Y-%m-%d"), color=table.color.str.upper())
    for other in (pl.from_pandas(table), written, table.astype({"color": "category"})):
        assert np.allclose(model.predict(other), expected, atol=1e-9)
    assert np.allclose(model.predict(table[:1]), expected[:1], atol=1e-9)


def test_unseen_levels_and_extreme_values_give_bounded_predictions(fitted):
    model, table, y = fitted
    invalid = table[:3].assign(color=["mauve", None, "red"], noise=[1e300, np.nan, -1e9])
    assert (abs(model.predict(invalid) - y.mean()) < 2 * np.ptp(y)).all()
    with pytest.raises(ValueError, match="'noise' contains infinity"):
        model.predict(table.assign(noise=np.inf))


def test_the_kernel_serves_other_estimators_and_is_saved(fitted, tmp_path):
    model, table, y = fitted
    queries, f = generate_mixed_table(200, 3)
    K = model.kernel_(table[:150])
    assert np.linalg.eigvalsh(K)[0] > -1e-9
    assert np.allclose(K.diagonal(), model.kernel_.diag(table[:150]))
    svc = mercer.SVC(10, kernel=model.kernel_).fit(table, y > 1.5)
    assert svc.score(queries, f > 1.5) > 0.9
    process = mercer.GaussianProcessRegressor(kernel=model.kernel_).fit(table, y)
    assert compute_rmse(process.predict(queries), f) < 0.15
    assert mercer.KernelPCA(2, kernel=model.kernel_).fit_transform(table).shape == (500, 2)
    for estimator, method in [(svc, "decision_function"), (model, "predict_interval")]:
        mercer.save(estimator, tmp_path / "model")
        reloaded = getattr(mercer.load(tmp_path / "model"), method)(queries)
        assert np.allclose(reloaded, getattr(estimator, method)(queries), atol=1e-12)
    with pytest.raises(ValueError, match="learned on"):
        mercer.SVC(kernel=model.kernel_).fit(table.iloc[:, ::-1], y > 1.5)


@pytest.mark.parametrize("column_type", ["text", "sequence", "vector", "category", "sparse"])
def test_each_column_type_carries_its_signal(column_type, rng):
    y = rng.random(400) < 0.5
    if column_type == "text":
        words = [f"word{j}" for j in range(300)]
        values = [
            " ".join([*rng.choice(words, 6), rng.choice(["good", "fine"]) if c else "bad"])
            for c in y
        ]
    elif column_type == "sequence":
        values = ["".join(rng.choice(list("ACGT"), 30)) + ("TATAAT" if c else "GCCGGC") for c in y]
    elif column_type == "vector":
        values = list(rng.normal(size=(400, 100)) + 0.6 * y[:, None])
    else:
        values = 2 * rng.integers(0, 30, 400) + y
    X = pd.DataFrame({"cells": values, "noise": rng.normal(size=400)})
    if column_type == "sparse":
        indicators = sparse.csr_array(np.eye(60)[values])
        X = sparse.hstack(
            [indicators, sparse.random_array((400, 9000), density=5e-4, rng=rng) / 4], "csr"
        )
    kinds = {"cells": "category"} if column_type == "category" else None
    model = mercer.AutoKernelClassifier(kinds=kinds).fit(X[:300], y[:300])
    assert next(iter(model.kinds_.values())) == column_type
    assert model.score(X[300:], y[300:]) > 0.93
    assert model.feature_importances_[: 60 if column_type == "sparse" else 1].sum() > 0.8


def test_one_extreme_value_does_not_hide_its_column(rng):
    x = rng.normal(size=(120, 1))
    model = mercer.AutoKernelRegressor().fit(np.r_[x, [[1e12]]], np.r_[np.sin(x[:, 0]), 0])
    assert model.score(x, np.sin(x[:, 0])) > 0.95


def test_an_interaction_is_found_among_columns_of_noise(rng):
    X = rng.normal(size=(1000, 12))
    f = np.sign(X[:, 0]) * np.sign(X[:, 1])
    model = mercer.AutoKernelRegressor().fit(X[:500], f[:500] + 0.2 * rng.normal(size=500))
    assert compute_rmse(model.predict(X[500:]), f[500:]) < 0.4


def test_few_heavy_tailed_rows_are_fitted_about_as_well_as_by_a_line():
    rng = np.random.default_rng(1)
    X = rng.standard_t(3, (150, 1))
    y = X[:, 0] + 0.3 * rng.normal(size=150) * (1 + abs(X[:, 0]))
    queries = rng.standard_t(3, (2000, 1))
    y_true = queries[:, 0] + 0.3 * rng.normal(size=2000) * (1 + abs(queries[:, 0]))
    for n in (30, 150):
        models = mercer.AutoKernelRegressor(), LinearRegression()
        mercer_score, linear_score = (
            estimator.fit(X[:n], y[:n]).score(queries, y_true) for estimator in models
        )
        assert mercer_score > linear_score - 0.1


def test_intervals_cover_and_widen_with_the_noise(rng):
    X = rng.uniform(-1, 1, (5000, 2))
    is_noisy = X[:, 1] > 0
    y = np.sin(3 * X[:, 0]) + np.where(is_noisy, 0.6, 0.15) * rng.normal(size=5000)
    model = mercer.AutoKernelRegressor().fit(X[:1200], np.c_[y, -1000 * y][:1200])
    both = model.predict_interval(X[1200:])
    (lower, upper) = both[:, 0].T
    y = y[1200:]
    is_noisy = is_noisy[1200:]
    assert np.allclose(both[:, 1], -1000 * both[:, 0, ::-1], atol=1)
    assert 0.875 < np.mean((lower <= y) & (y <= upper)) < 0.925
    assert np.mean((upper - lower)[is_noisy]) > 2 * np.mean((upper - lower)[~is_noisy])
    assert np.isinf(model.predict_interval(X[:1], 0.9999)).all()
    with pytest.raises(ValueError, match="between 0 and 1"):
        model.predict_interval(X, 90)


def test_repeated_rows_do_not_narrow_the_intervals_of_new_rows(rng):
    X = rng.normal(size=(100, 3))
    y = rng.normal(size=100)
    model = mercer.AutoKernelRegressor().fit(X.repeat(5, 0), y.repeat(5))
    lower, upper = model.predict_interval(rng.normal(size=(100, 3))).T
    assert np.median(upper - lower) > 2.6  # 3.29 for a standard normal


def test_probabilities_are_near_the_true_ones_and_a_class_may_be_rare(rng):
    X = rng.normal(size=(1600, 3))
    p = expit(2 * X[:, 0] - X[:, 1] ** 2)
    y = (rng.random(1600) < p).astype(int)
    y[0] = 2
    P = mercer.AutoKernelClassifier().fit(X[:1100], y[:1100]).predict_proba(X[1100:])
    assert compute_rmse(P[:, 1], p[1100:]) < 0.06
    assert P[:, 2].mean() < 0.01


@pytest.mark.parametrize("y", [np.ones(20), np.arange(20.0)])
def test_constant_columns_give_the_mean(y):
    table = pd.DataFrame({"a": 1.0, "b": None, "c": datetime.date(2020, 1, 1)}, range(20))
    assert np.allclose(mercer.AutoKernelRegressor().fit(table, y).predict(table), y.mean())


@pytest.fixture
def low_rank_route(monkeypatch):
    """Tables of over 1,000 rows take the route of those with millions."""
    for name, value in {"MAX_EXACT_SITES": 1000, "N_CENTERS": 64, "N_STEPS": 20}.items():
        monkeypatch.setattr(fit, name, value)
    monkeypatch.setattr(short_range, "_N_STEPS", 12)
    monkeypatch.setattr(clusters, "_MAX_CLUSTER_SIZE", 750)


def test_many_rows_get_fine_detail_and_the_same_model_on_dask(low_rank_route, rng, tmp_path):
    table = pd.DataFrame(rng.random((4500, 2)), columns=["u", "v"]).assign(
        c=rng.choice(["a", "b"], 4500)
    )
    f = (np.sin(25 * table.u) * np.sin(25 * table.v) + (table.c == "a")).to_numpy()
    y = f + 0.1 * rng.normal(size=4500)
    model = mercer.AutoKernelRegressor(max_samples=2500).fit(table[:3500], y[:3500])
    predicted = model.predict(table[3500:])
    (lower, upper) = model.predict_interval(table[3500:]).T
    assert compute_rmse(predicted, f[3500:]) < 0.15  # the detail has a deviation of 0.5
    assert 0 < model.optimality_gap_ < 1e-3
    assert 0.86 < np.mean((lower <= y[3500:]) & (y[3500:] <= upper)) < 0.94
    partitions = dd.from_pandas(table[:3500].assign(y=y[:3500]), npartitions=3)
    with dask.config.set(scheduler="sync"):
        dask_model = mercer.AutoKernelRegressor(max_samples=2500).fit(
            partitions[list(table)], partitions.y
        )
        lazy = dask_model.predict(dd.from_pandas(table[3500:], npartitions=2)).compute()
    assert np.allclose(lazy, predicted, atol=1e-6)
    mercer.save(model, tmp_path / "model")
    assert np.array_equal(mercer.load(tmp_path / "model").predict(table[3500:]), predicted)


def test_many_noisy_rows_of_two_classes_get_the_true_probabilities(low_rank_route, rng):
    X = rng.normal(size=(5000, 3))
    p = expit(3 * X[:, 0] + X[:, 1] - 2)
    model = mercer.AutoKernelClassifier(max_samples=2500).fit(X, rng.random(5000) < p)
    assert compute_rmse(model.predict_proba(X)[:, 1], p) < 0.035


@pytest.mark.parametrize("classes", [False, True])
def test_each_of_many_rare_levels_gets_its_effect(low_rank_route, rng, tmp_path, classes):
    effects = 2 * rng.normal(size=300)
    codes = rng.integers(0, 300, 4000)
    table = pd.DataFrame({"shop": [f"s{code}" for code in codes], "x": rng.normal(size=4000)})
    f = effects[codes] + table.x.to_numpy()
    if classes:
        model = mercer.AutoKernelClassifier().fit(table, rng.random(4000) < expit(f))
        assert (
            compute_rmse(model.predict_proba(table)[:, 1], expit(f)) < 0.12
        )  # 0.3 without the levels
        return
    model = mercer.AutoKernelRegressor().fit(table, f + rng.normal(size=4000))
    assert (
        compute_rmse(model.predict(table), f) < 0.33
    )  # the mean of a level's 13 rows is off by 0.28
    assert abs(model.predict(pd.DataFrame({"shop": ["new"], "x": [0.0]}))[0]) < 0.5
    mercer.save(model, tmp_path / "model")
    assert np.array_equal(mercer.load(tmp_path / "model").predict(table), model.predict(table))


def test_sequences_give_positional_and_count_features(rng, tmp_path):
    aligned = ["".join(rng.choice(list("ACGT"), 20)) for _ in range(300)]
    chains = ["".join(rng.choice(list("CNOc"), rng.integers(3, 30))) for _ in range(300)]
    y = np.array([4 * (a[7] == "G") + b.count("C") for a, b in zip(aligned, chains, strict=True)])
    table = pd.DataFrame({"aligned": aligned, "chain": chains})
    model = mercer.AutoKernelRegressor(kinds=dict.fromkeys(table, "sequence")).fit(
        table[:200], y[:200]
    )
    mercer.save(model, tmp_path / "model")
    queries = table[200:].assign(aligned=table.aligned.str.lower())
    assert compute_rmse(mercer.load(tmp_path / "model").predict(queries), y[200:]) < 0.3


@pytest.mark.parametrize(
    ("n", "task_name"), [(5000, "An exact fit on 5,000"), (200_000, "Holding")]
)
def test_a_fit_beyond_cache_size_is_refused_with_a_hint(rng, n, task_name):
    X = rng.normal(size=(n, 3))
    with pytest.raises(MemoryError, match=rf"{task_name}.* 40 MB .* max_samples=\d+"):
        mercer.AutoKernelRegressor(cache_size=40).fit(X, X[:, 0])


def test_an_invalid_value_is_reported_with_the_kinds_parameter(fitted):
    model, table, _ = fitted
    invalid = table[:3].assign(noise=["1.5", "2.5", "lots"])
    with pytest.raises(ValueError, match=r"'lots' in row 2\. .*kinds=\{'noise': 'category'\}\.$"):
        model.predict(invalid)


def test_a_time_budget_shortens_the_fit(rng, monkeypatch):
    X = rng.normal(size=(600, 3))
    ticks = iter(np.arange(0, 1e4, 0.1))
    monkeypatch.setattr(time, "monotonic", lambda: next(ticks))  # each step takes 0.1 s
    model = mercer.AutoKernelRegressor(time_budget=2).fit(X, X[:, 0] ** 2)
    assert next(ticks) < 2.5
    assert model.score(X, X[:, 0] ** 2) > 0.9
