"""Kernels that are functions of the dot product."""

import functools
import itertools
import math
from collections import Counter

import numpy as np

from mercer.backends.arrays import Array, Index, Samples
from mercer.backends.dataset import Dataset
from mercer.backends.runtime import costs
from mercer.kernels.base import Kernel, ScaleMode
from mercer.kernels.origin import estimate_median, subtract_origin
from mercer.kernels.parameters import (
    ParamDict,
    ParamValue,
    PerFeature,
    check_finite,
    check_non_negative,
)
from mercer.kernels.samples import to_dense
from mercer.kernels.vector import DotProduct, ProfileValue

_MAX_EXPLICIT_DEGREE = 20  # the highest degree for which `Polynomial` lists its monomials


class Linear(DotProduct, stored_as="Linear"):
    """k(x, y) = x·y.

    Examples
    --------
    >>> from mercer.kernels import Linear
    >>> Linear()([[1, 2]], [[3, 4], [1, 0]])
    array([[11.,  1.]])
    """

    def profile(self, t: ProfileValue) -> ProfileValue:
        """Return the kernel's value for the dot product `t` = x·y, which is `t` itself."""
        return t

    def compute_features(self, X: Samples) -> Samples:
        """Return `X`, since the samples are their own explicit features."""
        return X

    def center_linear_terms(self, X: Samples | None) -> Kernel:
        """Return (x − m)·(y − m) for the estimated median m of `X`; this kernel if `X` is None."""
        return self if X is None else ShiftedLinear(estimate_median(X))


class ShiftedLinear(DotProduct, stored_as="ShiftedLinear"):
    """k(x, y) = (x − origin)·(y − origin): a `Linear` kernel that loses no digits to an offset."""

    def __init__(self, origin: Samples) -> None:
        self.origin = origin

    def profile(self, t: ProfileValue) -> ProfileValue:
        """Return the kernel's value for `t` = (x − origin)·(y − origin), which is `t` itself."""
        return t

    def prepare_samples(self, X: Samples) -> Samples:
        return subtract_origin(super().prepare_samples(X), self.origin)

    def compute_features(self, X: Samples) -> Samples:
        """Return `X`, since the centered samples are their own explicit features."""
        return X

    def center_linear_terms(self, X: Samples | None) -> Kernel:
        """Return a linear kernel centered on the median of `X` (0 if None), not on `origin`."""
        return Linear().center_linear_terms(X)

    def is_shifted(self) -> bool:
        """Return True: this linear kernel is centered on `origin`."""
        return True

    def get_learnable_params(self) -> ParamDict:
        """Return no parameters: `origin` is not learned."""
        return {}


