import numpy as np
import pytest

from mercer import Nystroem, hsic_test, mmd_test
from mercer.kernels import Spectrum
from tests.oracles import center_gram, compute_rbf


def test_mmd_is_the_unbiased_estimate(rng):
    X = rng.normal(size=(30, 2))
    Y = rng.normal(size=(45, 2)) + 1
    within = sum((compute_rbf(Z, Z, 0.4).sum() - len(Z)) / (len(Z) * (len(Z) - 1)) for Z in (X, Y))
    result = mmd_test(X, Y, gamma=0.4, random_state=0, cache_size=1)
    assert result == pytest.approx((within - 2 * compute_rbf(X, Y, 0.4).mean(), 0.001))


@pytest.mark.parametrize("d", [1, 6])
def test_hsic_is_the_trace(rng, d):
    X = rng.normal(size=(400, d))
    Y = X**2 + rng.normal(size=(400, d))
    expected = np.vdot(center_gram(compute_rbf(X, X, 0.4)), compute_rbf(Y, Y, 0.4)) / 400**2
    assert hsic_test(X, Y, gamma=0.4, n_permutations=99, random_state=0) == pytest.approx(
        (expected, 0.01)
    )


@pytest.mark.parametrize("run_test", [mmd_test, hsic_test])
def test_false_positive_rate_matches_the_level(rng, run_test):
    pvalues = np.array(
        [
            run_test(*rng.normal(size=(2, 25)), n_permutations=99, random_state=seed).pvalue
            for seed in range(500)
        ]
    )
    assert 0.025 < np.mean(pvalues <= 0.05) < 0.075
    assert run_test(np.ones(9), np.ones(9)).pvalue == 1


def test_approximations_find_real_differences(rng):
    x = rng.normal(size=500)
    options = {"approximation": Nystroem(n_components=20), "random_state": 0}
    assert mmd_test(x, 1.5 * rng.normal(size=500), **options).pvalue < 0.01
    assert hsic_test(x, x * rng.normal(size=500), **options).pvalue < 0.01


def test_hsic_detects_dependence_between_strings_and_numbers(rng):
    counts = rng.integers(1, 20, 60)
    strings = ["A" * count + "C" * (20 - count) for count in counts]
    assert hsic_test(strings, counts + rng.normal(size=60), kernel=Spectrum(1)).pvalue < 0.01
