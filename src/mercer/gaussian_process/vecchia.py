"""Vecchia's approximation, as the ``approximation`` of a Gaussian process."""

from dataclasses import dataclass
from typing import NoReturn

from sklearn.base import BaseEstimator

from mercer.kernels.parameters import check_integer
from mercer.storage import Stored

_MAX_NEIGHBORS = 300  # the time grows with its cube


@dataclass(repr=False, eq=False)
class Vecchia(Stored, BaseEstimator, stored_as="Vecchia"):
    """p(y) ≈ Πᵢ p(yᵢ | y at the m nearest of the rows before i), for a Gaussian process.

    The rows are in max-min order, from coarse to fine, and distance is measured in the kernel's
    learned scales. The parameters are learned on all the rows. A regressor's mean rests on the 3m
    nearest rows, and its deviation on m, as the likelihood does; a classifier takes 2m. Time is
    O(nm³), and memory O(nm). It keeps the fine detail that a low-rank approximation loses, and so
    suits series, maps and tables of up to a few dozen features.

    A prediction sees only its nearest rows, so a forecast misses any pattern that is longer than
    those span, such as a yearly cycle in hourly data.

    It runs on the CPU, for kernels on vectors, and on rows in memory.

    Parameters
    ----------
    n_neighbors : int, default=30
        m, up to 300. From n − 1 on, the process is the exact one, and is computed as that.

    Examples
    --------
    >>> import numpy as np
    >>> from mercer import GaussianProcessRegressor, Vecchia
    >>> rng = np.random.default_rng(0)
    >>> t = rng.uniform(0, 1000, (5000, 1))
    >>> y = np.sin(t[:, 0]) + 0.1 * rng.normal(size=5000)
    >>> model = GaussianProcessRegressor(approximation=Vecchia(20)).fit(t, y)
    >>> round(model.noise_**0.5, 2)
    0.1
    """

    n_neighbors: int = 30

    def is_exact(self, n: int) -> bool:
        """Return whether each of `n` rows is conditioned on all its predecessors."""
        if check_integer(self.n_neighbors, "n_neighbors") >= n - 1:
            return True
        if self.n_neighbors > _MAX_NEIGHBORS:
            raise ValueError(
                f"n_neighbors={self.n_neighbors} is over {_MAX_NEIGHBORS}. The time grows with "
                "its cube, and few data sets gain from more than 100."
            )
        return False

    def _fit_feature_map(self, *_: object) -> NoReturn:
        """Raise ValueError, since an estimator that needs features cannot use this."""
        raise ValueError(
            "Vecchia approximates the likelihood of a Gaussian process, and has no features on "
            "which another estimator could be fitted. Use GaussianProcessRegressor or "
            "GaussianProcessClassifier, or approximation=Nystroem()."
        )

    _clone_for = _fit_feature_map
