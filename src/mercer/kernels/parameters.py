"""Types and validation of the hyperparameters of kernels."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from mercer.backends.arrays import Array

#: One number for all features, or one for each feature.
type PerFeature = float | Sequence[float] | Array
#: A hyperparameter, or a derivative with respect to one. It is a number or a float64 array in a
#: resolved kernel, and whatever the user passed before that, so a type checker cannot narrow it.
type ParamValue = Any
#: Hyperparameters or their derivatives, keyed by their `set_params` names.
type ParamDict = dict[str, ParamValue]


def check_finite(value: ParamValue, name: str) -> float:
    """Return `value` as a float. Raise ValueError about parameter `name` unless it is finite."""
    if not isinstance(value, Real) or not np.isfinite(float(value)):
        raise ValueError(f"{name} must be a finite number, not {value!r}.")
    return float(value)


def check_non_negative(value: ParamValue, name: str) -> float:
    """Return `value` as a float. Raise ValueError about parameter `name` unless it is in [0, ∞)."""
    if check_finite(value, name) < 0:
        raise ValueError(f"{name} must be non-negative, not {value!r}.")
    return float(value)


def check_positive(value: ParamValue, name: str) -> float:
    """Return `value` as a float. Raise ValueError about parameter `name` unless it is in (0, ∞)."""
    if check_finite(value, name) <= 0:
        raise ValueError(f"{name} must be positive, not {value!r}.")
    return float(value)


def check_integer(value: ParamValue, name: str, min_value: int = 1) -> int:
    """Return `value` as an int.

    Raise ValueError about parameter `name` unless it is integral and at least `min_value`.
    """
    if not check_finite(value, name).is_integer() or value < min_value:
        raise ValueError(f"{name} must be an integer of at least {min_value}, not {value!r}.")
    return int(value)


def check_per_feature(
    value: ParamValue, name: str, n_features: int, allow_zero: bool = False
) -> Array | float:
    """Validate parameter `name`, whose `value` is one positive number or `n_features` of them.

    Return a float or a float64 array. With `allow_zero`, zeros are valid too.
    """
    check = check_non_negative if allow_zero else check_positive
    if np.ndim(value) == 0:
        return check(value, name)
    if np.shape(value) != (n_features,):
        raise ValueError(
            f"{name} has shape {np.shape(value)}, but the data have {n_features} features."
        )
    return np.array([check(element, name) for element in value])
