"""From a Gaussian process estimator's parameters to its prior, and to what is learned of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mercer.backends.arrays import Array
from mercer.backends.dataset import Dataset
from mercer.base.kernel_estimator import KernelLike
from mercer.base.space import build_exact_gram
from mercer.gaussian_process.observations import compute_random_order
from mercer.gaussian_process.prior import Prior
from mercer.kernels.algebra import Constant, Named, OnColumns, Power, Product, Scaled, Sum
from mercer.kernels.base import Kernel, ScaleMode
from mercer.kernels.dot import Linear, ShiftedLinear
from mercer.kernels.learning.terms import list_terms
from mercer.kernels.learning.translation import (
    DEFAULT_BOUNDS,
    UNBOUNDED,
    ParameterBounds,
    is_scikit_learn_kernel,
    translate_kernel,
)
from mercer.kernels.scales import compute_feature_scales

# The range of mean squared targets, and of feature spreads, that suits the default bounds.
_MIN_ORDINARY_SCALE = 1e-3
_MAX_ORDINARY_SCALE = 1e3


class PriorOptions(NamedTuple):
    """The parameters of an estimator that determine its prior.

    Attributes
    ----------
    kernel : Kernel, str or callable
        As the user gave it.
    build_kernel : callable
        Converts a name or a callable to a `Kernel`.
    amplitude, noise : float or None
        None means that it is learned. Under a scikit-learn kernel, only its own terms are.
    extra_noise : ndarray or None
        `Prior.extra`.
    fit_intercept : bool
    fixed, bounds
        The estimator's parameters of these names.
    """

    kernel: KernelLike
    build_kernel: Callable[[KernelLike], Kernel]
    amplitude: float | None
    noise: float | None
    extra_noise: Array | None
    fit_intercept: bool
    fixed: str | Sequence[str]
    bounds: Mapping[str, Iterable[ArrayLike]]


class PriorSpecification(NamedTuple):
    """A prior, and which of its parameters are learned.

    Attributes
    ----------
    template : Prior
        It has the resolved kernel. An amplitude that is not given is 1, and such a noise is 0.
    free_names : list of str
        The parameters to learn, as `Prior.get_parameters` names them.
    user_names : list of str
        The kernel's parameters to which the user gave a value.
    bounds : dict
        The limits on some parameters.
    is_unpenalized : bool
        Whether the likelihood is maximized with no hyperprior, as in scikit-learn.
    """

    template: Prior
    free_names: list[str]
    user_names: list[str]
    bounds: dict[str, ParameterBounds]
    is_unpenalized: bool

    def get_bounds(self, name: str) -> ParameterBounds:
        """Return the bounds of the parameter `name`. They equal its value if it is fixed."""
        if name not in self.free_names:
            value = self.template.get_parameters()[name]
            return ParameterBounds(value, value)
        return self.bounds.get(name, UNBOUNDED)


def build_specification(
    options: PriorOptions, all_rows: Dataset, sample: Dataset
) -> PriorSpecification:
    """Validate `options`, and return the initial prior with its free parameters and their bounds.

    The kernel takes its default scales from `all_rows`, of which `sample` is an in-memory subset.
    """
    fixed = [options.fixed] if isinstance(options.fixed, str) else options.fixed
    is_all_fixed = isinstance(options.fixed, str) and options.fixed == "all"
    fixed = [] if is_all_fixed else fixed
    input_kernel = options.kernel
    noise = options.noise
    variances = {"amplitude": options.amplitude, "noise": noise}
    free_variances = [name for name, value in variances.items() if value is None]
    bounds: dict[str, ParameterBounds] = {}
    if is_sklearn := is_scikit_learn_kernel(input_kernel):
        if fixed or options.bounds:
            raise ValueError(
                f"A scikit-learn kernel has its own bounds; got fixed={options.fixed!r} and "
                f"bounds={options.bounds!r}. Pass them to the kernel instead, as in "
                "RBF(1.0, length_scale_bounds='fixed')."
            )
        default_bounds = _choose_default_bounds(sample)
        translation = translate_kernel(
            input_kernel, sample.n_features, default_bounds=default_bounds
        )
        input_kernel = translation.kernel or Constant(0.0)
        free_variances = []
        bounds = {f"kernel__{name}": source.bounds for name, source in translation.sources.items()}
        if translation.noise_bounds is not None:
            known_noise = noise or 0.0
            low, high = translation.noise_bounds
            bounds["noise"] = ParameterBounds(low + known_noise, high + known_noise)
            noise = translation.noise + known_noise
            free_variances = [] if is_all_fixed else ["noise"]
    user_kernel = options.build_kernel(input_kernel)
    kernel = user_kernel.resolve_params(
        all_rows, ScaleMode.COMMON if is_all_fixed else ScaleMode.PER_FEATURE
    )
    if options.fit_intercept and kernel.center_linear_terms(sample.X).is_shifted():
        kernel = kernel.center_linear_terms(sample.X[compute_random_order(sample)])
    unweighted = kernel
    new_prefixes: dict[str, str] = {}
    if "amplitude" in free_variances and not is_all_fixed:
        kernel, new_prefixes = _add_term_weights(kernel, sample)
    kernel_names = [f"kernel__{name}" for name in kernel.get_learnable_params()]

    def resolve_name(name: str) -> str:
        """Return the key in `Prior.get_parameters` for the user's kernel parameter `name`."""
        path = unweighted.expand_param_name(name)
        prefix = next((prefix for prefix in new_prefixes if path.startswith(prefix)), "")
        path = "kernel__" + new_prefixes.get(prefix, "") + path.removeprefix(prefix)
        return path if path in kernel_names else f"kernel__{kernel.expand_param_name(name)}"

    bounded_paths = {
        name if name in variances else resolve_name(name): name for name in options.bounds
    }
    fixed_paths = {resolve_name(name): name for name in fixed}
    learnable = free_variances + kernel_names
    for parameter, paths in (("fixed", fixed_paths), ("bounds", bounded_paths)):
        if unknown := [name for path, name in paths.items() if path not in learnable]:
            valid = list(unweighted.get_learnable_params()) + (
                free_variances if parameter == "bounds" else []
            )
            raise ValueError(
                f"{parameter} names {unknown}, but the learnable parameters are {valid}."
            )
    template = Prior(
        kernel, options.amplitude or 1.0, noise or 0.0, options.fit_intercept, options.extra_noise
    )
    fixed_names = set(kernel_names if is_all_fixed else fixed_paths)
    for path, name in bounded_paths.items():
        if path in fixed_names:
            raise ValueError(
                f"{name} is fixed by fixed={options.fixed!r}, so its bounds would be ignored."
            )
        value = template.get_parameters()[path]
        bounds[path] = _check_bounds(name, options.bounds[name], np.shape(value))
        if bounds[path].is_fixed:
            template = template.replace_parameters({path: bounds[path].clip_value(value)})
    free_names = [
        name
        for name in learnable
        if name not in fixed_names and not bounds.get(name, UNBOUNDED).is_fixed
    ]
    user_values = user_kernel.get_learnable_params()
    user_names = [
        resolve_name(name)
        for name in unweighted.get_learnable_params()
        if user_values.get(name) is not None
    ]
    return PriorSpecification(template, free_names, user_names, bounds, is_sklearn)


