"""Small tables whose right answer can be checked by eye."""

import time

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.metrics import log_loss, mean_tweedie_deviance, r2_score, root_mean_squared_error

from mercer import AutoKernelClassifier, AutoKernelRegressor
from mercer.cli import main
from mercer.learned_kernel import fit


def measure_coverage(model, X, y):
    lower, upper = model.predict_interval(X).T
    return np.mean((lower <= y) & (y <= upper))


@pytest.mark.parametrize("operator", [np.logical_and, np.logical_xor])
def test_boolean_functions_of_two_flags_are_learned(rng, operator):
    X = rng.integers(0, 2, (1000, 2))
    y = operator(X[:, 0], X[:, 1])
    probabilities = AutoKernelClassifier().fit(X, y).predict_proba(X)[:, 1]
    assert abs(probabilities - y).max() < 0.01


def test_a_price_list_is_looked_up(rng):
    prices = pd.Series([5.0, 99, 12, 40, 7, 63, 21, 80], list("abcdefgh"))
    table = pd.DataFrame({"code": rng.choice(prices.index, 800)})
    y = prices[table["code"]].to_numpy()
    model = AutoKernelRegressor().fit(table, y)
    assert abs(model.predict(table) - y).max() < 0.01
    assert abs(model.predict_interval(table) - y[:, None]).max() < 0.1


@pytest.mark.parametrize("is_grouped", [False, True])
def test_the_rates_of_two_groups_are_the_observed_ones(rng, is_grouped):
    table = pd.DataFrame({"group": rng.choice(["a", "b"], 4000)})
    table["y"] = rng.random(4000) < np.where(table["group"] == "a", 0.05, 0.25)
    expected = table.groupby("group")["y"].mean()
    counts = table.value_counts().reset_index() if is_grouped else table.assign(count=1)
    model = AutoKernelClassifier().fit(counts[["group"]], counts["y"], counts["count"])
    rates = model.predict_proba(pd.DataFrame({"group": ["a", "b"]}))[:, 1]
    assert abs(rates - expected).max() < 0.015


@pytest.mark.parametrize("n_codes", [3, 100])
def test_a_row_number_does_not_hide_a_lookup(rng, n_codes):
    codes = np.resize(np.arange(n_codes), 6 * n_codes + 42)
    table = pd.DataFrame({"code": pd.Categorical(codes), "row": np.arange(len(codes))})
    y = rng.normal(size=n_codes)[codes]
    model = AutoKernelRegressor().fit(table, y)
    assert abs(model.predict(table.assign(row=table["row"] + 1000)) - y).max() < 0.01


def test_a_repeated_discrete_table_gives_the_intervals_of_one_copy(rng):
    X = rng.integers(0, 12, (1200, 2))
    y = X[:, 0] + rng.normal(size=1200)
    model = AutoKernelRegressor().fit(X[:200].repeat(3, 0), y[:200].repeat(3))
    assert 0.85 < measure_coverage(model, X[200:], y[200:]) < 0.95
    assert root_mean_squared_error(y[200:], model.predict(X[200:])) < 1.1


def test_round_counts_are_not_taken_for_a_repeated_table():
    positives = np.array([50, 250, 100, 400, 150, 300, 200, 50])
    X = np.arange(8).repeat(1000)[:, None]
    y = np.concatenate([np.arange(1000) < count for count in positives])
    rates = AutoKernelClassifier().fit(X, y).predict_proba(X[::1000])[:, 1]
    assert abs(rates - positives / 1000).max() < 0.015


def test_replicated_doses_are_interpolated(rng):
    doses = np.arange(5.0).repeat(200)
    model = AutoKernelRegressor().fit(doses[:, None], (doses - 2) ** 2 + rng.normal(size=1000))
    queries = np.array([0, 0.01, 1.5, 2, 2.01, 3.99, 4])
    assert abs(model.predict(queries[:, None]) - (queries - 2) ** 2).max() < 0.5


