"""Translation of scikit-learn's Gaussian process kernels to Mercer's, with parameter bounds."""

import copy
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from sklearn.base import clone

from mercer.backends.arrays import Array
from mercer.kernels.algebra import Constant, Power, Product, Scaled, Sum
from mercer.kernels.base import Kernel
from mercer.kernels.dot import Linear
from mercer.kernels.radial import RBF, Matern, Periodic, RationalQuadratic
from mercer.kernels.user_defined import Function

if TYPE_CHECKING:
    from sklearn.gaussian_process.kernels import Kernel as SklearnKernel


class ParameterBounds(NamedTuple):
    """The lower and upper bound of a parameter: floats, or arrays with an entry per feature."""

    low: Any = 0.0
    high: Any = np.inf

    @property
    def is_fixed(self) -> bool:
        """Whether the two bounds are equal."""
        return bool(np.all(self.low == self.high))

    def clip_value[T: (float, Array)](self, value: T) -> T:
        """Return the value within the bounds that is nearest to `value`."""
        clipped = np.clip(value, self.low, self.high)
        return clipped if np.ndim(value) else float(clipped)  # type: ignore[return-value]


#: The bounds that scikit-learn gives a parameter by default.
DEFAULT_BOUNDS = ParameterBounds(1e-5, 1e5)
UNBOUNDED = ParameterBounds()


class ParameterSource(NamedTuple):
    """The origin of a translated parameter: `attribute` of the scikit-learn kernel `owner`.

    Mercer's parameter is that attribute to the power `exponent`, and lies within `bounds`.
    """

    bounds: ParameterBounds
    owner: SklearnKernel
    attribute: str
    exponent: int = 1

    def assign_value(self, value: float | Array) -> None:
        """Set the owner's attribute so that Mercer's parameter equals `value`."""
        shape = np.shape(self.owner.get_params()[self.attribute])
        root = np.reshape(value ** (1 / self.exponent), shape)
        self.owner.set_params(**{self.attribute: root if shape else float(root)})


class KernelTranslation(NamedTuple):
    """k(x, y) = kernel(x, y), plus `noise` where x and y are the same observation.

    Attributes
    ----------
    kernel : Kernel or None
        None if there is only noise.
    sources : dict
        The `ParameterSource` of each of the kernel's learnable parameters, by name.
    noise : float
        The total level of the ``WhiteKernel`` terms.
    noise_bounds : ParameterBounds or None
        None if there is no such term.
    noise_sources : tuple of ParameterSource
        Free parameters. The noise is an affine function of a common factor on them.
    """

    kernel: Kernel | None
    sources: dict[str, ParameterSource]
    noise: float = 0.0
    noise_bounds: ParameterBounds | None = None
    noise_sources: tuple[ParameterSource, ...] = ()


def is_scikit_learn_kernel(kernel: object) -> bool:
    """Return whether `kernel` is from `sklearn.gaussian_process.kernels`, without importing it."""
    module = sys.modules.get("sklearn.gaussian_process.kernels")
    return module is not None and isinstance(kernel, module.Kernel)


def translate_noiseless_kernel(kernel: SklearnKernel) -> Kernel:
    """Convert a scikit-learn `kernel` to Mercer's, with no parameter bounds; reject noise terms."""
    translation = translate_kernel(kernel, n_features=None, is_learned=False)
    if translation.noise_bounds is not None or translation.kernel is None:
        raise ValueError(
            f"kernel={kernel!r} has a WhiteKernel, which is observation noise and not a function "
            "of two samples. Remove it, and set the estimator's penalty (alpha or C) instead."
        )
    return translation.kernel


