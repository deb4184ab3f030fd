"""Every estimator, on every type of kernel, under every approximation."""

import functools

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.base import clone, is_regressor

import mercer
from mercer import kernels
from tests.base.test_common import MODELS, compute_output
from tests.oracles import adapt_target, assert_close, compute_rbf

N_TRAIN = 36
N_TEST = 6
KERNEL_MODELS = [
    *MODELS,
    mercer.GaussianProcessRegressor(),
    mercer.KernelRidgeCV(),
    mercer.KernelSearchCV(mercer.SVC(), {"C": [1, 3]}, cv=2, error_score="raise"),
    mercer.LaplacianEigenmaps(),
    mercer.MKLClassifier(tol=1e-6),
    mercer.MKLRegressor(tol=1e-6),
    mercer.RandomFourierFeatures(4000, random_state=0),
    mercer.ReducedSet(mercer.SVC(), n_vectors=20),
    mercer.SpectralClustering(3, n_neighbors=8),
]
APPROXIMATIONS = {
    "exact": None,
    "nystroem": mercer.Nystroem(n_components=N_TRAIN),
    "cholesky": mercer.IncompleteCholesky(N_TRAIN),
    "fourier": mercer.RandomFourierFeatures(4000, random_state=0),
}


class Cauchy(kernels.Radial):
    def profile(self, t):
        return 1 / (1 + t / 4)


@functools.cache
def make_dataset(kernel_type):
    """Return a kernel of `kernel_type`, its samples, two noisy classes, and the Gram matrix."""
    rng = np.random.default_rng(0)
    y = np.arange(N_TRAIN + N_TEST) % 2
    X = rng.normal(size=(N_TRAIN + N_TEST, 3)) + y[:, None]
    K = compute_rbf(X, X, 0.3)
    if kernel_type == "string":
        letter_probabilities = [[0.4, 0.3, 0.2, 0.1], [0.1, 0.2, 0.3, 0.4]]
        X = np.array(
            ["".join(rng.choice(list("ACGT"), 60, p=letter_probabilities[c])) for c in y], object
        )
        return (kernel := kernels.Spectrum(3).normalized()), X, y, kernel(X)
    if kernel_type == "graph":
        upper = [np.triu(rng.random((14, 14)) < 0.2 + 0.2 * c, 1) for c in y]
        X = np.fromiter(
            (kernels.Graph.of((A + A.T, rng.integers(0, 3, 14))) for A in upper), object
        )
        return (kernel := kernels.WeisfeilerLehman(2).normalized()), X, y, kernel(X)
    if kernel_type == "composite":
        K = K * compute_rbf(X[:, :1], X[:, :1], 1.0) + 0.5 * K
        return kernels.RBF(0.3) * kernels.RBF(1.0).on([0]) + 0.5 * kernels.RBF(0.3), X, y, K
    if kernel_type == "subclass":
        return Cauchy(), X, y, 1 / (1 - np.log(K) / 1.2)
    if kernel_type == "built-in":
        distances = np.sqrt(3) * cdist(X, X) / 2
        return kernels.Matern(1.5, 2.0), X, y, (1 + distances) * np.exp(-distances)
    kernel = functools.partial(compute_rbf, gamma=0.3) if kernel_type == "function" else kernel_type
    return kernel, K[:, :N_TRAIN] if kernel_type == "precomputed" else X, y, K


def fit_clone(model, kernel, X, y, approximation=None):
    """Fit a clone of `model` with `kernel` and `approximation` to the first N_TRAIN rows."""
    model = clone(model)
    prefix = "estimator__" * hasattr(model, "estimator")
    settings = {f"{prefix}kernel": kernel} if "MKL" not in repr(model) else {"kernels": [kernel]}
    settings |= {f"{prefix}approximation": approximation} if approximation else {}
    if f"{prefix}tol" in model.get_params() and not isinstance(model, mercer.IncompleteCholesky):
        settings[f"{prefix}tol"] = 1e-6
    target = y + np.sin(np.arange(len(y))) / 4 if is_regressor(model) else y
    return model.set_params(**settings).fit(X[:N_TRAIN], adapt_target(model, target[:N_TRAIN]))