class _ScaledDotProduct(DotProduct):
    """A profile of t = γ x·y, where γ is `gamma`."""

    gamma: ParamValue

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate a numeric `gamma`, or derive it from `data` by `scale_mode`."""
        self.gamma = self._resolve_gamma(self.gamma, data, scale_mode)

    def scale(self) -> Array | float:
        """Return γ, the factor on the dot product: one number, or one for each feature."""
        return self.gamma  # type: ignore[no-any-return]


class Polynomial(_ScaledDotProduct, stored_as="Polynomial"):
    """k(x, y) = (γ x·y + c)ᵖ.

    Parameters
    ----------
    degree : float, default=3
        The exponent p.
    gamma : float, array of shape (n_features,), "scale" or "auto", default="scale"
        In a fit, "scale" is 1 / mean ‖x‖². Otherwise it is 1 / n_features.
    coef0 : float, default=1.0
        The constant term c.

    Examples
    --------
    >>> from mercer.kernels import Polynomial
    >>> Polynomial(degree=2, gamma=1, coef0=1)([[1, 2]], [[3, 4], [1, 0]])
    array([[144.,   4.]])
    """

    def __init__(
        self, degree: float = 3, gamma: PerFeature | str = "scale", coef0: float = 1.0
    ) -> None:
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0

    def profile(self, t: ProfileValue) -> ProfileValue:
        """Return the kernel's value, (t + c)ᵖ, for the scaled dot product `t` = γ x·y."""
        return (t + self.coef0) ** self.degree

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate the parameters, and derive a non-numeric `gamma` from `data` by `scale_mode`."""
        check_non_negative(self.degree, "degree")
        check_finite(self.coef0, "coef0")
        super()._resolve_in_place(data, scale_mode)

    def get_learnable_params(self) -> ParamDict:
        """Return the positive parameters that a Gaussian process learns: all but `degree`."""
        return {
            name: value
            for name, value in super().get_learnable_params().items()
            if name != "degree"
        }

    def compute_features(self, X: Samples) -> Array | None:
        """Compute the monomials of `X`, each times the square root of its multinomial coefficient.

        Return None if the kernel has no such expansion, or if it has too many terms.
        """
        degree = int(self.degree)
        n_variables = X.shape[1] + (self.coef0 > 0)  # √c is one more variable
        if degree != self.degree or degree > _MAX_EXPLICIT_DEGREE or self.coef0 < 0:
            return None
        if math.comb(n_variables + degree - 1, degree) > costs.MAX_MONOMIALS:
            return None
        variables = np.full((X.shape[0], n_variables), math.sqrt(self.coef0))
        variable_indices, coefficients = _list_monomials(n_variables, degree)
        monomials = np.tile(coefficients, (len(variables), 1))
        with np.errstate(all="ignore"):
            variables[:, : X.shape[1]] = to_dense(X) * np.sqrt(self.gamma)
            for indices in variable_indices.T:
                monomials *= variables.take(indices, axis=1)
        return monomials


@functools.cache
def _list_monomials(n_variables: int, degree: int) -> tuple[Index, Array]:
    """List the monomials of exactly this `degree` in `n_variables` variables.

    Returns
    -------
    variable_indices : ndarray of shape (n_monomials, degree)
        The variables that each monomial multiplies.
    coefficients : ndarray of shape (n_monomials,)
        The square roots of the multinomial coefficients.
    """
    monomials = list(itertools.combinations_with_replacement(range(n_variables), degree))
    denominators = [
        math.prod(map(math.factorial, Counter(monomial).values())) for monomial in monomials
    ]
    coefficients = np.sqrt(math.factorial(degree) / np.array(denominators, float))
    return np.array(monomials, np.intp), coefficients


class Sigmoid(_ScaledDotProduct, stored_as="Sigmoid"):
    """k(x, y) = tanh(γ x·y + c). It is not positive definite.

    Parameters
    ----------
    gamma : float, array of shape (n_features,), "scale" or "auto", default="scale"
        As for `Polynomial`.
    coef0 : float, default=1.0
        The constant term c.

    Examples
    --------
    >>> from mercer.kernels import Sigmoid
    >>> Sigmoid(gamma=1, coef0=0)([[1.0]], [[1.0], [-2.0]]).round(2)
    array([[ 0.76, -0.96]])
    """

    def __init__(self, gamma: PerFeature | str = "scale", coef0: float = 1.0) -> None:
        self.gamma = gamma
        self.coef0 = coef0

    def profile(self, t: ProfileValue) -> ProfileValue:
        """Return the kernel's value, tanh(t + c), for the scaled dot product `t` = γ x·y."""
        return np.tanh(t + self.coef0)

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate the parameters, and derive a non-numeric `gamma` from `data` by `scale_mode`."""
        check_finite(self.coef0, "coef0")
        super()._resolve_in_place(data, scale_mode)


class ExponentialDot(_ScaledDotProduct, stored_as="ExponentialDot"):
    """k(x, y) = exp(γ x·y).

    Parameters
    ----------
    gamma : float, array of shape (n_features,), "scale" or "auto", default="scale"
        As for `Polynomial`.

    Examples
    --------
    >>> from mercer.kernels import ExponentialDot
    >>> ExponentialDot(gamma=1)([[1, 0]], [[1, 0], [0, 1]]).round(3)
    array([[2.718, 1.   ]])
    """

    def __init__(self, gamma: PerFeature | str = "scale") -> None:
        self.gamma = gamma

    def profile(self, t: ProfileValue) -> ProfileValue:
        """Return the kernel's value, exp(t), for the scaled dot product `t` = γ x·y."""
        return np.exp(t)
