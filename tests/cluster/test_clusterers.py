import numpy as np
import pytest
from sklearn.datasets import make_circles
from sklearn.metrics import adjusted_rand_score

import mercer as m


@pytest.mark.parametrize(
    "model",
    [
        m.KernelKMeans(2, gamma=5),
        m.KernelKMeans(2, gamma=5, approximation=m.Nystroem()),
        m.SpectralClustering(2),
        m.SpectralClustering(2, gamma=30),
        m.SpectralClustering(2, gamma=30, approximation=m.Nystroem(n_components=200)),
    ],
    ids=repr,
)
def test_clusterers_separate_rings(model):
    X, y = make_circles(1200, noise=0.05, factor=0.3, random_state=0)
    assert adjusted_rand_score(model.set_params(random_state=0).fit_predict(X[:900]), y[:900]) == 1
    assert adjusted_rand_score(model.predict(X), y) == 1
    np.testing.assert_array_equal(model.predict(X[:900]), model.labels_)
