"""What the two Gaussian process estimators share: their parameters, routes and learning."""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from numbers import Integral
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from mercer.backends.arrays import Array, Input, Samples
from mercer.backends.dataset import Dataset
from mercer.backends.runtime.memory import check_memory
from mercer.base.estimator import build_dask_error
from mercer.base.kernel_estimator import KernelEstimator, KernelLike
from mercer.base.parameters import Count, Positive, declare_parameters
from mercer.base.validation import create_generator
from mercer.gaussian_process import learning
from mercer.gaussian_process.prior import Prior
from mercer.gaussian_process.search import LikelihoodSearch, SearchStart
from mercer.gaussian_process.specification import (
    PriorOptions,
    PriorSpecification,
    build_specification,
)
from mercer.gaussian_process.starts import RANDOM_START_RADIUS, StartGenerator
from mercer.gaussian_process.theta import ThetaMapping
from mercer.gaussian_process.vecchia import Vecchia
from mercer.gaussian_process.vecchia_likelihood import VecchiaOrdering
from mercer.kernels.base import Kernel
from mercer.kernels.learning.tabulated import tabulate_kernel, untabulate_kernel
from mercer.kernels.learning.translation import is_scikit_learn_kernel, restore_sklearn_kernel
from mercer.scikit_learn import Interval
from mercer.solvers.limits import Limits

if TYPE_CHECKING:
    from sklearn.gaussian_process.kernels import Kernel as SklearnKernel

#: The largest number of features for which Vecchia is recommended over a low-rank approximation.
MAX_VECCHIA_FEATURES = 32
_MAX_START_ROWS = 20_000  # from which Vecchia's starts take their scales and periods
_DEFINITENESS_CHECK_ROWS = 100  # on which a kernel with nothing to learn is factored once
_LAPLACE_TOL_FACTOR = 10  # Vecchia's Laplace likelihood is too noisy for tighter tolerances


