"""The likelihoods of a target, on targets that are normalized to be free of their unit."""

from dataclasses import dataclass

import numpy as np
from scipy import stats
from scipy.special import exprel

from mercer.backends.arrays import Array
from mercer.solvers.losses import LogisticLoss, Loss, SquaredLoss, TweedieLoss

#: The variance power of each loss with a log link, unless the user sets one.
POWERS = {"poisson": 1.0, "tweedie": 1.5, "gamma": 2.0}
#: The bound on a log mean, relative to that of the training targets.
MAX_LOG_MEAN = 30.0
_MIN_SKEWNESS = 0.2  # of a non-negative target that may get a log link
_MIN_VARIATION = 0.2  # likewise, its coefficient of variation, unless it is a count
_MAX_MEDIAN_COUNT = 200  # larger integers are taken for amounts
_MIN_ZERO_FRACTION = 0.02  # from which zeros are a point mass


class _SoftLogistic(LogisticLoss):
    """The logistic loss for class frequencies in place of class codes."""

    def encode_targets(self, y: Array) -> Array:
        """Return the class frequencies `y` unchanged, as they need no one-hot encoding."""
        return np.asarray(y)


@dataclass(frozen=True)
class Likelihood:
    """A family of distributions, and the map from the user's targets to normalized ones.

    Attributes
    ----------
    name : str
        "squared_error", "log_loss", or a key of `POWERS`.
    power : float
        The variance power under a log link, and otherwise 0.
    n_classes : int
    mean, scale : ndarray of shape (n_outputs,)
        A normalized target is (y − mean) / scale. Classes become indicators, one column for two.
    """

    name: str
    power: float
    n_classes: int
    mean: Array
    scale: Array

    @classmethod
    def fit(
        cls, name: str, power: float | None, n_classes: int, y: Array, weights: Array
    ) -> Likelihood:
        """Return the likelihood `name`, normalized by the moments of `y` under the row `weights`.

        `power` overrides the default variance power of a log link. `n_classes` is 0 for regression;
        otherwise the result is the log loss.
        """
        if n_classes:
            n_outputs = 1 if n_classes == 2 else n_classes
            return cls("log_loss", 0.0, n_classes, np.zeros(n_outputs), np.ones(n_outputs))
        mean, std = compute_moments(y.reshape(len(y), -1), weights)
        if name == "squared_error":
            return cls(name, 0.0, 0, mean, std)
        return cls(name, power or POWERS[name], 0, np.zeros(1), mean)

    @property
    def loss(self) -> Loss:
        """The negative log likelihood of a normalized target, as a function of its score."""
        if self.n_classes:
            return _SoftLogistic(self.n_classes)
        return TweedieLoss(self.power) if self.power else SquaredLoss(np.zeros(len(self.mean)))

    def normalize_targets(self, y: Array) -> Array:
        """Return the normalized targets, of shape (n, n_outputs)."""
        if self.n_classes:
            return np.asarray(LogisticLoss(self.n_classes).encode_targets(y), np.float64)
        return np.asarray((y.reshape(len(y), -1) - self.mean) / self.scale)

    def compute_means(self, scores: Array) -> Array:
        """Apply the inverse link: return expected normalized targets."""
        if self.power:
            return np.exp(np.clip(scores, -MAX_LOG_MEAN, MAX_LOG_MEAN))
        return self.loss.transform_scores(scores)

    def compute_scores(self, means: Array) -> Array:
        """Apply the link to expected normalized targets."""
        if not (self.power or self.n_classes):
            return means
        scores = np.log(np.maximum(means, np.exp(-MAX_LOG_MEAN)))
        if self.n_classes == 2:
            scores -= np.log(np.maximum(1 - means, np.exp(-MAX_LOG_MEAN)))
        return np.asarray(scores)

    def linearize_targets(self, scores: Array, Y: Array, weights: Array) -> tuple[Array, Array]:
        """Return the targets and weights of the least-squares problem of a Fisher scoring step.

        Without a log link they are `Y` and `weights`: classes are regressed as indicators.
        """
        if not self.power:
            return Y, weights
        means = self.compute_means(scores)
        return scores + Y / means - 1, weights * means[:, 0] ** (2 - self.power)

    def compute_deviances(self, scores: Array, Y: Array) -> Array:
        """Return half the unit deviance of each row of `Y` at `scores`, or its class log loss."""
        values = self.loss.compute_value(scores, Y)
        if not self.power:
            return values
        y = Y[:, 0]
        log_y = np.log(np.where(y > 0, y, 1))
        minimum = log_y * (exprel((2 - self.power) * log_y) - y * exprel((1 - self.power) * log_y))
        at_zero = -1 / (2 - self.power) if self.power < 2 else 0.0
        return np.asarray(np.maximum(values - np.where(y > 0, minimum, at_zero), 0))

    def compute_profile_loss(self, scores: Array, Y: Array, weights: Array) -> tuple[float, float]:
        """Return the negative log likelihood at the best dispersion, and that dispersion.

        `scores` are on the link scale, `Y` has the normalized targets, and `weights` the row
        weights.
        """
        total = float(weights @ self.compute_deviances(scores, Y))
        if self.n_classes:
            return total, 1.0
        total = total + 1e-14 * weights.sum()
        # A zero says much less than a positive amount, so the deviance of a target that is mostly
        # zero is far below its dispersion. The number of positive rows corrects that.
        count = max(float(weights @ (Y[:, 0] > 0)), 1.0) if self.power else weights.sum()
        return count / 2 * np.log(total), 2 * total / count


def compute_moments(Y: Array, weights: Array) -> tuple[Array, Array]:
    """Return the weighted mean and the positive standard deviation of each column of Y."""
    fractions = weights / weights.sum()
    mean = Y[0] + fractions @ (Y - Y[0])
    max_deviation = np.maximum(abs(Y - mean).max(0), 1e-300)  # so that no square overflows
    std = max_deviation * np.sqrt(fractions @ ((Y - mean) / max_deviation) ** 2)
    return mean, np.where(std > 0, std, 1e-300)


def suggest_loss(y: Array, weights: Array) -> str:
    """Return the loss that suits the marginal distribution of a numeric target."""
    if y.size > len(y) or y.min() < 0 or not ((y > y.min()) & (y < y.max())).any():
        return "squared_error"
    y = y.ravel()
    scaled = y / y.max()
    if scaled.std() < 1e-3 * scaled.mean():
        return "squared_error"
    skewness = stats.skew(scaled)
    zero_fraction = np.mean(y == 0)
    # A count over an exposure, weighted by the exposure, is a count too.
    for counts in (y, y * weights):
        is_integer = np.allclose(counts, np.rint(counts), rtol=0, atol=1e-4)
        is_small = np.median(counts[counts > 0]) <= _MAX_MEDIAN_COUNT
        is_dispersed = counts.std() > 0.8 * np.sqrt(counts.mean())
        if is_integer and is_small and is_dispersed and skewness > _MIN_SKEWNESS / 2:
            return "poisson"
    if skewness < _MIN_SKEWNESS or scaled.std() < _MIN_VARIATION * scaled.mean():
        return "squared_error"
    if zero_fraction:
        return "tweedie" if zero_fraction > _MIN_ZERO_FRACTION or skewness > 2 else "squared_error"
    return "gamma" if abs(stats.skew(np.log(y))) < skewness else "squared_error"