def duplicate_rows(X, variant, rng):
    if variant == "exact":
        return np.vstack([X, X])
    if variant == "jitter":
        return np.vstack([X, X]) + 1e-3 * rng.normal(size=(2 * len(X), X.shape[1]))
    return np.c_[np.vstack([X, X]), np.arange(2 * len(X))]


@pytest.mark.parametrize("variant", ["exact", "jitter", "row number"])
def test_copies_do_not_spoil_predictions_for_new_rows(rng, variant):
    X = rng.normal(size=(300, 5))
    queries = rng.normal(size=(2000, 5))
    y = X[:, 0] + rng.normal(size=300)
    y_new = queries[:, 0] + rng.normal(size=2000)
    duplicated = duplicate_rows(X, variant, rng)
    new_rows = np.c_[queries, rng.integers(0, 600, 2000)][:, : duplicated.shape[1]]
    model = AutoKernelRegressor().fit(duplicated, np.r_[y, y])
    assert 0.86 < measure_coverage(model, new_rows, y_new) < 0.94
    assert root_mean_squared_error(y_new, model.predict(new_rows)) < 1.05
    classifier = AutoKernelClassifier().fit(duplicated, np.r_[y, y] > 0)
    expected = log_loss(y_new > 0, LogisticRegression().fit(X, y > 0).predict_proba(queries))
    assert log_loss(y_new > 0, classifier.predict_proba(new_rows)) < 1.05 * expected


@pytest.mark.parametrize("variant", ["12,000 zero rows", "600 zero rows", "one large weight"])
def test_one_heavy_site_does_not_hide_the_other_rows(rng, variant):
    X = rng.normal(size=(500, 2))
    queries = rng.normal(size=(1000, 2))
    n_zeros = {"12,000 zero rows": 12_000, "600 zero rows": 600}.get(variant, 0)
    X = np.vstack([X, np.zeros((n_zeros, 2))])
    weights = np.ones(len(X))
    weights[0] = 1 if n_zeros else 2e4
    model = AutoKernelRegressor().fit(X, np.sin(X[:, 0]) + X[:, 1], weights)
    assert model.score(queries, np.sin(queries[:, 0]) + queries[:, 1]) > 0.99
    assert np.isfinite(model.predict_interval(np.vstack([queries, X]))).all()


@pytest.mark.slow
@pytest.mark.parametrize("column_type", ["sparse", "text"])
def test_a_linear_target_on_thousands_of_features_is_exact_on_many_rows(rng, column_type):
    X = sparse.random_array((13_000, 3000), density=0.01, rng=rng, format="csr")
    if column_type == "text":
        words = rng.integers(0, 3000, (13_000, 30))
        y = rng.normal(size=3000)[words].sum(1)
        X = pd.DataFrame({"text": [" ".join(f"word{j}" for j in row) for row in words]})
    else:
        y = X @ rng.normal(size=3000)
    y += 0.1 * rng.normal(size=13_000)
    model = AutoKernelRegressor().fit(X[:10_001], y[:10_001])
    features = TfidfVectorizer().fit_transform(X["text"]) if column_type == "text" else X
    ridge = Ridge(0.01).fit(features[:10_001], y[:10_001])
    expected = 1 - ridge.score(features[10_001:], y[10_001:])
    assert 1 - model.score(X[10_001:], y[10_001:]) < 1.1 * expected
    assert 0.87 < measure_coverage(model, X[10_001:], y[10_001:]) < 0.94


@pytest.mark.slow
def test_a_linear_target_on_300_columns_is_fitted_as_by_ridge(rng):
    X = rng.normal(size=(3001, 300))
    y = X @ rng.normal(size=300) / 10 + 0.1 * rng.normal(size=3001)
    model = AutoKernelRegressor().fit(X[:1001], y[:1001])
    expected = root_mean_squared_error(
        y[1001:], RidgeCV().fit(X[:1001], y[:1001]).predict(X[1001:])
    )
    assert root_mean_squared_error(y[1001:], model.predict(X[1001:])) < 1.02 * expected
    assert 0.87 < measure_coverage(model, X[1001:], y[1001:]) < 0.93


