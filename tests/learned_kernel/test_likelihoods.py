"""The losses and the quantiles of the regressor, against the distributions that made the data."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mercer
from mercer import AutoKernelClassifier, AutoKernelRegressor


def draw_targets(rng, family, means):
    if family == "poisson":
        return rng.poisson(means)
    if family == "gamma":
        return 1000 * rng.gamma(3, means / 3)
    counts = rng.poisson(means / 3)
    return np.where(counts, rng.gamma(2 * counts + 1e-9, 1.5), 0)


@pytest.mark.parametrize("family", ["poisson", "gamma", "tweedie"])
def test_counts_prices_and_costs_get_their_likelihood(rng, family, tmp_path):
    X = rng.normal(size=(1400, 2))
    means = np.exp(0.6 * X[:, 0] + 0.5 * np.sin(2 * X[:, 1]))
    y = draw_targets(rng, family, means)
    model = AutoKernelRegressor().fit(X[:400], y[:400])
    assert model.loss_ == family
    expected = means[400:] * (1000 if family == "gamma" else 1)
    assert np.median(abs(np.log(model.predict(X[400:]) / expected))) < 0.25
    assert model.predict_interval(10 * X).min() >= 0
    mercer.save(model, tmp_path / "model")
    quantiles = mercer.load(tmp_path / "model").predict_quantiles(X, [0.2, 0.9])
    assert np.array_equal(quantiles, model.predict_quantiles(X, [0.2, 0.9]))


def test_a_skewed_target_with_additive_effects_keeps_squared_error(rng):
    X = rng.lognormal(size=(300, 3))
    model = AutoKernelRegressor().fit(X, X @ [3, 1, 2] + 0.1 * rng.normal(size=300))
    assert model.loss_ == "squared_error"
    assert model.predict([[-100, 0, 0]])[0] == 0
    assert model.set_params(loss="squared_error").fit(X, X[:, 0]).predict([[-5, 0, 0]])[0] < -4.9


def test_a_rate_is_weighted_by_its_exposure(rng):
    table = pd.DataFrame({"group": rng.choice(["a", "b", "c"], 3000)})
    exposure = rng.uniform(0.01, 1, 3000)
    counts = rng.poisson(exposure * table["group"].map({"a": 0.3, "b": 1, "c": 3}))
    model = AutoKernelRegressor().fit(table, counts / exposure, exposure)
    totals = table.assign(counts=counts, exposure=exposure).groupby("group").sum()
    assert model.loss_ == "poisson"
    predicted = model.predict(totals.index.to_frame())
    assert np.allclose(predicted, totals["counts"] / totals["exposure"], rtol=0.02)


def test_quantiles_are_those_of_a_skewed_distribution_and_never_cross(rng):
    x = rng.uniform(0, 1, (2000, 1))
    model = AutoKernelRegressor().fit(x, rng.gamma(2, np.exp(2 * x[:, 0])))
    levels = np.array([0.001, 0.05, 0.25, 0.5, 0.75, 0.95, 0.999])
    quantiles = model.predict_quantiles(x, levels)
    assert quantiles.shape == (2000, 7)
    probabilities = stats.gamma.cdf(quantiles, 2, scale=np.exp(2 * x))
    assert abs(probabilities - levels).mean(0).max() < 0.03
    dense_levels = np.linspace(0.001, 0.999, 200)
    assert (np.diff(model.predict_quantiles(rng.normal(0, 5, (200, 1)), dense_levels)) >= 0).all()


@pytest.mark.parametrize("quantiles", [[0, 0.5], [50], [], "median", [[0.1], [0.2]], [np.nan]])
def test_invalid_quantiles_are_named(quantiles):
    model = AutoKernelRegressor(time_budget=0.01).fit([[0], [1], [2]], [0, 1, 2])
    with pytest.raises(ValueError, match=r"quantiles must be .* between 0 and 1"):
        model.predict_quantiles([[0]], quantiles)


@pytest.mark.parametrize(
    ("parameters", "y", "message"),
    [
        ({"loss": "poisson"}, [1, -2, 3], "non-negative y; its minimum is -2"),
        ({"loss": "gamma"}, [1, 0, 3], "positive y; its minimum is 0"),
        ({"loss": "tweedie"}, [0, 0, 0], "all are 0"),
        ({"loss": "poisson"}, np.ones((3, 2)), "one target, but y has 2"),
        ({"power": 1.2}, [1, 2, 3], "power=1.2 requires loss='tweedie'"),
        ({"loss": "tweedie", "power": 3}, [1, 2, 3], "'power'"),
    ],
)
def test_a_target_that_does_not_suit_the_loss_is_refused(parameters, y, message):
    with pytest.raises(ValueError, match=message):
        AutoKernelRegressor(**parameters).fit([[0], [1], [2]], y)


def test_a_class_weight_multiplies_the_odds(rng):
    X = rng.integers(0, 30, (200, 2))
    y = rng.random(200) < X[:, 0] / 60
    plain = AutoKernelClassifier().fit(X, y).decision_function(X)
    weighted = AutoKernelClassifier(class_weight={True: 4}).fit(X, y).decision_function(X)
    assert np.allclose(weighted - plain, np.log(4))


def test_a_log_link_does_not_multiply_the_tails_of_correlated_columns(rng):
    size = rng.normal(size=(400, 1))
    X = np.exp(0.3 * size + 0.15 * rng.normal(size=(400, 6)))
    y = 1e5 * np.exp(0.4 * size[:, 0] + 0.1 * rng.normal(size=400))
    model = AutoKernelRegressor(loss="gamma").fit(X, y)
    # The true mean is a power law in the columns, so twice their maximum gives at most this.
    expected_bound = 1e5 * np.exp(0.4 / 0.3 * np.log(2 * X.max(0)).mean())
    assert model.predict(2 * X.max(0)[None])[0] < expected_bound


def test_noisy_growth_over_time_continues_under_a_log_link(rng):
    days = np.arange(300.0)
    y = rng.gamma(10, 10 * np.exp(days / 100))
    model = AutoKernelRegressor().fit(days[:, None], y)
    assert model.loss_ == "gamma"
    assert model.predict([[330]])[0] == pytest.approx(100 * np.exp(3.3), rel=0.15)
