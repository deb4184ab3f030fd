import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import mercer
from mercer.kernels import ANOVA
from mercer.testing import check_kernel
from tests.oracles import assert_close


def compute_anova(X, Y, gamma, weights):
    factors = np.exp(-gamma * (X[:, None] - Y) ** 2)
    return sum(
        w
        * np.mean(
            [
                factors[..., subset].prod(2)
                for subset in itertools.combinations(range(X.shape[1]), d)
            ],
            0,
        )
        for d, w in enumerate(weights, 1)
    )


@given(st.integers(0, 999), st.integers(1, 4), st.integers(0, 2))
def test_values_and_gradient_match_the_formula(seed, degree, n_extra_features):
    rng = np.random.default_rng(seed)
    n_features = degree + n_extra_features
    X = rng.normal(size=(5, n_features))
    Y = rng.normal(size=(140, n_features))
    W = rng.normal(size=(5, 140))
    params = {"gamma": rng.uniform(0.1, 2, n_features), "weights": rng.uniform(0.1, 2, degree)}
    kernel = ANOVA(degree, **params)
    expected = compute_anova(X, Y, **params)
    assert_close(kernel(X, Y), expected, 1e-13)
    assert_close(kernel(sparse.csr_array(Y), X), expected.T, 1e-13)
    check_kernel(kernel, Y[:20])
    for name, gradient in kernel.compute_gradient(X, Y, W).items():
        # Complex-step differentiation has no cancellation error.
        steps = np.exp(1e-20j * np.eye(len(gradient)))
        perturbed = [compute_anova(X, Y, **params | {name: params[name] * step}) for step in steps]
        assert_close(gradient, [1e20 * (W * K.imag).sum() for K in perturbed], 1e-10)


def test_additive_model_generalizes_from_few_rows_at_any_feature_scale(rng):
    X = rng.normal(size=(600, 12))
    y = np.sin(2 * X).sum(axis=1)
    X = X * 10.0 ** np.arange(12) + 1e6
    model = mercer.LSSVR(1000, kernel=ANOVA(1)).fit(X[:300], y[:300])
    assert model.score(X[300:], y[300:]) > 0.95


def test_gaussian_process_learns_the_interaction_order(rng):
    X = rng.uniform(-2, 2, (120, 3))
    y = np.sin(X[:, 0]) * np.sin(X[:, 1]) + 0.05 * rng.normal(size=120)
    kernel = mercer.GaussianProcessRegressor(kernel=ANOVA(2)).fit(X, y).kernel_
    assert kernel.weights[1] > kernel.weights[0]
    assert kernel.gamma[2] < kernel.gamma[:2].min()


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (ANOVA(0), "degree"),
        (ANOVA(weights=[1]), "one number for each order up to 2"),
        (ANOVA(weights=[1, -1]), "non-negative"),
        (ANOVA(gamma=[1, 2]), "3 features"),
    ],
)
def test_invalid_parameters_raise(kernel, message):
    with pytest.raises(ValueError, match=message):
        kernel(np.eye(3))