def get_expected_error(model, kernel_type, approximation):
    """Return the error message that this combination must raise, or None if it is valid."""
    if approximation and "approximation" not in getattr(model, "estimator", model).get_params():
        return "Invalid parameter 'approximation'"
    if approximation and getattr(model, "n_neighbors", None) == 8:
        return "takes no approximation"
    if approximation and isinstance(model, mercer.GaussianProcessClassifier):
        return "takes only approximation=Vecchia"
    if kernel_type == "precomputed" and "MKL" in repr(model):
        return "kernels must be a list of kernels or functions"
    if kernel_type != "built-in" and "Fourier" in repr((model, approximation)):
        return "Nystroem takes any kernel"
    return None


def test_model_list_covers_every_kernel_estimator():
    names = {name for name in mercer.__all__ if name[0].isupper()}
    no_kernel = {"Vecchia", "SmoothingSpline", "AutoKernelRegressor", "AutoKernelClassifier"}
    assert names - {type(model).__name__ for model in KERNEL_MODELS} == no_kernel


@pytest.mark.parametrize("approximation", APPROXIMATIONS.values(), ids=APPROXIMATIONS)
@pytest.mark.parametrize(
    "kernel_type",
    ["built-in", "composite", "subclass", "function", "precomputed", "string", "graph"],
)
@pytest.mark.parametrize("model", KERNEL_MODELS, ids=repr)
def test_estimator_with_kernel_matches_gram_lookup_or_raises(model, kernel_type, approximation):
    kernel, X, y, K = make_dataset(kernel_type)
    if message := get_expected_error(model, kernel_type, approximation):
        with pytest.raises(ValueError, match=message):
            fit_clone(model, kernel, X, y, approximation)
        return
    fitted_model = fit_clone(model, kernel, X, y, approximation)
    actual = compute_output(fitted_model, X[N_TRAIN:])
    tol = 1e-4
    if isinstance(model, mercer.RandomFourierFeatures):
        assert_close(actual @ actual.T, K[N_TRAIN:, N_TRAIN:], 0.05)
        return
    if isinstance(model, mercer.ReducedSet) and approximation:  # it chooses among all the rows
        target = compute_output(fitted_model.estimator_, X[:N_TRAIN])
        assert (
            np.corrcoef(compute_output(fitted_model, X[:N_TRAIN]).ravel(), target.ravel())[0, 1]
            > 0.9
        )
        return
    # The same model is then fitted on a plain function that looks the values up.
    if repr(model) == "GaussianProcessRegressor()":
        tol = 1e-2  # two searches for one maximum
        K = fitted_model.kernel_(X) if fitted_model.kernel_.get_learnable_params() else K
    if isinstance(approximation, mercer.RandomFourierFeatures):
        Z = clone(approximation).set_params(kernel=kernel).fit(X[:N_TRAIN]).transform(X)
        uses_exact_kernel = tol > 1e-4  # a Gaussian process uses the exact kernel too
        if uses_exact_kernel:
            tol = 5 / np.sqrt(approximation.n_components)
        else:
            K = Z @ Z.T
    if (
        isinstance(model, mercer.LaplacianEigenmaps) and kernel_type == "precomputed"
    ):  # X is the graph itself
        reference = fit_clone(model, kernel_type, sparse.csr_array(X), y)
        queries = X[N_TRAIN:]
    else:
        indices = np.arange(len(K))[:, None]
        reference = fit_clone(model, lambda A, B: K[A.astype(int), B.T.astype(int)], indices, y)
        queries = indices[N_TRAIN:]
    assert_close(actual, compute_output(reference, queries), tol)
