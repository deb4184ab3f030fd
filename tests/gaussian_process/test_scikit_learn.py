"""Under scikit-learn's kernels and parameters, both estimators match scikit-learn's."""

import numpy as np
import pytest
from scipy import integrate, optimize, special, stats
from sklearn import gaussian_process as sklearn_gp
from sklearn.gaussian_process import kernels as sklearn_kernels

import mercer
from mercer.gaussian_process.laplace import compute_expected_log_odds
from tests.oracles import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

KERNELS = [
    2 * sklearn_kernels.RBF([1, 2]) + sklearn_kernels.WhiteKernel(0.2),
    sklearn_kernels.ConstantKernel(0.5, "fixed") * sklearn_kernels.DotProduct(0.7) ** 2
    + sklearn_kernels.RationalQuadratic(2, 0.3),
    3 * (sklearn_kernels.Matern(nu=2.5) + sklearn_kernels.WhiteKernel(0.1))
    + sklearn_kernels.WhiteKernel(0.05, "fixed"),
    sklearn_kernels.RBF(0.8) ** 0.5 + sklearn_kernels.PairwiseKernel(0.3, metric="laplacian"),
]


@pytest.fixture
def dataset(rng):
    X = rng.normal(size=(48, 2))
    Y = np.c_[np.sin(2 * X[:, 0]) + X[:, 1], 5 + 3 * X[:, 0]] + 0.3 * rng.normal(size=(48, 2))
    return X[:40], Y[:40], X[40:]


def build_model_pair(name, *args, **options):
    """Return Mercer's and scikit-learn's estimator, for the `name` "Regressor" or "Classifier"."""
    classes = (getattr(module, f"GaussianProcess{name}") for module in (mercer, sklearn_gp))
    return [cls(*args, **options) for cls in classes]


def assert_pairwise_close(actual, expected, tol):
    for a, b in zip(actual, expected, strict=True):
        assert np.shape(a) == np.shape(b)
        assert_close(a, b, tol)


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
@pytest.mark.parametrize(
    ("targets", "alpha", "normalize"), [(0, 0.1, False), (np.s_[:], np.linspace(0, 1, 40), True)]
)
def test_regressor_matches_at_fixed_parameters(dataset, kernel, targets, alpha, normalize):
    X, Y, X_test = dataset
    models = build_model_pair(
        "Regressor", kernel, alpha=alpha, normalize_y=normalize, optimizer=None
    )
    for _ in ("prior", "posterior"):
        assert_pairwise_close(*(model.predict(X_test, return_std=True) for model in models), 1e-8)
        assert_pairwise_close(*(model.predict(X_test, return_cov=True) for model in models), 1e-8)
        mercer_model, sklearn_model = (model.fit(X, Y[:, targets]) for model in models)
    np.testing.assert_allclose(mercer_model.kernel_.theta, kernel.theta, atol=1e-9)
    assert mercer_model.log_marginal_likelihood() == pytest.approx(
        sklearn_model.log_marginal_likelihood()
    )
    assert_pairwise_close(
        *(model.log_marginal_likelihood(kernel.theta - 0.3, True) for model in models), 1e-5
    )
    assert_pairwise_close(
        *([model.sample_y(X_test, 2), model.X_train_, model.y_train_] for model in models), 1e-6
    )
    assert_pairwise_close(*([model.alpha_, model.L_] for model in models), 1e-8)


@pytest.mark.parametrize("name", ["Regressor", "Classifier"])
@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_learned_kernel_is_as_likely_and_within_its_bounds(dataset, name, kernel):
    X, Y, _ = dataset
    y = Y[:, 0] if name == "Regressor" else Y[:, 0] > 0
    mercer_model, sklearn_model = (model.fit(X, y) for model in build_model_pair(name, kernel))
    theta = mercer_model.kernel_.theta
    value = mercer_model.log_marginal_likelihood_value_
    assert value > sklearn_model.log_marginal_likelihood_value_ - 1e-2
    assert value == pytest.approx(sklearn_model.log_marginal_likelihood(theta), abs=1e-3)
    if kernel is not KERNELS[2]:  # whose noise is a product of two parameters, and bounded as that
        assert_close(np.clip(theta, *kernel.bounds.T), theta, 1e-9)