@declare_parameters
class GaussianProcess(KernelEstimator):
    """A latent function b + f, with f ~ GP(0, a·k), whose parameters are learned."""

    kernel: KernelLike | None = "rbf"  # type: ignore[assignment]
    _: KW_ONLY
    amplitude: Positive | None = None
    fixed: Annotated[str | Sequence[str], str, list, tuple] = ()
    bounds: dict[str, Any] | None = None
    fit_intercept: bool | Literal["auto"] = "auto"
    max_iter: Count = 500
    optimizer: Literal["fmin_l_bfgs_b"] | Annotated[Callable[..., Any], callable] | None = (
        "fmin_l_bfgs_b"
    )
    n_restarts_optimizer: Annotated[int, Interval(Integral, 0, None, closed="left")] = 0
    copy_X_train: bool = True

    def _build_default_kernel(self) -> SklearnKernel:
        """Return scikit-learn's default kernel, for ``kernel=None``."""
        from sklearn.gaussian_process import kernels

        return kernels.ConstantKernel() * kernels.RBF()

    @property
    def _input_kernel(self) -> KernelLike | SklearnKernel:
        """The `kernel` parameter, or scikit-learn's default kernel if that is None."""
        return self._build_default_kernel() if self.kernel is None else self.kernel

    @property
    def _has_sklearn_kernel(self) -> bool:
        """Whether the kernel is one of scikit-learn's, which then specifies the whole model."""
        return is_scikit_learn_kernel(self._input_kernel)

    def _get_dask_restriction(self) -> str | None:
        """Return the name of the setting that rules out a fit on Dask, or None if none does."""
        vecchia = "Vecchia" if isinstance(self.approximation, Vecchia) else None
        return super()._get_dask_restriction() or vecchia

    def _get_fitted_kernel(self) -> Kernel:
        """Return the learned kernel as one of Mercer's, which ``kernel_`` need not be."""
        raise NotImplementedError

    def _get_validation_view(self) -> Self:
        """Return the estimator, or a copy with a Mercer ``kernel_``, as input validation needs."""
        check_is_fitted(self)
        if isinstance(self.kernel_, Kernel):
            return self
        view = copy.copy(self)
        view.kernel_ = self._get_fitted_kernel()
        return view

    def _check_queries(self, X: Input) -> Samples:
        """Validate `X` against the fitted estimator, and return it as the kernel's samples."""
        view = self._get_validation_view()
        return KernelEstimator._check_queries(view, X)  # noqa: SLF001, a base class

    def _choose_n_neighbors(self, data: Dataset, n_matrices: float, memory: int) -> int:
        """Return Vecchia's number of neighbors for `data`, or 0 for an exact or low-rank fit.

        Raise an error if the route cannot take the data. An exact fit must hold `n_matrices` of the
        shape (n_samples, n_samples) in `memory` bytes.
        """
        n_samples = data.size
        approximation = self.approximation
        has_vectors = data.first_row.X.dtype != object
        if isinstance(approximation, Vecchia) and not approximation.is_exact(n_samples):
            if not has_vectors:
                raise ValueError(
                    "approximation=Vecchia() requires numeric vectors; got strings, graphs or a "
                    "precomputed matrix. approximation=Nystroem() accepts any kernel."
                )
            if self.device != "cpu":
                raise ValueError(
                    f"approximation=Vecchia() requires device='cpu'; got device={self.device!r}."
                )
            if not data.in_memory:
                raise build_dask_error("Vecchia")
            n_bytes = n_samples * (12 * approximation.n_neighbors + 48 * data.n_features)
            hint = "Lower n_neighbors or the number of features, or use Nystroem."
            check_memory(n_bytes, f"Vecchia on {n_samples} rows", hint)
            return int(approximation.n_neighbors)
        if approximation is None or isinstance(approximation, Vecchia):
            advice = self._recommend_approximation(
                has_vectors and data.n_features <= MAX_VECCHIA_FEATURES
            )
            task_name = f"An exact Gaussian process on {n_samples} rows"
            hint = f"{advice} Or raise cache_size."
            check_memory(8 * n_matrices * n_samples**2, task_name, hint, memory)
        return 0

    def _recommend_approximation(self, has_few_features: bool) -> str:
        """Return a sentence that names the approximation for data too large for an exact fit."""
        raise NotImplementedError

    def _specify_prior(
        self, data: Dataset, sample: Dataset, noise: float | None, extra_noise: Array | None = None
    ) -> PriorSpecification:
        """Return the initial prior and its free parameters, with default scales taken from `data`.

        `sample` is an in-memory subset of `data`. `noise` is the noise variance, or None if it is
        to be learned, and `extra_noise` a known additional variance for each row.
        """
        amplitude = self.amplitude
        fixed = self.fixed
        if self.optimizer is None:
            amplitude = amplitude or 1.0
            fixed = "all"
        options = PriorOptions(
            self._input_kernel,
            self._build_kernel,
            amplitude,
            noise,
            extra_noise,
            self._has_intercept,
            fixed,
            self.bounds or {},
        )
        return build_specification(options, data, sample)

    @property
    def _has_intercept(self) -> bool:
        """Whether the intercept b is estimated."""
        if self.fit_intercept == "auto":
            return not self._has_sklearn_kernel
        return bool(self.fit_intercept)

    def _prepare_search(
        self, start_generator: StartGenerator, limits: Limits
    ) -> tuple[LikelihoodSearch, list[SearchStart]]:
        """Return the L-BFGS search, and its initial points: `start_generator`'s, plus any random.

        `limits` has the search's iteration and memory limits. Raise ValueError if `optimizer` is a
        callable.
        """
        if callable(self.optimizer):
            raise ValueError(
                "A callable optimizer requires the exact likelihood; got "
                f"approximation={self.approximation!r}."
            )
        rng = create_generator(self.random_state if self.n_restarts_optimizer else 0)
        starts = start_generator.generate_starts()
        starts += start_generator.draw_random_starts(self.n_restarts_optimizer, rng)
        return LikelihoodSearch(start_generator.space, limits), starts

    def _update_n_iter(self, n_iter: int) -> None:
        """Raise ``n_iter_`` to `n_iter`, and warn if that has reached `max_iter`."""
        self.n_iter_: int = max(n_iter, getattr(self, "n_iter_", 1))
        if n_iter >= self.max_iter:
            message = (
                f"The likelihood was still increasing at max_iter={self.max_iter}. Raise max_iter."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=6)

    def _learn_exact_prior(
        self,
        specification: PriorSpecification,
        start_generator: StartGenerator,
        data: Dataset,
        build_objective: learning.ExactObjectiveBuilder,
        limits: Limits,
    ) -> Prior:
        """Return the prior that maximizes ``build_objective(data)``, by L-BFGS or `optimizer`.

        `specification` names the free parameters, and `start_generator` gives their initial values.
        `limits` has the search's iteration and memory limits.
        """
        if not callable(self.optimizer):
            search, starts = self._prepare_search(start_generator, limits)
            prior, n_iter = learning.learn_exact_prior(
                search, start_generator, starts, data, build_objective
            )
            self._update_n_iter(n_iter)
            return prior
        if self._has_sklearn_kernel:
            initial = specification.template
            sklearn_kernel = self._input_kernel
        else:
            initial = start_generator.generate_starts()[0].prior
            sklearn_kernel = None
        mapping = ThetaMapping(initial, specification.free_names, sklearn_kernel, data.n_features)
        bounds = mapping.encode_bounds(specification.bounds)
        radii = [-RANDOM_START_RADIUS, RANDOM_START_RADIUS]
        default_bounds = np.add.outer(radii, mapping.encode_template())
        low, high = np.where(np.isfinite(bounds.T), bounds.T, default_bounds)
        rng = create_generator(self.random_state)
        restarts = rng.uniform(low, high, (self.n_restarts_optimizer, len(low)))
        objective = build_objective(data)
        return learning.run_user_optimizer(self.optimizer, mapping, bounds, objective, restarts)

    def _learn_vecchia_prior(
        self,
        specification: PriorSpecification,
        data: Dataset,
        n_neighbors: int,
        build_exact: learning.ExactObjectiveBuilder,
        build_vecchia: learning.VecchiaObjectiveBuilder,
        limits: Limits,
    ) -> learning.VecchiaSolution:
        """Learn the free parameters of `specification`, if any, under Vecchia's likelihood.

        Each row of `data` is conditioned on `n_neighbors` others. `build_exact` builds the exact
        likelihood of some rows, and `build_vecchia` Vecchia's on some conditioning sets. `limits`
        has the search's iteration and memory limits.
        """
        if not specification.free_names:
            prior = specification.template
            sample = data.take(np.arange(min(data.size, _DEFINITENESS_CHECK_ROWS)))
            build_exact(sample)(prior)  # raises an error for an indefinite kernel
            ordering = VecchiaOrdering(prior.kernel, data.X, n_neighbors).sort_max_min()
            return learning.VecchiaSolution(prior, ordering, ordering.build_conditioning_sets())
        sample = data.take(np.arange(min(data.size, _MAX_START_ROWS)))
        is_classifier = self.capabilities.target == "classes"
        start_generator = StartGenerator(specification, data, sample, is_classifier, data.size)
        search, starts = self._prepare_search(start_generator, limits)
        learner = learning.VecchiaLearner(search, data, n_neighbors, build_exact, build_vecchia)
        tol_factor = _LAPLACE_TOL_FACTOR if is_classifier else 1
        solution = learner.learn_prior(start_generator, starts, tol_factor)
        self._update_n_iter(solution.n_iter)
        return solution

    def _export_kernel(self, prior: Prior, known_noise: float) -> Kernel | SklearnKernel:
        """Return ``kernel_``: the kernel of `prior`, as one of scikit-learn's if the input was.

        The noise beyond `known_noise` then goes to its ``WhiteKernel``.
        """
        kernel = untabulate_kernel(prior.kernel).center_linear_terms(None)
        if not self._has_sklearn_kernel:
            return kernel
        return restore_sklearn_kernel(
            self._input_kernel,
            self.n_features_in_,
            kernel.get_learnable_params(),
            prior.noise - known_noise,
        )


def tabulate_fixed_terms(
    specification: PriorSpecification, data: Dataset, memory: int
) -> PriorSpecification:
    """Precompute the parameter-free sub-kernels of `specification` on `data`, in `memory` bytes."""
    template = specification.template
    kernel = tabulate_kernel(template.kernel, data.X, memory // (8 * data.size**2))
    return specification._replace(template=template._replace(kernel=kernel))
