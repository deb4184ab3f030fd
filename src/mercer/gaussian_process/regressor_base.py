"""The parameters and the state of a Gaussian process regressor."""

from dataclasses import KW_ONLY, field
from typing import TYPE_CHECKING, cast

import numpy as np

from mercer.backends.arrays import Array
from mercer.backends.dataset import Dataset
from mercer.base.estimator import Regressor
from mercer.base.parameters import (
    Count,
    Integer,
    NonNegative,
    NumericArray,
    declare_parameters,
)
from mercer.gaussian_process.base import GaussianProcess
from mercer.gaussian_process.local_posterior import LocalPosterior
from mercer.gaussian_process.posterior import Posterior
from mercer.gaussian_process.training_record import TrainingRecord
from mercer.kernels.base import Kernel
from mercer.kernels.learning.translation import translate_kernel
from mercer.models.expansion import Model

_DEFAULT_ALPHA = 1e-10  # scikit-learn's default noise variance


@declare_parameters
class BaseGaussianProcessRegressor(Regressor, GaussianProcess):
    """What fitting, updating and predicting read and write of a `GaussianProcessRegressor`."""

    _: KW_ONLY
    noise: NonNegative | None = None
    alpha: NonNegative | NumericArray | None = None
    normalize_y: bool = False
    n_targets: Count | None = None
    n_jobs: Integer | None = None

    stored_state = {
        "_explained": "explained",
        "_added": "doubt",
        "_local": "local",
        "_training": "training",
    }

    if TYPE_CHECKING:
        amplitude_: float | Array = field(init=False)
        noise_: float | Array = field(init=False)
        intercept_: float | Array = field(init=False)
        log_marginal_likelihood_value_: float = field(init=False)

    # The state before a fit. An annotation would make these parameters.
    _explained = cast(Model | None, None)
    _added = cast(Model | None, None)
    _local = cast(LocalPosterior | None, None)
    _training = TrainingRecord()

    def _get_posterior(self) -> Posterior | LocalPosterior:
        """Return Vecchia's local posterior if there is one, and else the exact or low-rank one."""
        return self._local or Posterior(self.model_, self._explained, self._added)

    def _set_posterior(self, posterior: Posterior) -> None:
        """Store the mean and the two covariance terms of an exact or low-rank `posterior`."""
        self.model_ = posterior.model
        self._explained = posterior.explained
        self._added = posterior.added

    def _get_known_noise(self, data: Dataset | None = None) -> tuple[float | None, Array | None]:
        """Return the noise variance that all rows share, and each row's excess over it.

        The first is None if the noise is learned, and the second unless `alpha` varies by row. If
        `data` is given, `alpha` is validated against it.
        """
        if self.alpha is None:
            if self.noise is None and (self._has_sklearn_kernel or self.optimizer is None):
                return _DEFAULT_ALPHA, None
            return self.noise, None
        alpha = np.asarray(self.alpha, np.float64)
        if data is not None:
            n_rows = (data.source or data).size
            has_valid_shape = alpha.shape in ((), (1,), (n_rows,))
            if not has_valid_shape or not (np.isfinite(alpha) & (alpha >= 0)).all():
                raise ValueError(
                    "alpha must be a scalar or an array with same number of entries as y, finite "
                    f"and non-negative. It has the shape {alpha.shape}, and y has {n_rows} rows."
                )
        min_alpha = float(alpha.min())
        return (self.noise or 0.0) + min_alpha, alpha - min_alpha if np.ptp(alpha) else None

    def _get_fitted_kernel(self) -> Kernel:
        """Return the learned kernel as one of Mercer's, which ``kernel_`` need not be."""
        return self._training["kernel"]

    def _has_white_noise(self) -> bool:
        """Return whether the kernel is one of scikit-learn's, with a ``WhiteKernel`` term."""
        if not self._has_sklearn_kernel:
            return False
        return translate_kernel(self._input_kernel, self.n_features_in_).noise > 0

    def _get_learned_noise(self) -> float | Array:
        """Return ``noise_`` less the variance that `noise` and `alpha` specify."""
        known_noise = (self._get_known_noise()[0] or 0.0) * self._training.get("scale", 1.0) ** 2
        return np.maximum(self.noise_ - known_noise, 0.0)