@pytest.mark.parametrize("kernel", KERNELS[:2], ids=str)
@pytest.mark.parametrize("thresholds", [[0], [-0.5, 0.5]], ids=["two", "three"])
def test_classifier_matches_at_fixed_parameters(dataset, kernel, thresholds):
    X, Y, X_test = dataset
    y = np.array(list("abc"))[np.digitize(Y[:, 0], thresholds)]
    mercer_model, sklearn_model = models = [
        model.fit(X, y) for model in build_model_pair("Classifier", kernel, optimizer=None)
    ]
    # scikit-learn approximates the integral by a short series.
    assert_close(mercer_model.predict_proba(X_test), sklearn_model.predict_proba(X_test), 1e-3)
    assert list(mercer_model.predict(X_test)) == list(sklearn_model.predict(X_test))
    assert_close(
        *(model.log_marginal_likelihood(model.kernel_.theta + 0.3) for model in models), 1e-8
    )
    if len(thresholds) == 1:
        assert_pairwise_close(
            *(model.log_marginal_likelihood(kernel.theta, True) for model in models), 1e-5
        )
        assert_pairwise_close(*(model.latent_mean_and_variance(X_test) for model in models), 1e-5)
    pairwise_models = build_model_pair(
        "Classifier", kernel, optimizer=None, multi_class="one_vs_one"
    )
    assert np.array_equal(*(model.fit(X, y).predict(X) for model in pairwise_models))


@pytest.mark.parametrize(("mean", "std"), [(0.3, 0.01), (-2, 1), (9, 3), (40, 300)])
def test_probabilities_are_averaged_over_the_posterior(mean, std):
    def compute_integrand(z):
        return stats.norm.pdf(z) * special.expit(mean + std * z)

    breakpoints = np.clip((np.array([-30, 0, 30]) - mean) / std, -8, 8)
    expected = integrate.quad(compute_integrand, -9, 9, points=breakpoints)[0]
    actual = special.expit(compute_expected_log_odds(np.array([mean]), np.array([std**2.0])))
    assert actual[0] == pytest.approx(expected, abs=1e-5)


def test_user_optimizer_and_restarts_reach_the_same_optimum(dataset):
    X, Y, _ = dataset
    starts = []

    def run_optimizer(loss, theta, bounds):
        starts.append(theta)
        result = optimize.minimize(loss, theta, jac=True, bounds=bounds)
        return result.x, result.fun

    options = {"optimizer": run_optimizer, "n_restarts_optimizer": 1, "random_state": 0}
    models = [
        model.fit(X, Y[:, 0]) for model in build_model_pair("Regressor", KERNELS[0], **options)
    ]
    assert len(starts) == 4
    assert_close(starts[0], KERNELS[0].theta, 1e-12)
    assert_close(*(model.log_marginal_likelihood_value_ for model in models), 1e-6)
    restarted = mercer.GaussianProcessRegressor(KERNELS[0], n_restarts_optimizer=3, random_state=0)
    assert (
        restarted.fit(X, Y[:, 0]).log_marginal_likelihood()
        > models[1].log_marginal_likelihood() - 1e-4
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": [1, 2]}, "same number of entries"),
        ({"n_targets": 3}, "n_targets"),
        ({"kernel": sklearn_kernels.RBF(), "fixed": ["length_scale"]}, "its own bounds"),
        ({"bounds": {"gamma": (2, 1)}}, "low <= high"),
        ({"bounds": {"period": (1, 2)}}, r"names \['period'\]"),
        ({"bounds": {"gamma": (1, 2)}, "fixed": "all"}, "would be ignored"),
        ({"optimizer": min, "approximation": mercer.Vecchia(3)}, "exact likelihood"),
        ({"alpha": np.arange(40), "approximation": mercer.Nystroem(n_components=5)}, "positive"),
    ],
)
def test_invalid_parameters_raise_errors(dataset, options, message):
    with pytest.raises(ValueError, match=message):
        mercer.GaussianProcessRegressor(**options).fit(dataset[0], dataset[1])
