"""A subclass with its own formula inherits nothing that was derived from its parent's."""

import copy

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import mercer
from mercer import kernels
from mercer.backends.dataset import Dataset
from tests.oracles import assert_close


class HeavyTailMixin:
    def profile(self, t):
        return 1 / (1 + t)


class AmplifiedRBF(kernels.RBF):
    def profile(self, t):
        return 1e4 * np.exp(-t)


class AmplifiedRBFWithDensity(AmplifiedRBF):
    profile_bound = 1e4

    def sample_frequencies(self, shape, rng, normal):
        return normal() * np.sqrt(2 * self.scale())


class UnchangedRBF(kernels.RBF):
    pass


class CubedGammaLaplacian(kernels.Laplacian):
    def scale(self):
        return self.gamma**3


class RBFWithGammaInProfile(kernels.RBF):
    def profile(self, t):
        return self.gamma * np.exp(-t)


class BandwidthRadial(kernels.Radial):
    def __init__(self, bandwidth=2.0, gamma=0.7):
        self.bandwidth = bandwidth
        self.gamma = gamma

    def scale(self):
        return 1 / self.bandwidth

    def profile(self, t):
        return np.exp(-self.gamma * t)


class SquaredLinear(kernels.Linear):
    def profile(self, t):
        return t * t


class WeightedLinear(kernels.Linear):
    def scale(self):
        return np.array([1.0, 9.0])


class CubicPolynomial(kernels.Polynomial):
    def profile(self, t):
        return t**3 + t


def make_heavy_tailed(parent, **parameters):
    return type("Child", (HeavyTailMixin, parent), {})(**parameters)


PARENTS = [
    kernels.RBF,
    kernels.Laplacian,
    kernels.Matern,
    kernels.RationalQuadratic,
    kernels.Periodic,
]


@pytest.mark.parametrize(
    "kernel",
    [*map(make_heavy_tailed, PARENTS), AmplifiedRBF(), 2.0 * AmplifiedRBF(), CubedGammaLaplacian()],
    ids=repr,
)
def test_spectral_density_is_not_inherited(rng, kernel):
    with pytest.raises(ValueError, match="no known spectral density"):
        mercer.RandomFourierFeatures(kernel=kernel).fit(rng.normal(size=(20, 2)))


@pytest.mark.parametrize(
    ("kernel", "amplitude"), [(AmplifiedRBFWithDensity(0.5), 1e4), (UnchangedRBF(0.5), 1)]
)
def test_declared_or_unchanged_density_is_used(rng, kernel, amplitude):
    X = rng.normal(size=(20, 2))
    Z = mercer.RandomFourierFeatures(20_000, kernel=kernel, random_state=0).fit_transform(X)
    np.testing.assert_allclose(Z @ Z.T / amplitude, np.exp(-(cdist(X, X) ** 2) / 2), atol=0.04)


@pytest.mark.parametrize(
    ("kernel", "has_bound"),
    [(AmplifiedRBF(), False), (AmplifiedRBFWithDensity(), True), (UnchangedRBF(), True)],
)
def test_float32_error_is_within_its_bound(rng, kernel, has_bound):
    X = rng.normal(size=(200, 3))
    rows = np.arange(200)
    kernel = kernel.resolve_params(Dataset(X))
    tiles_float32 = kernel.build_tiles(X, X).to_float32()
    exact = kernel.profile(kernel.gamma * cdist(X, X) ** 2)
    assert (
        0 < abs(tiles_float32.compute_block(rows, rows) - exact).max() < tiles_float32.error_bound
    )
    assert np.isfinite(tiles_float32.error_bound) == has_bound


@pytest.mark.parametrize(
    "kernel",
    [
        SquaredLinear(),
        WeightedLinear(),
        CubicPolynomial(gamma=1.0),
        SquaredLinear() + kernels.RBF(1),
    ],
)
def test_features_and_centering_are_not_inherited(rng, kernel):
    X = rng.normal(size=(60, 2)) + 1
    y = rng.normal(size=60)
    K = kernel(X)
    ones = np.ones((60, 1))
    solution = np.linalg.solve(np.block([[K + np.eye(60), ones], [ones.T, 0]]), np.r_[y, 0])
    model = mercer.KernelRidge(kernel=kernel, fit_intercept=True).fit(X, y)
    assert_close(model.predict(X), K @ solution[:-1] + solution[-1], 1e-7)


@pytest.mark.parametrize(
    "kernel",
    [
        make_heavy_tailed(kernels.Periodic, period=np.array([2.0, 3.0])),
        make_heavy_tailed(kernels.RBF, gamma=np.array([2.0, 3.0])),
        CubedGammaLaplacian(0.8),
        CubedGammaLaplacian(np.array([0.8, 0.5])),
        RBFWithGammaInProfile(0.4),
        BandwidthRadial(),
    ],
    ids=repr,
)
def test_gradient_follows_the_overridden_formula(rng, kernel):
    X = rng.normal(size=(15, 2))
    W = rng.normal(size=(15, 15))
    kernel = kernel.resolve_params(Dataset(X))
    gradient = kernel.compute_gradient(X, X, W)
    for name, value in kernel.get_learnable_params().items():
        step = 1e-6 * rng.normal(size=np.shape(value))
        increased, decreased = (
            copy.copy(kernel).set_params(**{name: value * np.exp(log_factor)})
            for log_factor in (step, -step)
        )
        expected = np.vdot(W, increased(X) - decreased(X)) / 2
        assert np.sum(gradient[name] * step) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "kernel", [2.0 * kernels.Linear(), kernels.Polynomial().normalized() + kernels.Linear().on(0)]
)
def test_composite_kernels_keep_their_features(rng, kernel):
    X = rng.normal(size=(9, 2))
    kernel = kernel.resolve_params(Dataset(X))
    Z = kernel.compute_features(kernel.prepare_samples(X))
    assert_close(Z @ Z.T, kernel(X), 1e-12)
