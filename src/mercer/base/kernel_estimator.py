"""Estimators that have a kernel: their parameters, and the path from data to a Gram matrix."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, field
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags

from mercer.backends.arrays import Samples
from mercer.backends.dataset import Dataset
from mercer.base.context import FitContext
from mercer.base.duplicates.groups import Duplicates, find_duplicates
from mercer.base.estimator import Estimator
from mercer.base.kernel_names import NAMED_KERNELS, SHORTHAND_PARAMETERS, build_kernel
from mercer.base.parameters import (
    Finite,
    NonNegative,
    NumericArray,
    Positive,
    Seed,
    Verbose,
    declare_parameters,
)
from mercer.base.space import Space, build_function_space
from mercer.gram.examples import Examples
from mercer.kernels.base import Kernel
from mercer.kernels.samples import is_small_finite_array
from mercer.kernels.user_defined import PrecomputedRows
from mercer.scikit_learn import HasMethods, StrOptions

#: A kernel, one of scikit-learn's names, "precomputed", or a function that gives a Gram matrix.
type KernelLike = Annotated[
    Kernel | str | Callable[..., ArrayLike], StrOptions(set(NAMED_KERNELS)), Kernel, callable
]
type KernelList = Annotated[Sequence[KernelLike], list, tuple]


class Approximation(Protocol):
    """The interface of an estimator's ``approximation`` parameter."""

    n_components: int

    def _clone_for(self, owner: KernelEstimator) -> Any:
        """Return an unfitted copy for the estimator `owner`. It is a `FeatureMapBuilder`."""


@declare_parameters
class KernelEstimator(Estimator):
    """An estimator with one kernel, whose Gram matrix may be approximated.

    It has the parameters `kernel`, `gamma`, `degree`, `coef0`, `approximation`, `cache_size`,
    `device`, `verbose` and `random_state`, as `KernelRidge` describes them. A subclass that has no
    use for an inherited parameter declares it as a ``ClassVar``.

    Attributes
    ----------
    kernel_ : Kernel
        The kernel, with the scales that the data set.
    approximation_ : estimator or None
        The fitted copy of `approximation`, or None if the fit is exact.
    """

    _: KW_ONLY
    cache_size: Positive | Literal["auto"] = "auto"
    device: Annotated[str, str] = "cpu"
    verbose: Verbose = False
    kernel: KernelLike = "rbf"
    gamma: NonNegative | NumericArray | Literal["scale", "auto"] | None = "scale"
    degree: NonNegative | None = 3
    coef0: Finite | None = 1.0
    random_state: Seed = None
    approximation: Annotated[Approximation, HasMethods("_fit_feature_map")] | None = None

    if TYPE_CHECKING:  # at run time, an annotation would be a parameter
        kernel_: Kernel = field(init=False)
        approximation_: Any = field(init=False)  # its classes are in packages above this one

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = self._is_precomputed
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "kernel_" in vars(self)

    @property
    def _is_precomputed(self) -> bool:
        """Whether X is a matrix of kernel values."""
        return isinstance(kernel := self._input_kernel, str) and kernel == "precomputed"

    @property
    def _input_kernel(self) -> Any:
        """The `kernel` parameter, which decides whether X holds numbers, strings or graphs."""
        return self.kernel

    def _wrap_training_samples(self, X: Samples) -> Samples:
        """Wrap a precomputed matrix `X`, so that selecting rows does not copy it."""
        return PrecomputedRows.from_matrix(X) if self._is_precomputed else X

    def _get_dask_restriction(self) -> str | None:
        """Return the name of the setting that rules out a fit on Dask, or None if none does."""
        if restriction := super()._get_dask_restriction():
            return restriction
        if self._is_precomputed:
            return "A precomputed kernel"
        is_exact = "approximation" in self._parameter_constraints and self.approximation is None
        return f"An exact {type(self).__name__}" if is_exact else None

    def _has_tunable_bandwidth(self) -> bool:
        """Return whether a search without a ``param_grid`` tunes the bandwidth of ``kernel``."""
        return not (self._is_precomputed or self.capabilities.learns_kernel)

    def _build_kernel(self, kernel: KernelLike | None = None) -> Kernel:
        """Build the kernel that the parameters describe, before the data set its scales.

        `kernel`, if given, replaces the estimator's own ``kernel`` parameter.
        """
        fields = self.__dataclass_fields__
        shorthand = {name: getattr(self, name) for name in SHORTHAND_PARAMETERS}
        defaults = {name: fields[name].default for name in SHORTHAND_PARAMETERS}
        kernel_params = (vars(self)["kernel_params"] or {}) if "kernel_params" in fields else None
        kernel = self._input_kernel if kernel is None else kernel
        return build_kernel(kernel, shorthand, defaults, kernel_params)

    def _check_queries(self, X: Any) -> Samples:
        """Validate the new samples `X`, skipping scikit-learn's checks for a small plain array."""
        has_no_names = "kernel_" in vars(self) and "feature_names_in_" not in vars(self)
        n_features = vars(self).get("n_features_in_")  # a LIBSVM file does not give it
        is_valid = has_no_names and is_small_finite_array(X) and n_features in (None, X.shape[1])
        if is_valid and not self.kernel_.takes_objects():
            return X
        return super()._check_queries(X)

    def _build_space(
        self, data: Dataset, context: FitContext, centered: bool, kernel: Kernel | None = None
    ) -> Space:
        """Build the kernel's function space on `data`, and set ``kernel_`` and ``approximation_``.

        Parameters
        ----------
        data : Dataset
            The training rows.
        context : FitContext
            The space in ``context.shared`` is reused if there is one, unless `kernel` is given.
        centered : bool
            Whether the problem is invariant to a shift in feature space, as with an intercept.
        kernel : Kernel, optional
            It replaces the kernel that the parameters describe.
        """
        if kernel is not None or context.shared.space is None:
            kernel = (kernel or self._build_kernel()).resolve_params(data)
            builder = None
            if self.approximation is not None:
                builder = self.approximation._clone_for(self)  # noqa: SLF001
            space, builder = build_function_space(
                kernel, data, builder, centered, context.build_limits()
            )
            context.shared.space = space, kernel, builder
        space, self.kernel_, self.approximation_ = context.shared.space
        return space

    def _build_space_with_duplicates(
        self, data: Dataset, build_space: Callable[[Dataset], Space], classes: bool = False
    ) -> tuple[Space, Duplicates]:
        """Return ``build_space(data)`` and the groups of duplicate rows in `data`.

        `build_space` returns the Gram matrix and the targets of a dataset, as a `Space`. It is
        called with capped weights, so that no one heavy sample sets the kernel's scale or the
        approximation's centers. `classes` says whether ``data.y`` holds class codes.
        """
        space = build_space(data) if data.X.dtype == object else None
        gram = None if space is None else space.gram
        duplicates = find_duplicates(data.X, data.y, data.w, gram, classes)
        capped_weights = duplicates.limit_site_weights(data.w)
        if np.array_equal(capped_weights, data.w):
            return space or build_space(data), duplicates
        space = build_space(data.replace(w=capped_weights))
        space.examples = Examples(space.examples.data.replace(w=data.w))
        return space, duplicates
