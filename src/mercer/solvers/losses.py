"""Smooth losses ℓ(y, F), for scores F of shape (n_samples, n_outputs) and targets y."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, exprel, logsumexp, softmax

from mercer.backends.arrays import Array

_MAX_EXPONENT = 200.0  # a trial step of a line search must not overflow
_MIN_LOGISTIC_CURVATURE = 1e-14  # keeps the Hessian definite where probabilities round to 0 or 1


class Loss(ABC):
    """A convex loss with a continuous gradient."""

    #: The number of columns of the scores F.
    n_outputs: int

    @abstractmethod
    def compute_value(self, F: Array, y: Array) -> Array:
        """Compute the loss of each row, for the scores `F` and the targets `y`."""

    @abstractmethod
    def compute_negative_gradient(self, F: Array, y: Array) -> Array:
        """Compute −∂ℓ/∂F, of the shape of the scores `F`, for the targets `y`."""

    @abstractmethod
    def compute_curvature(self, F: Array, y: Array) -> Array:
        """Compute the diagonal of each row's ∂²ℓ/∂F², or one column if all columns are equal.

        `F` holds the scores, and `y` the targets.
        """

    def multiply_hessian(self, F: Array, y: Array, direction: Array) -> Array:
        """Multiply each row of `direction` by that row's ∂²ℓ/∂F² at the scores `F`."""
        return np.asarray(self.compute_curvature(F, y) * direction)

    def transform_scores(self, F: Array) -> Array:
        """Map the scores `F` to the scale on which a step is measured, such as probabilities."""
        return F


class _QuadraticLoss(Loss):
    """A loss that equals half the squared norm of its gradient."""

    def compute_value(self, F: Array, y: Array) -> Array:
        """Compute each row's loss for the scores `F` and targets `y`, as ½‖∂ℓ/∂F‖²."""
        return np.asarray((self.compute_negative_gradient(F, y) ** 2).sum(axis=1) / 2)


@dataclass
class SquaredLoss(_QuadraticLoss):
    """½‖y − offset − F‖², where `offset` has an entry for each output."""

    offset: Array

    def __post_init__(self) -> None:
        self.n_outputs = len(self.offset)

    def compute_negative_gradient(self, F: Array, y: Array) -> Array:
        """Compute the residuals of the scores `F`, for the targets `y` minus `offset`."""
        return np.asarray(y.reshape(len(y), -1) - self.offset - F)

    def compute_curvature(self, F: Array, y: Array) -> Array:
        """Return a column of ones: the squared loss's second derivative in the scores `F`."""
        return np.ones((len(y), 1))


class SquaredHingeLoss(_QuadraticLoss):
    """½ max(0, 1 − yF)², for y = ±1."""

    n_outputs = 1

    def compute_negative_gradient(self, F: Array, y: Array) -> Array:
        """Compute y max(0, 1 − yF), for the scores `F` and the labels `y` = ±1."""
        return np.asarray(y[:, None] * np.maximum(1 - y[:, None] * F, 0))

    def compute_curvature(self, F: Array, y: Array) -> Array:
        """Return 1 where the scores `F` violate the margin of the labels `y`, and 0 elsewhere."""
        return np.asarray(self.compute_negative_gradient(F, y) != 0, np.float64)


@dataclass
class LogisticLoss(Loss):
    """−log softmax(F)[y], for class indices y. Two classes have one score, for the second."""

    n_classes: int

    def __post_init__(self) -> None:
        self.n_outputs = 1 if self.n_classes == 2 else self.n_classes

    def encode_targets(self, y: Array) -> Array:
        """Return a mask of shape (n_samples, n_outputs) of the score of each row's class `y`."""
        return np.asarray(y[:, None] == np.arange(self.n_classes - self.n_outputs, self.n_classes))

    def transform_scores(self, F: Array) -> Array:
        """Map the logits `F` to probabilities: of the second class only, if there are two."""
        return np.asarray(expit(F) if self.n_outputs == 1 else softmax(F, axis=1))

    def compute_value(self, F: Array, y: Array) -> Array:
        """Compute each row's cross-entropy, for the logits `F` and the class indices `y`."""
        log_partition = np.logaddexp(0, F[:, 0]) if self.n_outputs == 1 else logsumexp(F, axis=1)
        return np.asarray(log_partition - (F * self.encode_targets(y)).sum(axis=1))

    def compute_negative_gradient(self, F: Array, y: Array) -> Array:
        """Compute the one-hot class indices `y` minus the probabilities of the logits `F`."""
        return np.asarray(self.encode_targets(y) - self.transform_scores(F))

    def compute_curvature(self, F: Array, y: Array) -> Array:
        """Compute the Hessian's diagonal p (1 − p) at the logits `F`. The labels `y` are unused."""
        P = self.transform_scores(F)
        return np.asarray(np.maximum(P * (1 - P), _MIN_LOGISTIC_CURVATURE))

    def multiply_hessian(self, F: Array, y: Array, direction: Array) -> Array:
        """Multiply each row of `direction` by the cross-entropy's Hessian at its logits in `F`."""
        if self.n_outputs == 1:
            return super().multiply_hessian(F, y, direction)
        P = self.transform_scores(F)
        return np.asarray(P * (direction - np.einsum("ij,ij->i", P, direction)[:, None]))


@dataclass
class TweedieLoss(Loss):
    """Half the Tweedie deviance of the mean exp(F), up to a term that depends only on y.

    The variance is proportional to ``mean ** power``: 1 is Poisson and 2 is gamma. The loss is
    convex for 1 <= power <= 2. For other powers, `compute_curvature` is kept positive.
    """

    power: float

    n_outputs = 1

    def _compute_terms(self, F: Array, y: Array) -> tuple[Array, Array]:
        """Return mean ** (2 − power) and `y` · mean ** (1 − power), where mean = exp(`F`)."""
        mean_term = np.exp(np.minimum((2 - self.power) * F, _MAX_EXPONENT))
        factor = np.exp(np.minimum((1 - self.power) * F, _MAX_EXPONENT))
        return mean_term, y.reshape(-1, 1) * factor

    def compute_value(self, F: Array, y: Array) -> Array:
        """Compute half the deviance of the means exp(`F`) for the targets `y`, up to a constant."""
        # F exprel(aF) = (exp(aF) − 1) / a is continuous at a = 0, where power is 1 or 2.
        mean_term = exprel(np.minimum((2 - self.power) * F, _MAX_EXPONENT))
        factor = exprel(np.minimum((1 - self.power) * F, _MAX_EXPONENT))
        return np.asarray(F * (mean_term - y.reshape(-1, 1) * factor))[:, 0]

    def compute_negative_gradient(self, F: Array, y: Array) -> Array:
        """Compute −∂ℓ/∂F of the Tweedie loss, for the log means `F` and the targets `y`."""
        mean_term, target_term = self._compute_terms(F, y)
        return np.asarray(target_term - mean_term)

    def compute_curvature(self, F: Array, y: Array) -> Array:
        """Compute ∂²ℓ/∂F², kept positive, for the log means `F` and the targets `y`."""
        mean_term, target_term = self._compute_terms(F, y)
        curvature = (2 - self.power) * mean_term + (self.power - 1) * target_term
        floor = 0.0 if 1 <= self.power <= 2 else 0.1 * mean_term
        return np.asarray(np.maximum(curvature, np.maximum(floor, 1e-100)))
