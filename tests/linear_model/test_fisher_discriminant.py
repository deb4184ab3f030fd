import numpy as np
from scipy import linalg
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import mercer as m
from tests.decomposition.assertions import assert_close_up_to_sign
from tests.oracles import assert_close, center_gram, compute_rbf, factorize_gram


def test_linear_discriminant_matches_lda(wine):
    model = m.KernelFisherDiscriminant(alpha=1e-9, kernel="linear")
    lda = LinearDiscriminantAnalysis("eigen")
    X = wine[0][:, :5]
    y = wine[1]
    assert_close_up_to_sign(model.fit_transform(X, y), lda.fit(X, y).transform(X - X.mean(0)), 1e-8)
    assert_close(np.diff(model.decision_function(X)), np.diff(lda.decision_function(X)), 1e-8)


def test_discriminant_matches_a_generalized_eigenproblem(wine):
    X, y = wine
    Z = factorize_gram(center_gram(compute_rbf(X, X, 0.1)))
    means = np.array([Z[y == c].mean(0) for c in range(3)])[y]
    values, vectors = linalg.eigh(
        means.T @ means, (Z - means).T @ (Z - means) + 0.3 * np.eye(Z.shape[1])
    )
    model = m.KernelFisherDiscriminant(2, 0.3, gamma=0.1).fit(X, y)
    assert_close(model.eigenvalues_, values[:-3:-1], 1e-8)
    assert_close_up_to_sign(model.transform(X), Z @ vectors[:, :-3:-1] * 178**0.5, 1e-7)
