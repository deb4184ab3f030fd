"""Creating and configuring estimators and kernels from the names that the command line takes."""

import difflib
import math
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd
from sklearn.base import clone, is_classifier

import mercer
from mercer import kernels
from mercer.base.estimator import Estimator
from mercer.base.kernel_names import NAMED_KERNELS, SHORTHAND_PARAMETERS
from mercer.columns.raw_values import TableError
from mercer.gaussian_process.base import MAX_VECCHIA_FEATURES, GaussianProcess
from mercer.tables.encoder import TableEncoder

#: The name of the model that learns its kernel, for either task.
AUTO_MODEL = "auto"
#: The classes of the supervised estimators, by name.
SUPERVISED_MODELS: dict[str, type[Estimator]] = {
    cls.capabilities.command_name: cls
    for cls in (getattr(mercer, name) for name in mercer.__all__)
    if isinstance(cls, type) and issubclass(cls, Estimator) and cls.capabilities.command_name
}
_KERNEL_FACTORIES: dict[str, Callable[..., kernels.Kernel]] = {
    **{name: factory for name, (factory, _) in NAMED_KERNELS.items() if name != "precomputed"},
    "anova": kernels.ANOVA,
    "matern": kernels.Matern,
    "rationalquadratic": kernels.RationalQuadratic,
    "periodic": kernels.Periodic,
}
#: Names for either task, each with the names of its regressor and its classifier.
_MODEL_PAIRS = {AUTO_MODEL: ("autoregressor", "autoclassifier"), "gp": ("gp", "gpclassifier")}
_DEFAULT_PARAMETERS = {"random_state": 0, "fit_intercept": True}
_N_NYSTROEM_CENTERS = 2000
_MIN_APPROXIMATE_TOL = 1e-4  # an approximation's own error is far above this


def _look_up_name[T](options: Mapping[str, T], name: str, description: str) -> T:
    """Return the entry of `options` whose key or class name is `name`, in any letter case.

    `description` is "model" or "kernel", for the error message.
    """
    by_name = {getattr(option, "__name__", "").lower(): option for option in options.values()}
    by_name.update(options)
    normalized = name.lower().replace("-", "").replace("_", "")
    if normalized in by_name or name in by_name:
        return by_name.get(name) or by_name[normalized]
    suggestions = difflib.get_close_matches(normalized, options) or list(options)
    raise ValueError(f"There is no {description} {name!r}. Try {', '.join(suggestions)}.")


def get_model_class(name: str, is_classification: bool) -> type[Estimator]:
    """Return the class of the model `name`. `is_classification` selects for "auto" and "gp"."""
    if name in _MODEL_PAIRS:
        name = _MODEL_PAIRS[name][is_classification]
    return _look_up_name(SUPERVISED_MODELS, name, "model")


def is_classifier_name(name: str | None) -> bool | None:
    """Return whether the model `name` is a classifier, or None if it serves either task."""
    if name is None or name in _MODEL_PAIRS:
        return None
    return bool(is_classifier(get_model_class(name, is_classification=False)()))


def configure_model(
    model: Estimator, encoder: TableEncoder, kernel_name: str, parameters: Mapping[str, Any]
) -> set[str]:
    """Set the kernel and the user's parameters of `model`, in place.

    Parameters
    ----------
    model : Estimator
    encoder : TableEncoder
        The step that precedes it, which adds a kernel for each string column.
    kernel_name : str
        The kernel on the numeric columns.
    parameters : dict
        Values by full name, or by its last component: "gamma" sets "kernel__gamma".

    Returns
    -------
    set of str
        The full names of the parameters that `parameters` set.
    """
    base_kernel = _look_up_name(_KERNEL_FACTORIES, kernel_name, "kernel")()
    table_kernel = encoder.kernel(base_kernel)
    top_level = model.get_params(deep=False)
    if "kernel" in top_level:
        model.set_params(kernel=table_kernel)
    elif "kernels" in top_level and table_kernel is not base_kernel:
        model.set_params(kernels=[encoder.kernel(kernels.RBF()), encoder.kernel(kernels.Linear())])
    model.set_params(
        **{name: value for name, value in _DEFAULT_PARAMETERS.items() if name in top_level}
    )
    full_names = [name for name in model.get_params() if name not in SHORTHAND_PARAMETERS]
    fixed_names = set[str]()
    for name, value in parameters.items():
        if name in full_names:
            matching = [name]
        elif not (matching := [full for full in full_names if full.endswith(f"__{name}")]):
            short_names = sorted({full.split("__")[-1] for full in full_names})
            raise ValueError(
                f"{type(model).__name__} has no parameter {name!r}. It has {short_names}."
            )
        model.set_params(**dict.fromkeys(matching, value))
        fixed_names.update(matching)
    return fixed_names


def exceeds_exact_limit(model: Estimator | type[Estimator], n_rows: float) -> bool:
    """Return whether an exact fit of `model` on `n_rows` rows would take more than minutes."""
    return n_rows > model.capabilities.max_exact_rows


def approximate_if_large(
    model: Estimator,
    n_rows: float,
    X: pd.DataFrame | None = None,
    encoder: TableEncoder | None = None,
) -> Estimator:
    """Give `model` an approximation if `n_rows` is too many for an exact fit, and return it.

    A Gaussian process takes `Vecchia` if it is a classifier, or if `encoder` turns the typed table
    `X` into few enough features. Any other model takes `Nystroem`. `n_rows` is infinite on Dask.
    """
    parameters = model.get_params()
    if not exceeds_exact_limit(model, n_rows) or "approximation" not in parameters:
        return model
    if "tol" in parameters:
        model.set_params(tol=max(parameters["tol"], _MIN_APPROXIMATE_TOL))
    approximation: Any = mercer.Nystroem(n_components=_N_NYSTROEM_CENTERS)
    if isinstance(model, GaussianProcess) and encoder and X is not None and n_rows < math.inf:
        first_row = clone(encoder).fit(X).transform(X.iloc[:1])
        is_low_dimensional = (
            first_row.dtype != object and first_row.shape[1] <= MAX_VECCHIA_FEATURES
        )
        if is_classifier(model) or is_low_dimensional:
            if model.device != "cpu":
                raise TableError.from_hints(
                    f"On {n_rows:,} rows a Gaussian process uses Vecchia, which does not run on "
                    f"{model.device!r}. Omit",
                    "the parameter 'device'.",
                    "--device.",
                )
            approximation = mercer.Vecchia()
    model.set_params(approximation=approximation)
    return model