def test_unscaled_numbers_beside_sparse_indicators_are_used(rng):
    n = 2200
    age = rng.uniform(20, 70, n)
    income = rng.lognormal(10, 0.5, n)
    codes = rng.integers(0, 1400, n)
    indicators = sparse.csr_array((np.ones(n), codes, np.arange(n + 1)), (n, 1400))
    X = sparse.hstack([sparse.csr_array(np.c_[age, income]), indicators], "csr")
    y = (
        np.sin(age / 8)
        + np.log(income)
        + 0.1 * rng.normal(size=1400)[codes]
        + 0.1 * rng.normal(size=n)
    )
    model = AutoKernelRegressor().fit(X[:1900], y[:1900])
    assert model.kinds_ == {"0": "sparse"}
    assert model.score(X[1900:], y[1900:]) > 0.95
    assert model.feature_importances_[:2].sum() > 0.9


@pytest.mark.slow
def test_intervals_cover_on_fifty_rows():
    coverages = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(550, 10))
        y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.5 * rng.normal(size=550)
        coverages.append(
            measure_coverage(AutoKernelRegressor().fit(X[:50], y[:50]), X[50:], y[50:])
        )
    assert 0.87 < np.mean(coverages) < 0.95


def test_one_mistyped_target_is_named_and_does_no_harm(rng):
    X = rng.normal(size=(400, 2))
    expected = 10 + np.sin(2 * X[:, 0]) + X[:, 1]
    y = expected + 0.2 * rng.normal(size=400)
    y[7] *= 100
    model = AutoKernelRegressor().fit(X, y)
    assert np.median(abs(model.predict(X) - expected)) < 0.05
    assert model.outliers_.tolist() == [7]


def test_a_heavy_tail_keeps_its_mean(rng):
    X = rng.normal(size=(1000, 2))
    y = np.exp(0.5 * X[:, 0] + 1.5 * rng.normal(size=1000))
    model = AutoKernelRegressor().fit(X, y)
    assert not len(model.outliers_)
    assert model.predict(X).mean() == pytest.approx(y.mean(), rel=0.1)


