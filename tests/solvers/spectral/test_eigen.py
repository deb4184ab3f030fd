import numpy as np

from mercer.solvers.spectral.eigen import _certify_eigenpairs


def test_nan_eigenvalue_is_not_certified_as_a_zero_matrix():
    vector = np.ones((1, 1))
    assert np.isnan(_certify_eigenpairs(np.array([np.nan]), vector, vector, 1e-16, 1).gap)
    assert _certify_eigenpairs(np.zeros(1), vector, 0 * vector, 1e-16, 1).gap == 0