def translate_kernel(
    kernel: SklearnKernel,
    n_features: int | None,
    is_learned: bool = True,
    default_bounds: ParameterBounds = UNBOUNDED,
) -> KernelTranslation:
    """Express a scikit-learn kernel with Mercer's kernels.

    Parameters
    ----------
    kernel : sklearn.gaussian_process.kernels.Kernel
        A sub-kernel without an exact equivalent is wrapped in `Function`.
    n_features : int or None
        The number of input features, if it is known.
    is_learned : bool, default=True
        Whether such a `Function` exposes the sub-kernel's free parameters.
    default_bounds : ParameterBounds, optional
        Replaces the bounds of parameters that have scikit-learn's default bounds.

    Returns
    -------
    KernelTranslation
    """
    from sklearn.gaussian_process import kernels as sklearn_kernels

    def translate_operand(operand: SklearnKernel) -> KernelTranslation:
        return translate_kernel(operand, n_features, is_learned, default_bounds)

    def build_source(name: str, exponent: int = 1) -> ParameterSource:
        """Describe the parameter that equals hyperparameter `name` to the power `exponent`."""
        hyperparameter = next(item for item in kernel.hyperparameters if item.name == name)
        if hyperparameter.fixed:
            low = high = _to_float_or_array(kernel.get_params()[name])
        elif np.all(hyperparameter.bounds == DEFAULT_BOUNDS):
            low, high = default_bounds
        else:
            low, high = map(_to_float_or_array, hyperparameter.bounds.T)
        bounds = ParameterBounds(low**exponent, high**exponent)
        return ParameterSource(bounds, kernel, name, exponent)

    def translate_leaf(
        constructor: Callable[..., Kernel], *args: float, **attributes: str
    ) -> KernelTranslation:
        """Call `constructor` with `args`, and keywords read from the kernel's `attributes`."""
        values = {
            name: _to_float_or_array(getattr(kernel, attribute))
            for name, attribute in attributes.items()
        }
        sources = {name: build_source(attribute) for name, attribute in attributes.items()}
        return KernelTranslation(constructor(*args, **values), sources)

    cls = type(kernel)
    if cls is sklearn_kernels.Sum:
        return _translate_sum(translate_operand(kernel.k1), translate_operand(kernel.k2))
    if cls is sklearn_kernels.Product:
        first = translate_operand(kernel.k1)
        second = translate_operand(kernel.k2)
        return _translate_product(first, second, kernel, default_bounds)
    if cls is sklearn_kernels.WhiteKernel:
        source = build_source("noise_level")
        noise_sources = () if source.bounds.is_fixed else (source,)
        return KernelTranslation(None, {}, float(kernel.noise_level), source.bounds, noise_sources)
    if cls is sklearn_kernels.ConstantKernel:
        return translate_leaf(Constant, value="constant_value")
    if cls is sklearn_kernels.RBF:
        return translate_leaf(RBF, length_scale="length_scale")
    if cls is sklearn_kernels.Matern:
        return translate_leaf(Matern, kernel.nu, length_scale="length_scale")
    if cls is sklearn_kernels.RationalQuadratic:
        return translate_leaf(RationalQuadratic, length_scale="length_scale", alpha="alpha")
    if cls is sklearn_kernels.DotProduct:
        sources = {"k2__value": build_source("sigma_0", 2)}
        return KernelTranslation(Linear() + float(kernel.sigma_0) ** 2, sources)
    if cls is sklearn_kernels.ExpSineSquared and n_features == 1:  # on more, `Periodic` differs
        return translate_leaf(Periodic, length_scale="length_scale", period="periodicity")
    if cls is sklearn_kernels.Exponentiation:
        base, sources = _unpack_noiseless(translate_operand(kernel.kernel), "kernel", kernel)
        if float(kernel.exponent).is_integer() and kernel.exponent >= 1:
            return KernelTranslation(Power(base, int(kernel.exponent)), sources)
    names = [item.name for item in kernel.hyperparameters if is_learned and not item.fixed]
    sources = {name.replace("__", "."): build_source(name) for name in names}
    values = {
        name: _to_float_or_array(kernel.get_params()[source.attribute])
        for name, source in sources.items()
    }
    return KernelTranslation(Function(_SklearnKernelFunction(kernel), values or None), sources)


class _SklearnKernelFunction:
    """A scikit-learn `kernel`, as a function of two sets of samples and of its parameters."""

    def __init__(self, kernel: SklearnKernel) -> None:
        self.kernel = kernel

    def __repr__(self) -> str:
        return repr(self.kernel)

    def __call__(self, X: Array, Y: Array, /, **values: float | Array) -> Array:
        """Compute k(X, Y) with the parameter `values`, whose names have "." instead of "__"."""
        kernel = copy.deepcopy(self.kernel) if values else self.kernel
        kernel.set_params(**{name.replace(".", "__"): value for name, value in values.items()})
        return np.asarray(kernel(X, Y))


