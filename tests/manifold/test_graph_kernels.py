import numpy as np
from scipy import linalg
from sklearn.datasets import make_moons

import mercer as m
from tests.oracles import assert_close


def test_graph_kernels_match_their_formulas_and_propagate_labels():
    X, y = make_moons(200, noise=0.08, random_state=0)
    W = m.neighbor_graph(X)
    labeled = [y.argmin(), y.argmax()]
    L = np.eye(200) - W.toarray() / np.sqrt(np.outer(W.sum(1), W.sum(1)))
    assert_close(m.diffusion_kernel(W, 3), linalg.expm(-3 * L), 1e-10)
    assert_close(
        K := m.regularized_laplacian_kernel(W), np.linalg.inv(np.eye(200) + 100 * L), 1e-10
    )
    model = m.KernelRidge(kernel="precomputed").fit(K[np.ix_(labeled, labeled)], [-1, 1])
    assert ((model.predict(K[:, labeled]) > 0) == y).mean() > 0.98


def test_repair_kernel_changes_the_negative_eigenvalues():
    for method, expected in [
        ("clip", [[1.5, 1.5]] * 2),
        ("flip", [[2, 1], [1, 2]]),
        ("shift", [[2, 2]] * 2),
    ]:
        assert_close(m.repair_kernel([[1, 3], [1, 1]], method), expected, 1e-14)
