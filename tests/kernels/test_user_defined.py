"""A callable kernel takes any samples, in either of scikit-learn's two conventions."""

import inspect

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.metrics.pairwise import rbf_kernel

import mercer
from tests.oracles import adapt_target, assert_close, compute_rbf

#: For each format: a function that encodes row i, a vector x, and one that decodes it.
SAMPLE_FORMATS = {
    "ragged lists": (lambda i, x: [*x, *[0.0] * (i % 3)], lambda sample: sample[:2]),
    "ragged arrays": (lambda i, x: np.r_[x, np.zeros(i % 3)], lambda sample: sample[:2]),
    "matrices": (lambda i, x: np.diag(x), np.diagonal),
    "dicts": (
        lambda i, x: dict(zip("ab", x, strict=True)),
        lambda sample: [sample["a"], sample["b"]],
    ),
}
CONTAINERS = {"matrices": np.array, "ragged arrays": pd.Series}
CLASSES = [cls for name in mercer.__all__ if inspect.isclass(cls := getattr(mercer, name))]
ESTIMATORS_WITH_CALLABLES = [
    cls
    for cls in CLASSES
    if "kernel" in inspect.signature(cls).parameters and cls is not mercer.RandomFourierFeatures
]


def make_vectorized_kernel(decode):
    return lambda A, B: compute_rbf(
        *(np.array([decode(sample) for sample in Z]) for Z in (A, B)), 0.5
    )


def make_scalar_kernel(decode):
    return lambda a, b: np.exp(-0.5 * (np.subtract(decode(a), decode(b)) ** 2).sum())


def fit_and_evaluate(cls, kernel, X, y, X_test):
    model = cls(kernel=kernel)
    params = {"random_state": 0, "n_components": 1, "n_clusters": 2, "kernel_y": "rbf"}
    model.set_params(
        **{name: value for name, value in params.items() if name in model.get_params()}
    )
    model.fit(X, y > 0 if is_classifier(model) else adapt_target(model, y))
    methods = ("decision_function", "transform", "predict")
    return next(getattr(model, name) for name in methods if hasattr(model, name))(X_test)


@pytest.mark.parametrize("cls", ESTIMATORS_WITH_CALLABLES)
def test_every_estimator_accepts_any_samples_in_both_conventions(cls, rng):
    X = rng.normal(size=(16, 2))
    y = X[:, 0] + 0.3 * rng.normal(size=16)
    expected = fit_and_evaluate(cls, make_vectorized_kernel(np.asarray), X, y, X[:1] + 0.1)
    for index, (name, (encode, decode)) in enumerate(SAMPLE_FORMATS.items()):
        container = CONTAINERS.get(name, list)
        kernel = (make_vectorized_kernel, make_scalar_kernel)[index % 2](decode)
        samples = container([encode(i, x) for i, x in enumerate(X)])
        # A single query cannot be ragged, but must still be treated as one object.
        assert_close(
            fit_and_evaluate(cls, kernel, samples, y, container([encode(2, X[0] + 0.1)])),
            expected,
            1e-5,
        )


@pytest.mark.parametrize("sample_format", SAMPLE_FORMATS)
def test_meta_estimators_and_mmd_accept_any_samples(sample_format, rng):
    encode, decode = SAMPLE_FORMATS[sample_format]
    X = rng.normal(size=(24, 2))
    samples = CONTAINERS.get(sample_format, list)([encode(i, x) for i, x in enumerate(X)])
    y = X[:, 0] > 0
    callable_kernel = make_vectorized_kernel(decode)
    builtin_kernel = mercer.kernels.RBF(0.5)
    for build_model in (
        lambda kernel: mercer.KernelSearchCV(mercer.SVC(kernel=kernel), {"C": [0.1, 1]}, cv=2),
        lambda kernel: mercer.MKLClassifier([kernel, kernel]),
        lambda kernel: mercer.ReducedSet(mercer.SVC(kernel=kernel), 5),
    ):
        actual = build_model(callable_kernel).fit(samples, y).decision_function(samples[:1])
        assert_close(actual, build_model(builtin_kernel).fit(X, y).decision_function(X[:1]), 1e-6)
    result = mercer.mmd_test(samples[:12], samples[12:], kernel=callable_kernel, random_state=0)
    assert_close(
        result.statistic, mercer.mmd_test(X[:12], X[12:], kernel=builtin_kernel).statistic, 1e-9
    )


def test_function_receives_a_3d_array_unchanged(rng):
    X = rng.normal(size=(9, 3, 2))
    kernel = mercer.kernels.Function(lambda A, B: np.einsum("iab,jab->ij", A, B))
    assert_close(kernel(X), X.reshape(9, 6) @ X.reshape(9, 6).T, 1e-12)


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_scalar_function_may_return_a_one_entry_matrix(container, rng):
    X = rng.normal(size=(5, 3))
    kernel = mercer.kernels.Function(lambda a, b: rbf_kernel(a.reshape(1, 3), b.reshape(1, 3), 0.5))
    assert_close(kernel(container(X)), compute_rbf(X, X, 0.5), 1e-12)
