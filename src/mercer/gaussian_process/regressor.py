"""Gaussian process regression."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags

from mercer.backends.arrays import Array, Input, Samples
from mercer.backends.dataset import Dataset
from mercer.base.context import FitContext
from mercer.base.parameters import (
    Capabilities,
    Seed,
    declare_parameters,
)
from mercer.base.prediction import dispatch_rowwise
from mercer.gaussian_process.regressor_base import BaseGaussianProcessRegressor
from mercer.gaussian_process.regressor_fit import TOLERANCE, fit_regressor
from mercer.gaussian_process.regressor_predictions import (
    predict_gradient,
    predict_posterior,
    predict_terms,
    sample_posterior,
)
from mercer.gaussian_process.regressor_updates import (
    build_theta_mapping,
    evaluate_likelihood,
    factor_covariance,
    fit_batch,
)


@declare_parameters
class GaussianProcessRegressor(BaseGaussianProcessRegressor, stored_as="GaussianProcessRegressor"):
    """Regression y = b + f(x) + ε, with f ~ GP(0, a·k) and ε ~ N(0, σ² / weight).

    a, σ² and the kernel's parameters maximize the marginal likelihood. Their starts and bounds
    follow the data, so units do not matter. A scale that is left unset is learned for each feature,
    under a prior that ties the features together until the data set them apart. Each term of a sum
    gets a weight. Several targets share the kernel.

    One of scikit-learn's kernels is the whole model, as it is there: a is 1, b is 0, and σ² is its
    ``WhiteKernel`` plus `alpha`. With neither, σ² is 1e-10, unless the data rule that out.

    Parameters
    ----------
    kernel : Kernel, str, callable or None, default="rbf"
        A kernel from `mercer.kernels` or `sklearn.gaussian_process.kernels`; one of scikit-learn's
        names; "precomputed"; or a function. None is scikit-learn's default kernel.
    noise : float, optional
        σ², in the squared units of y. By default it is learned, and the weights are relative.
    alpha : float or array of shape (n_samples,), optional
        A known noise variance, for all the rows or for each. It adds to `noise`, which is then not
        learned.
    normalize_y : bool, default=False
        Whether each target is first standardized. The parameters are then in those units.
    n_targets : int, optional
        The number of targets, for predictions before a fit.
    n_jobs : int, optional
        As in scikit-learn. A fit uses as many threads as BLAS is allowed.
    approximation : Vecchia, Nystroem, RandomFourierFeatures or IncompleteCholesky, optional
        By default nothing is approximated. Under the three low-rank ones, the parameters maximize
        the variational bound, the variance that is missed is added to the deviations, and the model
        keeps no training rows but its centers.
    amplitude : float, optional
        a. By default it is learned.
    fixed : "all" or list of str, default=()
        Parameters of the kernel to keep as they are, such as "length_scale" or "season__period".
    bounds : dict, optional
        The lower and upper bounds of some learned parameters, by the same names.
    fit_intercept : bool or "auto", default="auto"
        Whether b is estimated with f, under a flat prior, or is 0. "auto" estimates it, except
        under one of scikit-learn's kernels.
    max_iter : int, default=500
        A limit on the iterations of L-BFGS.
    optimizer : "fmin_l_bfgs_b", callable or None, default="fmin_l_bfgs_b"
        None learns nothing. A callable is as in scikit-learn.
    n_restarts_optimizer : int, default=0
        The number of random starts, besides those that are derived from the data.
    copy_X_train : bool, default=True
        As in scikit-learn. The model never shares the caller's rows.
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
    kernel_ : Kernel
        k, with its learned parameters. It is one of scikit-learn's if `kernel` is.
    amplitude_, noise_, intercept_ : float or ndarray of shape (n_targets,)
        a, σ² and b, in the units of y.
    log_marginal_likelihood_value_ : float
        log p(y | b), with linear terms taken about the middle of the data if b is estimated.
    X_train_, y_train_ : array
        The rows of an exact or Vecchia process.
    alpha_, L_ : ndarray
        As in scikit-learn, for an exact process on one of its kernels. Each use takes O(n³).
    theta_ : ndarray
        The logarithms of the learned parameters, as `log_marginal_likelihood` takes them.
    optimality_gap_ : float
        The relative residual of the linear system for the mean, in float64. Under `Vecchia`, a
        bound on that of every neighborhood, or the largest in neighborhoods that cover all rows.
    n_iter_ : int
        The iterations of L-BFGS.

    Examples
    --------
    >>> import numpy as np
    >>> from mercer import GaussianProcessRegressor
    >>> x = np.linspace(0, 10, 50)[:, None]
    >>> y = np.sin(x[:, 0]) + 0.1 * np.random.default_rng(0).normal(size=50)
    >>> mean, deviation = GaussianProcessRegressor().fit(x, y).predict([[1.5]], return_std=True)
    >>> mean.round(1), deviation.round(1)
    (array([1.]), array([0.1]))
    """

    capabilities = Capabilities(
        "numbers",
        on_dask=True,
        learns_kernel=True,
        predicts_std=True,
        max_exact_rows=5000,
        command_name="gp",
    )

    def _fit(self, data: Dataset, context: FitContext) -> None:
        gap = fit_regressor(self, data, context)
        self._check_convergence(gap, context.build_limits(TOLERANCE), 1, "or raise noise")

    @dispatch_rowwise
    def predict(
        self,
        X: Input,
        return_std: bool = False,
        return_cov: bool = False,
        *,
        with_noise: bool | None = None,
    ) -> Any:
        """Return the posterior mean, and on request the standard deviation or the covariance.

        With several targets, each result has those on its last axis. Before a fit, the results are
        those of the prior.

        Parameters
        ----------
        X : array-like
        return_std, return_cov : bool, default=False
            At most one of them may be true.
        with_noise : bool, optional
            Whether the variance is that of a new observation, or only that of f. By default it has
            the noise if that was learned, as with scikit-learn's ``WhiteKernel`` and ``alpha``.
        """
        return predict_posterior(self, X, return_std, return_cov, with_noise)

    def sample_y(self, X: Input, n_samples: int = 1, random_state: Seed = 0) -> Array:
        """Draw `n_samples` functions b + f from the posterior at `X`, seeded by `random_state`.

        The shape is (len(X), n_samples), or (len(X), n_targets, n_samples). Beyond 3,000 points,
        each is conditioned on some hundreds of others, close and distant, so that time and memory
        are linear. As in scikit-learn, a ``WhiteKernel`` adds its noise.
        """
        return sample_posterior(self, X, n_samples, random_state)

    @dispatch_rowwise
    def predict_gradient(self, X: Input, return_std: bool = False) -> Any:
        """Return the gradient of the mean at `X`, and with `return_std` that of the deviation too.

        Each has the shape (len(X), n_features), followed by the targets if there are several. The
        standard deviation is that of `predict`.
        """
        return predict_gradient(self, X, return_std)

    def predict_parts(self, X: Input, return_std: bool = False) -> dict[str, Any]:
        """Return the posterior mean at `X` of each term of the kernel's sum.

        The keys are the names of the terms, or their positions as in "term 0" if they have none,
        and "intercept". The means add up to `predict`. With `return_std`, each value is a pair of
        the mean and the standard deviation.
        """
        return predict_terms(self, X, return_std)

    def log_marginal_likelihood(
        self, theta: ArrayLike | None = None, eval_gradient: bool = False, clone_kernel: bool = True
    ) -> Any:
        """Return log p(y | b) at the parameters `theta`, and on request its gradient.

        Parameters
        ----------
        theta : array-like, optional
            Logarithms, in the order of ``theta_``, which for one of scikit-learn's kernels is
            ``kernel_.theta``. By default the result is ``log_marginal_likelihood_value_``.
        eval_gradient : bool, default=False
            Whether to return the gradient with respect to `theta` too.
        clone_kernel : bool, default=True
            As in scikit-learn. The fitted model never changes.
        """
        if theta is None:
            if eval_gradient:
                raise ValueError("Gradient can only be evaluated for theta!=None")
            return self.log_marginal_likelihood_value_
        value, gradient = evaluate_likelihood(self, theta, eval_gradient)
        return (value, gradient) if eval_gradient else value

    def partial_fit(self, X: Input, y: Input, sample_weight: Input | None = None) -> Self:
        """Condition the posterior on the further rows `X` and `y`. The first call fits.

        The parameters are learned again each time the rows double, until they rest on 1,000
        distinct samples, and whenever a batch contradicts them. Otherwise an exact process of n
        rows takes O(n²) for each new one. A new row's noise is ``noise_`` over its `sample_weight`.
        """
        fit_batch(self, X, y, sample_weight)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.target_tags.multi_output = True
        return tags

    def _recommend_approximation(self, has_few_features: bool) -> str:
        """Return a sentence that names the approximation for data too large for an exact fit."""
        nystroem = "approximation=Nystroem(n_components=1000)"
        if has_few_features:
            return (
                f"Pass approximation=Vecchia(), which suits few features; {nystroem} loses fine "
                "detail."
            )
        return f"Pass {nystroem}, which suits many features and samples that are not vectors."

    @property
    def theta_(self) -> Array:
        """The logarithms of the amplitude, noise and kernel parameters, where learned."""
        if not self._training:
            raise AttributeError("theta_ is set by fit.")
        return build_theta_mapping(self).encode_template()

    @property
    def X_train_(self) -> Samples:
        """The training samples of an exact or Vecchia process."""
        if "X" not in self._training:
            raise AttributeError("Only a fitted exact or Vecchia process has X_train_.")
        return self._training["X"]

    @property
    def y_train_(self) -> Array:
        """The targets of ``X_train_``, which are standardized if `normalize_y` is set."""
        record = self._training
        if "y" not in record:
            raise AttributeError("Only a fitted exact or Vecchia process has y_train_.")
        Y = record["y"] if self.normalize_y else record["y"] * record["scale"] + record["level"]
        return np.asarray(Y[:, 0] if Y.shape[1] == 1 else Y)

    @property
    def alpha_(self) -> Array:
        """A⁻¹(y − b), for the covariance A of ``y_train_``. Each access factors A again."""
        evidence = factor_covariance(self, "alpha_")
        coef = evidence.coef / evidence.prior.amplitude
        return coef[:, 0] if coef.shape[1] == 1 else coef

    @property
    def L_(self) -> Array:
        """The lower Cholesky factor of the covariance of ``y_train_``. Each access computes it."""
        evidence = factor_covariance(self, "L_")
        return np.asarray(np.sqrt(evidence.prior.amplitude) * evidence.factor.lower)
