"""Kernel ridge regression."""

from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin

from mercer.backends.arrays import Array, Input
from mercer.backends.dataset import Dataset
from mercer.base.context import FitContext
from mercer.base.estimator import Regressor
from mercer.base.parameters import Capabilities, NonNegative, NumericArray, declare_parameters
from mercer.linear_model.least_squares import LeastSquares
from mercer.linear_model.streaming import fit_batch, requires_approximation, reset_stream


@declare_parameters
class KernelRidge(MultiOutputMixin, Regressor, LeastSquares, stored_as="KernelRidge"):
    """min Σᵢ wᵢ (yᵢ − f(xᵢ) − b)² + α‖f‖².

    Small problems are solved by Cholesky. Large ones are solved by preconditioned conjugate
    gradients, which need no n × n matrix. With an approximation, `partial_fit` takes a stream.

    Parameters
    ----------
    alpha : float or array of shape (n_targets,), default=1.0
        α.
    fit_intercept : bool, default=False
        Whether b is fitted, without a penalty. Otherwise it is 0.
    kernel_params : dict, optional
        gamma, degree and coef0 for a kernel given by name, or keyword arguments for a callable.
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
    dual_coef_ : ndarray of shape (n_samples,) or (n_samples, n_outputs)
        β in f = Σᵢ βᵢ k(xᵢ, ·).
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
    >>> from mercer import KernelRidge
    >>> x = np.linspace(0, 6, 60)[:, None]
    >>> KernelRidge(alpha=0.01).fit(x, np.sin(x[:, 0])).predict([[1.5], [4.7]]).round(1)
    array([ 1., -1.])
    """

    alpha: NonNegative | NumericArray = 1.0
    _: KW_ONLY
    fit_intercept: bool = False
    kernel_params: dict[str, Any] | None = None

    capabilities = Capabilities("numbers", on_dask=True, penalty="alpha", command_name="ridge")
    stored_state = {"_stream": "stream"}

    def _get_penalties(self, n_targets: int) -> tuple[Array, bool]:
        """Validate `alpha`, and return it for each of `n_targets` targets, with `fit_intercept`."""
        alpha = np.asarray(self.alpha, np.float64).ravel()
        if len(alpha) not in (1, n_targets):
            raise ValueError(f"alpha has {len(alpha)} values, but y has {n_targets} targets.")
        if not (np.isfinite(alpha) & (alpha >= 0)).all():
            raise ValueError(f"alpha must be finite and non-negative; got {self.alpha!r}.")
        return np.broadcast_to(alpha, n_targets), self.fit_intercept

    def _fit(self, data: Dataset, context: FitContext) -> None:
        """Solve the ridge regression on `data`, and reset the state of `partial_fit`."""
        alpha = self._get_penalties(data.first_row.y.size)[0]
        space = self._build_space(data, context, centered=self.fit_intercept)
        self._solve_least_squares(data, space, alpha, self.fit_intercept, context)
        reset_stream(self, data, space, context)

    @requires_approximation
    def partial_fit(self, X: Input, y: Input, sample_weight: Input | None = None) -> Self:
        """Update the fit with the batch `X`, `y`, in constant memory. It needs ``approximation``.

        The first rows set the features and the kernel's scale. Those are replaced if the first
        1,000 distinct samples show that they do not represent the data. The model is that of one
        fit of all the rows on its features.
        """
        return fit_batch(self, X, y, sample_weight)
