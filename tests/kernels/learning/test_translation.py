"""The translation of scikit-learn's kernels keeps their values, bounds and optima."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.gaussian_process import GaussianProcessRegressor as SklearnRegressor
from sklearn.gaussian_process import kernels as sklearn_kernels

from mercer import GaussianProcessRegressor, KernelRidge, Nystroem
from mercer.kernels.learning.translation import translate_kernel, translate_noiseless_kernel
from tests.oracles import assert_close

POSITIVE_FLOATS = st.floats(0.3, 3)
LEAF_KERNELS = st.one_of(
    *(
        st.builds(cls, POSITIVE_FLOATS)
        for cls in (sklearn_kernels.ConstantKernel, sklearn_kernels.RBF, sklearn_kernels.DotProduct)
    ),
    st.builds(sklearn_kernels.Matern, POSITIVE_FLOATS, nu=st.sampled_from([0.5, 1.5, 2.2, np.inf])),
    st.builds(sklearn_kernels.RationalQuadratic, POSITIVE_FLOATS, POSITIVE_FLOATS),
    st.builds(sklearn_kernels.ExpSineSquared, POSITIVE_FLOATS, POSITIVE_FLOATS),
)
COMPOSITE_KERNELS = st.recursive(
    LEAF_KERNELS,
    lambda operand: (
        st.builds(sklearn_kernels.Sum, operand, operand)
        | st.builds(sklearn_kernels.Product, operand, operand)
        | st.builds(sklearn_kernels.Exponentiation, operand, st.sampled_from([1, 2, 3.0]))
    ),
    max_leaves=5,
)


@pytest.fixture
def curve(rng):
    x = rng.uniform(0, 1000, (200, 1))
    y = np.sin(x[:, 0] / 50) + 0.03 * rng.normal(size=200)
    return (x[:100], y[:100]), (x[100:], y[100:])


@given(COMPOSITE_KERNELS, POSITIVE_FLOATS)
def test_translation_has_the_same_covariance(kernel, level):
    X = np.linspace(-1, 2, 9)[:, None]
    kernel = 2 * (kernel + sklearn_kernels.WhiteKernel(level))
    translation = translate_kernel(kernel, 1)
    assert_close(translation.kernel(X) + translation.noise * np.eye(9), kernel(X), 1e-7)
    assert set(translation.sources) == set(translation.kernel.get_learnable_params())


@pytest.mark.parametrize("approximation", [None, Nystroem(n_components=30)], ids=repr)
@pytest.mark.parametrize(
    "kernel",
    [
        1.0 * sklearn_kernels.RBF() + sklearn_kernels.WhiteKernel(),
        sklearn_kernels.Matern(nu=2.5),
        1.0 * sklearn_kernels.ExpSineSquared() + sklearn_kernels.WhiteKernel(),
        sklearn_kernels.DotProduct() + 1.0 * sklearn_kernels.RationalQuadratic(),
    ],
    ids=str,
)
def test_translated_parameters_are_learned(curve, kernel, approximation):
    model = GaussianProcessRegressor(kernel, approximation=approximation, random_state=0)
    assert model.fit(*curve[0]).score(*curve[1]) > 0.995
    assert model.noise_**0.5 == pytest.approx(0.03, rel=0.25)


def test_bounded_optimum_matches_scikit_learn(curve):
    kernel = sklearn_kernels.ConstantKernel(2, "fixed") * sklearn_kernels.RBF(
        30, (1, 60)
    ) + sklearn_kernels.WhiteKernel(0.01, (1e-4, 1))
    mercer_model = GaussianProcessRegressor(kernel, fit_intercept=False).fit(*curve[0])
    with pytest.warns(UserWarning, match="upper bound"):
        sklearn_model = SklearnRegressor(kernel).fit(*curve[0])
    assert mercer_model.amplitude_ * mercer_model.kernel_.k1.k1.constant_value == 2
    assert mercer_model.kernel_.k1.k2.length_scale == pytest.approx(60)
    for actual, expected in zip(
        *(model.predict(curve[1][0], True) for model in (mercer_model, sklearn_model)), strict=True
    ):
        assert_close(actual, expected, 1e-3)


def test_fixed_kernel_predicts_as_in_scikit_learn(rng):
    X = rng.normal(size=(50, 2))
    y = rng.normal(size=50)
    X_test = rng.normal(size=(9, 2))
    kernel = sklearn_kernels.ConstantKernel(2, "fixed") * sklearn_kernels.RBF(
        [1, 2], "fixed"
    ) + sklearn_kernels.WhiteKernel(0.2, "fixed")
    kernel += sklearn_kernels.PairwiseKernel(0.3, "fixed", metric="rbf")
    mercer_model = GaussianProcessRegressor(kernel, noise=0.1, fit_intercept=False).fit(X, y)
    sklearn_model = SklearnRegressor(kernel, alpha=0.1).fit(X, y)
    for actual, expected in zip(
        mercer_model.predict(X_test, True), sklearn_model.predict(X_test, True), strict=True
    ):
        assert_close(actual, expected, 1e-9)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (sklearn_kernels.PairwiseKernel(9, "fixed", metric="sigmoid"), "positive definite"),
        (sklearn_kernels.DotProduct() * sklearn_kernels.WhiteKernel(), "plain term"),
        ((sklearn_kernels.RBF() + sklearn_kernels.WhiteKernel()) ** 2, "plain term"),
    ],
    ids=str,
)
def test_unsupported_kernels_raise_errors(rng, kernel, message):
    with pytest.raises(ValueError, match=message):
        GaussianProcessRegressor(kernel).fit(rng.normal(size=(9, 2)), rng.normal(size=9))


def test_other_estimators_translate_the_kernel_or_reject_its_noise(rng):
    X = rng.normal(size=(9, 2))
    kernel = 2 * sklearn_kernels.RBF() ** 0.5 + sklearn_kernels.ExpSineSquared()
    assert_close(translate_noiseless_kernel(kernel)(X), kernel(X), 1e-9)
    with pytest.raises(ValueError, match="WhiteKernel"):
        KernelRidge(kernel=kernel + sklearn_kernels.WhiteKernel()).fit(X, X[:, 0])
