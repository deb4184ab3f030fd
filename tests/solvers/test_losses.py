"""The Tweedie loss against scikit-learn's deviance and against finite differences."""

import numpy as np
import pytest
from sklearn.metrics import mean_tweedie_deviance

from mercer.solvers.losses import TweedieLoss

POWERS = [0, 1, 1.01, 1.5, 1.99, 2, 3]


def make_scores_and_targets(power):
    rng = np.random.default_rng(0)
    y = rng.gamma(2.0, size=50)
    if power < 2:
        y[:10] = 0
    return rng.normal(size=(50, 1)), y


@pytest.mark.parametrize("power", POWERS)
def test_tweedie_value_is_half_the_deviance_up_to_a_constant(power):
    F, y = make_scores_and_targets(power)
    loss = TweedieLoss(power)
    deviances = [mean_tweedie_deviance(y, np.exp(f[:, 0]), power=power) for f in (F, F / 2)]
    difference = (loss.compute_value(F, y) - loss.compute_value(F / 2, y)).mean()
    assert difference == pytest.approx((deviances[0] - deviances[1]) / 2, rel=1e-9)


@pytest.mark.parametrize("power", POWERS)
def test_tweedie_derivatives_match_finite_differences(power):
    F, y = make_scores_and_targets(power)
    loss = TweedieLoss(power)
    step = 1e-5
    gradient = (loss.compute_value(F + step, y) - loss.compute_value(F - step, y)) / (2 * step)
    np.testing.assert_allclose(
        loss.compute_negative_gradient(F, y)[:, 0], -gradient, rtol=1e-6, atol=1e-8
    )
    change = loss.compute_negative_gradient(F - step, y) - loss.compute_negative_gradient(
        F + step, y
    )
    if 1 <= power <= 2:
        np.testing.assert_allclose(loss.compute_curvature(F, y), change / (2 * step), rtol=1e-6)
    assert (loss.compute_curvature(F, y) > 0).all()


@pytest.mark.parametrize("power", POWERS)
def test_tweedie_is_finite_at_extreme_scores(power):
    F = np.array([[-1e6], [1e6]])
    loss = TweedieLoss(power)
    for method in (loss.compute_value, loss.compute_negative_gradient, loss.compute_curvature):
        assert np.isfinite(method(F, np.ones(2))).all()
