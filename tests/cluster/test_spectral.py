import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

import mercer as m


def test_surplus_component_joins_the_nearest_cluster(rng):
    X = rng.normal(size=(220, 1)) + np.repeat([0, 100, 120], [100, 100, 20])[:, None]
    assert list(np.bincount(m.SpectralClustering(2).fit_predict(X))) == [100, 120]


@pytest.mark.parametrize("options", [{}, {"gamma": 1}])
def test_outliers_get_a_cluster_only_if_there_is_a_surplus(rng, options):
    X = np.r_[rng.normal(size=(500, 2)), rng.normal(size=(500, 2)) + np.r_[5, 0]]
    X = np.r_[X, 0.1 * rng.normal(size=(11, 2)) + [0, 8]]
    for n_clusters in (2, 3):
        model = m.SpectralClustering(n_clusters, **options).fit(X)
        assert adjusted_rand_score(np.repeat([0, 1, 2], [500, 500, 11]), model.labels_) > 0.95
        assert (model.predict(X) == model.labels_).all()


def test_small_cluster_beside_a_large_one_is_found(rng):
    X = np.r_[rng.normal(size=(1000, 2)), rng.normal(size=(30, 2)) / 2 + 9]
    assert list(np.bincount(m.SpectralClustering(2).fit(X).labels_)) == [1000, 30]


def test_spam_clusters_are_not_degenerate(data_directory):
    X = np.load(data_directory / "spam.npz")["X"].astype(float)
    assert np.bincount(m.SpectralClustering(2).fit(X / X.std(0)).labels_).min() > 200