def _check_bounds(name: str, pair: Iterable[ArrayLike], shape: tuple[int, ...]) -> ParameterBounds:
    """Validate the user's `pair` of bounds on the parameter `name`, and broadcast it to `shape`."""
    try:
        low, high = (np.broadcast_to(np.array(bound, float), shape)[()] for bound in pair)
        is_valid = bool(np.all((low >= 0) & (low <= high) & (high > 0) & np.isfinite(low)))
    except TypeError, ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError(f"bounds[{name!r}] must be a pair with 0 <= low <= high; got {pair!r}.")
    return ParameterBounds(low, high)


def _choose_default_bounds(sample: Dataset) -> ParameterBounds:
    """Return scikit-learn's default bounds, or none if the units of `sample` do not suit them."""
    scales = np.array([np.mean(sample.y**2)])
    if sample.X.dtype != object:
        scales = np.r_[scales, compute_feature_scales(sample)]
    is_ordinary = (scales == 0) | ((scales > _MIN_ORDINARY_SCALE) & (scales < _MAX_ORDINARY_SCALE))
    return DEFAULT_BOUNDS if is_ordinary.all() else UNBOUNDED


def _add_term_weights(kernel: Kernel, data: Dataset) -> tuple[Kernel, dict[str, str]]:
    """Give each term of the sum `kernel` a learnable weight, initialized on `data`.

    The amplitude serves as the weight of the first unweighted term that is not linear. Return the
    new kernel, and a map from the old prefix of each newly weighted term to its new one.
    """
    new_prefixes: dict[str, str] = {}
    n_varying = sum(not isinstance(term.kernel, Constant) for term in list_terms(kernel))
    if n_varying < 2 and not isinstance(kernel, Scaled):
        return kernel, new_prefixes

    def weight_terms(node: Kernel, prefix: str, reference_terms: list[Kernel]) -> Kernel:
        """Return `node`, at the parameter path `prefix`, with its unweighted terms in `Scaled`.

        `reference_terms` receives the one term that the enclosing amplitude or weight scales.
        """
        if isinstance(node, Sum):
            k1 = weight_terms(node.k1, f"{prefix}k1__", reference_terms)
            return Sum(k1, weight_terms(node.k2, f"{prefix}k2__", reference_terms))
        if isinstance(node, Named):
            inner = weight_terms(node.kernel, f"{prefix}kernel__", reference_terms)
            return node.copy_with_params({"kernel": inner})
        if isinstance(node, Scaled) and len(list_terms(node.kernel)) > 1:
            return node.copy_with_params(
                {"kernel": weight_terms(node.kernel, f"{prefix}kernel__", [])}
            )
        if _has_weight(node):
            return node
        inner = node.kernel if isinstance(node, OnColumns) else node
        if not reference_terms and not isinstance(inner, Linear | ShiftedLinear):
            reference_terms.append(node)
            return node
        new_prefixes[prefix] = f"{prefix}kernel__"
        return Scaled(
            node, 1 / (float(np.abs(build_exact_gram(node, data.X).diag()).mean()) or 1.0)
        )

    return weight_terms(kernel, "", []), new_prefixes


def _has_weight(term: Kernel) -> bool:
    """Return whether `term` already has a learnable constant factor."""
    if isinstance(term, Product):
        return _has_weight(term.k1) or _has_weight(term.k2)
    if isinstance(term, Named | OnColumns | Power):
        return _has_weight(term.kernel)
    return isinstance(term, Scaled | Constant)