def test_extreme_targets_that_a_column_explains_are_kept(rng):
    table = pd.DataFrame({"x": rng.normal(size=400), "type": ["yacht"] * 4 + ["car", "van"] * 198})
    y = table["x"] + 1000 * (table["type"] == "yacht")
    model = AutoKernelRegressor().fit(table, y)
    assert not len(model.outliers_)
    assert model.predict(table[:1].assign(x=0.0))[0] == pytest.approx(1000, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("n", [4000, 5100])
def test_a_fine_pattern_is_found(rng, n):
    X = rng.random((n + 1000, 2))
    y = np.sin(40 * X[:, 0]) * np.sin(40 * X[:, 1])
    assert AutoKernelRegressor().fit(X[:n], y[:n]).score(X[n:], y[n:]) > 0.9


def test_a_line_continues_beyond_the_data():
    rng = np.random.default_rng(3)
    X = rng.lognormal(0, 2, (2000, 2))
    y = X[:, 0] + 0.1 * rng.normal(size=2000)
    model = AutoKernelRegressor().fit(X[:300], y[:300])
    assert model.score(X[300:], y[300:]) > 0.9999
    queries = np.array([[1.0, 1], [2375, 1]])
    lower, upper = model.predict_interval(queries).T
    assert lower[1] < 2375 < upper[1]
    assert upper[1] - lower[1] > 1.5 * (upper[0] - lower[0])


def test_intervals_widen_in_a_gap_and_beyond_the_data(rng):
    x = np.r_[rng.uniform(0, 3, 150), rng.uniform(7, 10, 150)]
    model = AutoKernelRegressor().fit(x[:, None], np.sin(2 * x) + 0.05 * rng.normal(size=300))
    inside, gap, beyond = np.diff(model.predict_interval([[1.5], [5], [14]]))[:, 0]
    assert inside < 0.3
    assert min(gap, beyond) > 1


@pytest.mark.parametrize("n_entries", [5, 80])
@pytest.mark.parametrize("defect", ["missing entry", "huge row"])
def test_a_defect_in_a_vector_column_does_not_hide_it(rng, n_entries, defect):
    latent = rng.normal(size=(700, 3))
    vectors = latent @ rng.normal(size=(3, n_entries)) + 0.01 * rng.normal(size=(700, n_entries))
    y = np.sin(latent[:, 0]) + latent[:, 1]
    if defect == "missing entry":
        vectors[:, 2] = np.nan
    else:
        vectors[0] *= 1e6
    table = pd.DataFrame({"vector": list(vectors)})
    assert AutoKernelRegressor().fit(table[:400], y[:400]).score(table[400:], y[400:]) > 0.98


@pytest.mark.parametrize("dtypes", [("float64", "float32"), ("float32", "float64")])
def test_numeric_levels_survive_a_cast(rng, dtypes):
    prices = np.sort(rng.uniform(1, 100, 40)).round(2)
    effects = rng.normal(size=40)
    codes = rng.integers(0, 40, 1000)
    X = np.c_[prices[codes], rng.normal(size=1000)]
    y = effects[codes] + X[:, 1] + 0.3 * rng.normal(size=1000)
    model = AutoKernelRegressor().fit(X[:800].astype(dtypes[0]), y[:800])
    expected, predicted = (model.predict(X[800:].astype(dtype)) for dtype in dtypes)
    assert r2_score(y[800:], predicted) > 0.9
    assert abs(predicted - expected).max() < 0.01
    values, outputs = model.effect(0)
    assert np.allclose(values, prices)
    assert np.corrcoef(outputs[:, 0], effects)[0, 1] > 0.98


def test_a_lookup_on_a_number_survives_a_cast(rng):
    prices = (200 + rng.uniform(0, 100, 300)).repeat(3)[:, None]
    y = rng.normal(size=300).repeat(3)
    model = AutoKernelRegressor().fit(prices, y)
    assert abs(model.predict(prices.astype("float32")) - model.predict(prices)).max() < 1e-9
    assert model.score(prices, y) > 0.98


def test_weighted_costs_are_no_worse_than_a_constant_and_never_negative(rng):
    n = 12_000
    X = np.c_[rng.normal(size=(n, 3)), rng.integers(0, 5, n)]
    exposure = rng.uniform(0.005, 1, n)
    counts = rng.poisson(0.15 * np.exp(0.2 * X[:, 0]) * exposure)
    y = rng.gamma(counts + 1e-300, 1) * rng.lognormal(7, 1, n) * (counts > 0) / exposure
    model = AutoKernelRegressor().fit(X[:2500], y[:2500], exposure[:2500])
    constant = np.full(n - 2500, np.average(y[:2500], weights=exposure[:2500]))
    deviance, expected = (
        mean_tweedie_deviance(y[2500:], predicted, sample_weight=exposure[2500:], power=1.5)
        for predicted in (model.predict(X[2500:]), constant)
    )
    assert model.loss_ == "tweedie"
    assert deviance < 1.01 * expected
    assert model.predict_interval(X).min() == 0


def test_a_time_budget_bounds_the_work_on_a_wide_table(rng, monkeypatch):
    """With the clock stopped, only the planned work depends on the budget."""
    X = rng.normal(size=(4500, 1000))
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    monkeypatch.setattr(fit, "N_STEPS", 3)
    model = AutoKernelRegressor(time_budget=1).fit(X, X[:, 0])
    assert len(model.kernel_.encoding.columns) == 50
    assert model.score(X[:500], X[:500, 0]) > 0.99


def test_the_summary_names_the_line_of_a_mistyped_target(rng, tmp_path, capsys):
    table = pd.DataFrame({"x": rng.normal(size=60)})
    table["y"] = 10 + table["x"] + 0.2 * rng.normal(size=60)
    table.loc[7, "y"] *= 100
    table.to_csv(tmp_path / "table.csv", index=False)
    main(["fit", str(tmp_path / "table.csv"), "--target", "y", "-o", str(tmp_path / "model")])
    assert "y is far beyond all its other values on row 9" in capsys.readouterr().out