def restore_sklearn_kernel(
    kernel: SklearnKernel, n_features: int, values: dict[str, Any], noise: float
) -> SklearnKernel:
    """Return a clone of the scikit-learn `kernel` with learned parameters written back into it.

    `values` has them by their names in Mercer's translation of `kernel` for `n_features` input
    features. `noise` is the total level of its ``WhiteKernel`` terms. Fixed parameters are kept.
    """
    restored = clone(kernel)
    translation = translate_kernel(restored, n_features)
    for name, value in values.items():
        if name in translation.sources and not translation.sources[name].bounds.is_fixed:
            translation.sources[name].assign_value(value)
    levels = [source.owner.get_params()[source.attribute] for source in translation.noise_sources]

    def scale_noise_levels(factor: float) -> float:
        """Set the free levels to `factor` times their initial values; return the total noise."""
        for source, level in zip(translation.noise_sources, levels, strict=True):
            source.assign_value(factor * level)
        return translate_kernel(restored, n_features).noise

    if levels:
        fixed_noise = scale_noise_levels(0.0)
        free_noise = scale_noise_levels(1.0) - fixed_noise
        scale_noise_levels(max(noise - fixed_noise, 1e-16 * noise) / free_noise)
    return restored


def _to_float_or_array(value: float | Array) -> float | Array:
    """Return `value` as a float if it has one entry, and otherwise as a float64 array."""
    return np.array(value, np.float64) if np.size(value) > 1 else float(np.ravel(value)[0])


def _prefix_names(prefix: str, sources: dict[str, ParameterSource]) -> dict[str, ParameterSource]:
    return {f"{prefix}__{name}": source for name, source in sources.items()}


def _unpack_noiseless(
    operand: KernelTranslation, name: str, parent: SklearnKernel
) -> tuple[Kernel, dict[str, ParameterSource]]:
    """Return the kernel of a translated `operand`, and its parameters' origins, by prefixed name.

    The prefix is `name`. Raise ValueError if `operand` has a noise term, which its `parent`, a
    scikit-learn product or power, cannot express.
    """
    if operand.kernel is None or operand.noise_bounds is not None:
        raise ValueError(
            f"In kernel={parent!r}, a WhiteKernel is not a plain term of the sum. Add it last, as "
            "in 1.0 * RBF() + WhiteKernel()."
        )
    return operand.kernel, _prefix_names(name, operand.sources)


def _translate_sum(first: KernelTranslation, second: KernelTranslation) -> KernelTranslation:
    """Combine the translated `first` and `second` terms of a scikit-learn sum. Their noise adds."""
    bounds = [term.noise_bounds for term in (first, second) if term.noise_bounds is not None]
    if first.kernel is None or second.kernel is None:
        kernel = first.kernel or second.kernel
        sources = first.sources | second.sources
    else:
        kernel = Sum(first.kernel, second.kernel)
        sources = _prefix_names("k1", first.sources) | _prefix_names("k2", second.sources)
    return KernelTranslation(
        kernel,
        sources,
        first.noise + second.noise,
        ParameterBounds(*np.sum(bounds, axis=0)) if bounds else None,
        first.noise_sources + second.noise_sources,
    )


def _translate_product(
    first: KernelTranslation,
    second: KernelTranslation,
    product: SklearnKernel,
    default_bounds: ParameterBounds,
) -> KernelTranslation:
    """Return the translation of `product`, given those of its `first` and `second` factors.

    A constant factor becomes a weight. Noise with `default_bounds` counts as unconstrained.
    """
    for constant, other in ((first, second), (second, first)):
        if not isinstance(constant.kernel, Constant) or constant.noise_bounds is not None:
            continue
        weight = constant.kernel.value
        weight_source = constant.sources["value"]
        is_weight_free = not weight_source.bounds.is_fixed
        noise_bounds = None
        if other.noise_bounds is not None:
            # Under a free weight, the noise is independent of the kernel only if it is free too.
            if other.kernel is not None and is_weight_free and other.noise_bounds != default_bounds:
                break
            noise_bounds = ParameterBounds(*np.multiply(weight_source.bounds, other.noise_bounds))
        noise = weight * other.noise
        noise_sources = other.noise_sources
        if other.kernel is None:
            if is_weight_free and not noise_sources:
                noise_sources = (weight_source,)
            return KernelTranslation(None, {}, noise, noise_bounds, noise_sources)
        sources = {"weight": weight_source} | _prefix_names("kernel", other.sources)
        kernel = Scaled(other.kernel, weight)
        return KernelTranslation(kernel, sources, noise, noise_bounds, noise_sources)
    k1, first_sources = _unpack_noiseless(first, "k1", product)
    k2, second_sources = _unpack_noiseless(second, "k2", product)
    return KernelTranslation(Product(k1, k2), first_sources | second_sources)
