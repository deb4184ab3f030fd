import pytest
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

import mercer as m


def test_linear_kernel_gives_euclidean_kmeans():
    X, y = make_blobs(500, centers=5, cluster_std=0.3, random_state=1)
    model = m.KernelKMeans(5, kernel="linear", random_state=0).fit(X + 1e8)
    assert adjusted_rand_score(model.labels_, y) == 1
    assert model.inertia_ == pytest.approx(sum(X[y == c].var(0).sum() * 100 for c in range(5)))
