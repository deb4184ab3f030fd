"""What the clustering estimators share."""

import numpy as np
from sklearn.base import ClusterMixin

from mercer.backends.arrays import Index, Input
from mercer.backends.dataset import Dataset
from mercer.base.kernel_estimator import KernelEstimator
from mercer.base.parameters import Count, declare_parameters


def sort_clusters_by_first_row(labels: Index, n_clusters: int) -> Index:
    """Return the `n_clusters` cluster indices in order of their first occurrence in `labels`.

    Renumbering the clusters in that order makes labels reproducible. Empty clusters come last.
    """
    first_rows = np.full(n_clusters, len(labels))
    np.minimum.at(first_rows, labels, np.arange(len(labels)))
    return np.argsort(first_rows, kind="stable")


@declare_parameters
class Clusterer(ClusterMixin, KernelEstimator):
    """An estimator that partitions its samples into `n_clusters` clusters."""

    n_clusters: Count = 8

    def _read_dataset(self, X: Input, y: Input | None, sample_weight: Input | None) -> Dataset:
        """Validate and return the training rows. Raise ValueError if fewer than `n_clusters`."""
        data = super()._read_dataset(X, y, sample_weight)
        if data.size < self.n_clusters:
            raise ValueError(f"n_samples={data.size} is fewer than n_clusters={self.n_clusters}.")
        return data
