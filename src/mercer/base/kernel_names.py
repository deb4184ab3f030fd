"""The conversion of an estimator's ``kernel``, ``gamma``, ``degree`` and ``coef0`` to a kernel."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mercer import kernels
from mercer.kernels.learning.translation import is_scikit_learn_kernel, translate_noiseless_kernel
from mercer.kernels.user_defined import Precomputed

#: The parameters of an estimator that apply to a kernel given by name.
SHORTHAND_PARAMETERS = "gamma", "degree", "coef0"

#: For each of scikit-learn's kernel names, the constructor and the parameters that it takes.
NAMED_KERNELS: dict[str, tuple[Callable[..., kernels.Kernel], tuple[str, ...]]] = {
    "additive_chi2": (kernels.AdditiveChiSquared, ()),
    "chi2": (kernels.ChiSquared, ("gamma",)),
    "cosine": (lambda: kernels.Linear().normalized(), ()),
    "laplacian": (kernels.Laplacian, ("gamma",)),
    "linear": (kernels.Linear, ()),
    "poly": (kernels.Polynomial, ("degree", "gamma", "coef0")),
    "polynomial": (kernels.Polynomial, ("degree", "gamma", "coef0")),
    "precomputed": (Precomputed, ()),
    "rbf": (kernels.RBF, ("gamma",)),
    "sigmoid": (kernels.Sigmoid, ("gamma", "coef0")),
}


def build_kernel(
    kernel: str | Callable[..., Any],
    shorthand: Mapping[str, Any],
    defaults: Mapping[str, Any],
    kernel_params: Mapping[str, Any] | None,
) -> kernels.Kernel:
    """Build a kernel from an estimator's parameters. Raise ValueError if one would be ignored.

    Parameters
    ----------
    kernel : str, Kernel or callable
        A key of `NAMED_KERNELS`, a kernel of Mercer's or scikit-learn's, or a function.
    shorthand, defaults : mapping
        The estimator's values of gamma, degree and coef0, and its defaults for them.
    kernel_params : mapping or None
        The estimator's ``kernel_params``, or None if it lacks that parameter.
    """
    overrides = {
        name: value
        for name, value in shorthand.items()
        if value is not None and (np.ndim(value) or value != defaults[name])
    }
    if isinstance(kernel, str):
        constructor, parameter_names = NAMED_KERNELS[kernel]
        if unknown := set(kernel_params or ()) - set(SHORTHAND_PARAMETERS):
            raise ValueError(
                f"kernel_params has {sorted(unknown)}, but {kernel!r} takes only "
                f"{list(parameter_names)}."
            )
        if shorthand["gamma"] is None:  # as in scikit-learn's pairwise kernels
            defaults = {**defaults, "gamma": 1.0 if kernel == "chi2" else "auto"}
        parameters = {**defaults, **(kernel_params or {}), **overrides}
        return constructor(**{name: parameters[name] for name in parameter_names})
    if isinstance(kernel, type):
        raise ValueError(f"kernel is the class {kernel.__name__}; pass {kernel.__name__}().")
    if overrides:
        name, value = next(iter(overrides.items()))
        raise ValueError(
            f"{name}={value!r} is shorthand for a kernel given by name, and would be ignored "
            f"with kernel={kernel!r}. Set it on the kernel; in a search, as kernel__{name}."
        )
    if not kernel_params:
        return convert_kernel(kernel)
    if isinstance(kernel, kernels.Kernel) or is_scikit_learn_kernel(kernel):
        raise ValueError(
            f"kernel_params={kernel_params} would be ignored with kernel={kernel!r}. Set those "
            "parameters on the kernel."
        )
    return kernels.Function(functools.partial(kernel, **kernel_params))


def convert_kernel(kernel: Callable[..., Any]) -> kernels.Kernel:
    """Return `kernel` as a Mercer kernel. It may be one, one of scikit-learn's, or a function."""
    if is_scikit_learn_kernel(kernel):
        return translate_noiseless_kernel(kernel)
    return kernel if isinstance(kernel, kernels.Kernel) else kernels.Function(kernel)
