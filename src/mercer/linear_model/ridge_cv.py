"""Kernel ridge regression, tuned by exact leave-one-out."""

import functools
from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from sklearn.base import MultiOutputMixin

from mercer.backends.arrays import Array
from mercer.backends.dataset import Dataset
from mercer.base.context import FitContext
from mercer.base.duplicates.groups import Duplicates
from mercer.base.duplicates.sites import PooledDataset, pool_replicates
from mercer.base.estimator import Regressor
from mercer.base.kernel_estimator import KernelList
from mercer.base.parameters import Capabilities, NumericArray, declare_parameters
from mercer.base.space import Space, depends_on_origin
from mercer.kernels.base import Kernel
from mercer.linear_model.least_squares import LeastSquares, RidgeLeaveOneOut, check_positive_values

_RELATIVE_ALPHAS = np.logspace(-7, 3, 21)  # the default grid, in units of the kernel's scale


@declare_parameters
class KernelRidgeCV(MultiOutputMixin, Regressor, LeastSquares, stored_as="KernelRidgeCV"):
    """`KernelRidge` with the kernel and the α that minimize Σᵢ wᵢ (yᵢ − f₋ᵢ(xᵢ))².

    f₋ᵢ is the fit without row i and its copies. All of them, at every α, come from one
    eigendecomposition for each kernel, which takes O(n³) time and O(n²) memory, or O(nm²) and O(m²)
    with an approximation.

    Parameters
    ----------
    alphas : array-like, optional
        The penalties. By default 21, from 1e-7 to 1e3 times the mean of k(x, x) and the typical
        weight.
    kernels : list of Kernel or str, optional
        Kernels to choose among, in place of `kernel`.
    alpha_per_target : bool, default=False
        Whether each column of y gets its own α. They share the kernel.
    fit_intercept : bool, default=True
        Whether b is fitted, without a penalty.
    store_cv_results : bool, default=False
        Whether to keep `cv_results_`.
    tol : float, default=1e-7
        A bound on the relative error of β.
    max_iter : int, optional
        A limit on the iterations of conjugate gradients.
    approximation : Nystroem, RandomFourierFeatures or IncompleteCholesky, optional
        A low-rank stand-in for the kernel. By default nothing is approximated. An approximate model
        keeps no training rows but its centers, and no coefficient for each row.
    kernel : Kernel, str or callable, default="rbf"
        A kernel from `mercer.kernels`; one of scikit-learn's names; "precomputed"; or a function
        ``f(X, Y)`` that returns a matrix.
    gamma : float, array of shape (n_features,), "scale" or "auto", default="scale"
        For a kernel given by name. For "rbf", "scale" is 1 / Σⱼ var(Xⱼ); "auto" is 1 / n_features.
    degree : float, default=3
        The degree of "poly".
    coef0 : float, default=1
        The constant in "poly" and "sigmoid".
    cache_size : float or "auto", default="auto"
        Megabytes that a fit may hold in kernel values; "auto" is a quarter of the free memory.
    device : str, default="cpu"
        "cuda" or "cuda:N" runs vector kernels on a GPU, through PyTorch. Where that GPU is missing,
        a fitted model predicts on the processor.
    verbose : bool, default=False
        Whether to show a progress bar.
    random_state : int, RandomState or None, default=None
        A seed, used only where the answer is random.

    Attributes
    ----------
    alpha_ : float or ndarray of shape (n_targets,)
        The chosen penalty.
    best_score_ : float
        Minus the mean squared leave-one-out error at the choice.
    loo_errors_ : ndarray of shape (n_kernels, n_alphas, n_targets)
        The mean squared leave-one-out errors.
    cv_results_ : ndarray of shape (n_samples, n_alphas, n_targets)
        yᵢ − f₋ᵢ(xᵢ) with the chosen kernel, for the rows that have weight.
    dual_coef_ : ndarray of shape (n_samples,) or (n_samples, n_outputs)
        β in f = Σᵢ βᵢ k(xᵢ, ·). If most samples repeat, the first row of each holds their sum.
    intercept_ : float or ndarray of shape (n_outputs,)
        b.
    X_fit_ : array or sparse matrix
        The training samples.
    kernel_ : Kernel
        The kernel, with its scale filled in.
    optimality_gap_ : float
        The relative residual of the linear system, in float64.
    n_iter_ : int
        The iterations taken; 1 for a direct solve.

    Examples
    --------
    >>> import numpy as np
    >>> from mercer import KernelRidgeCV
    >>> x = np.linspace(0, 6, 60)[:, None]
    >>> y = np.sin(x[:, 0]) + np.random.default_rng(0).normal(0, 0.1, 60)
    >>> model = KernelRidgeCV([0.1, 100], kernels=["linear", "rbf"]).fit(x, y)
    >>> print(type(model.kernel_).__name__, model.alpha_)
    RBF 0.1
    """

    alphas: NumericArray | None = None
    _: KW_ONLY
    kernels: KernelList | None = None
    alpha_per_target: bool = False
    fit_intercept: bool = True
    store_cv_results: bool = False

    capabilities = Capabilities("numbers", 2, max_exact_rows=5000, command_name="ridgecv")

    @property
    def _input_kernel(self) -> Any:
        """The kernel, or its name, that decides whether X holds numbers, strings or graphs."""
        return self.kernels[0] if self.kernels else self.kernel

    def _has_tunable_bandwidth(self) -> bool:
        """Return whether a search may vary the scale of `kernel`, which `kernels` overrides."""
        return super()._has_tunable_bandwidth() and not self.kernels

    def _fit(self, data: Dataset, context: FitContext) -> None:
        """Choose the kernel and α with the least leave-one-out error on `data`, and refit."""
        kernels = self._build_candidate_kernels()
        loo_errors = []
        best = None
        for kernel in kernels:
            build_space = functools.partial(
                self._build_space, context=context, centered=self.fit_intercept, kernel=kernel
            )
            space, duplicates = self._build_space_with_duplicates(data, build_space)
            leave_one_out = RidgeLeaveOneOut(
                space.examples, duplicates, self.fit_intercept, context.memory
            )
            alphas = self._resolve_alphas(data, space, duplicates)
            residuals, errors = leave_one_out.compute_errors(alphas)
            del leave_one_out  # its eigenvectors take n² numbers
            index = errors.argmin(axis=0) if self.alpha_per_target else errors.mean(axis=1).argmin()
            score = -float(errors[index, np.arange(errors.shape[1])].mean())
            if best is None or score > self.best_score_:
                best = (space, self.kernel_, self.approximation_)
                self.best_score_ = score
                self.alpha_ = alphas[index]
                if self.store_cv_results:
                    self.cv_results_ = residuals[duplicates.group]
            loo_errors.append(errors)
            context.report(len(loo_errors) / (len(kernels) + 0.2))  # 0.2 for the final solve
        assert best is not None
        space, self.kernel_, self.approximation_ = best
        self.loo_errors_ = np.array(loo_errors)
        # Many equal samples make the Gram matrix large, and singular at a small penalty.
        must_pool = self.approximation is None and 2 * duplicates.n_sites < data.size
        if must_pool and isinstance(sites := pool_replicates(data), PooledDataset):
            data = data.take(sites.first_rows).replace(y=sites.y, w=sites.w)
            space = self._build_space(data, context, self.fit_intercept, self.kernel_)
        self._solve_least_squares(data, space, self.alpha_, self.fit_intercept, context)

    def _resolve_alphas(self, data: Dataset, space: Space, duplicates: Duplicates) -> Array:
        """Return `alphas` or, by default, a grid on the scale of the kernel and the weights.

        `space` holds the kernel and its Gram matrix on `data`, and `duplicates` groups the equal
        rows.
        """
        if self.alphas is not None:
            return check_positive_values(self.alphas, "alphas")
        weights = duplicates.limit_site_weights(data.w)
        weights = weights / weights.sum()
        kernel_scale = float(weights @ np.abs(space.compute_diagonal()))
        if self.fit_intercept and depends_on_origin(space.kernel, data):
            # k(x, x) depends on the origin, which the intercept absorbs.
            kernel_scale = float(weights @ (space.gram.diag() - space.gram @ weights))
        unit = (kernel_scale if kernel_scale > 0 else 1) * duplicates.typical_weight
        return np.asarray(unit * _RELATIVE_ALPHAS)

    def _build_candidate_kernels(self) -> list[Kernel]:
        """Build each of `kernels`, or else `kernel`. Raise ValueError if the two conflict."""
        if self.kernels is None:
            return [self._build_kernel()]
        if not self.kernels or repr(self.kernel) != "'rbf'" or "precomputed" in self.kernels:
            raise ValueError(
                "kernels must list one kernel or more, none 'precomputed', with kernel left unset; "
                f"got kernels={self.kernels!r} and kernel={self.kernel!r}."
            )
        return [self._build_kernel(kernel) for kernel in self.kernels]
