"""Relevance vector machines."""

import functools
from dataclasses import KW_ONLY
from numbers import Real
from typing import Any, cast

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Index, Input, Samples
from mercer.backends.dataset import Dataset
from mercer.backends.runtime import costs
from mercer.backends.tiles.stored import SymmetricTiles
from mercer.base.context import FitContext
from mercer.base.duplicates.coordinates import (
    get_first_rows,
    group_equal_rows,
    project_features,
)
from mercer.base.duplicates.groups import Duplicates
from mercer.base.estimator import Classifier, Regressor
from mercer.base.kernel_estimator import KernelEstimator
from mercer.base.parameters import Capabilities, ClassWeight, Count, Positive, declare_parameters
from mercer.base.prediction import dispatch_rowwise
from mercer.base.space import Space
from mercer.gram.base import FactoredGram, Gram
from mercer.gram.lazy import LazyGram
from mercer.kernels.samples import to_canonical
from mercer.models.expansion import Model, Terms
from mercer.models.heads import normalize_ovr_log_odds
from mercer.solvers.limits import Limits
from mercer.solvers.relevance.likelihoods import (
    GaussianRelevanceLikelihood,
    LogisticRelevanceLikelihood,
)
from mercer.solvers.relevance.solve import SparseSolution, solve_sparse_bayes

_FAR_ACTIVATION = 0.1  # Σⱼ k(xⱼ, x)², over its minimum on the training rows: below it, x is far
_MIN_PRESENCE = 0.5  # a row that counts as less of an observation cannot be a relevance vector
_MEDIAN_QUANTILE = 0.500_314  # just above one half, where integer weights do not tie


@declare_parameters
class _RelevanceMachine(KernelEstimator):
    """f(x) = Σᵢ βᵢ k(xᵢ, x) + b, with βᵢ ~ N(0, 1/αᵢ) and the α that make the data most likely."""

    _: KW_ONLY
    tol: Positive = 1e-3
    max_iter: Count | None = None

    def _build_basis_space(self, data: Dataset, context: FitContext) -> Space:
        """Build the kernel and Gram matrix of `data`, with any linear term about the median row.

        The functions k(xᵢ, ·) depend on that origin, so it must follow an offset of the data.
        """
        kernel = self._build_kernel().resolve_params(data)
        if (
            not self._is_precomputed
            and kernel.center_linear_terms(to_canonical(data.first_row.X)).is_shifted()
        ):
            kernel = kernel.center_linear_terms(_compute_median_row(to_canonical(data.X), data.w))
        return self._build_space(data, context, False, kernel)

    def _build_problem(
        self, data: Dataset, context: FitContext
    ) -> tuple[Space, Gram, Duplicates, Index]:
        """Merge the duplicate rows of `data`, and find the candidate basis functions.

        Returns
        -------
        space : Space
        gram : Gram
            On the rows ``duplicates.rows``.
        duplicates : Duplicates
        candidates : ndarray
            The rows of `gram` that may become relevance vectors.
        """
        build_space = functools.partial(self._build_basis_space, context=context)
        is_classifier = self.capabilities.target == "classes"
        space, duplicates = self._build_space_with_duplicates(data, build_space, is_classifier)
        gram = space.gram.take(duplicates.rows)
        if (
            16 * gram.size**2 < context.memory
            and gram.entry_cost > costs.STORED_ENTRY_COST
            and not isinstance(gram, FactoredGram)
        ):
            gram = LazyGram(SymmetricTiles(gram.to_dense()), gram.diag())
        present = np.flatnonzero(duplicates.presence > _MIN_PRESENCE)
        distinct = get_first_rows(group_equal_rows(project_features(gram)[present]))
        return space, gram, duplicates, present[distinct]

    def _set_fitted_attributes(
        self,
        data: Dataset,
        space: Space,
        rows: Index,
        solutions: list[SparseSolution],
        limits: Limits,
    ) -> None:
        """Store `solutions`, one for each output, whose supports index the `rows` of `data`.

        `space` turns coefficients into a model, and `limits` holds the tolerance for the warning.
        """
        support = np.unique(np.concatenate([solution.support for solution in solutions]))
        coef = np.zeros((len(support), len(solutions)))
        alpha = np.full(coef.T.shape, np.inf)
        for output, solution in enumerate(solutions):
            indices = np.searchsorted(support, solution.support)
            coef[indices, output] = solution.posterior.coef
            alpha[output, indices] = solution.precisions / solution.noise
        self.intercept_ = np.array([solution.posterior.intercept for solution in solutions])
        terms = Terms(rows[support], np.arange(len(solutions)), coef)
        self.model_ = space.build_model([terms], self.intercept_.copy())
        self.support_ = data.source_indices[rows[support]]
        self.dual_coef_ = coef.T.copy()
        self.alpha_ = alpha
        n_iter = max(solution.n_iter for solution in solutions)
        gap = np.max([solution.gap for solution in solutions])
        self.n_iter_ = max(n_iter, 1)
        self._check_convergence(gap, limits, n_iter, "use a narrower kernel, or raise tol")


@declare_parameters
class RVR(Regressor, _RelevanceMachine, stored_as="RVR"):
    """y = Σᵢ βᵢ k(xᵢ, x) + b + ε, with βᵢ ~ N(0, 1/αᵢ): relevance vector regression (Tipping 2001).

    The α and the noise maximize the marginal likelihood, by the method of Tipping and Faul (2003).
    Most α become infinite, so the model keeps few rows, and there is no penalty to tune. The kernel
    need not be positive definite. A row's weight is its precision, and its copies add to that.

    Parameters
    ----------
    tol : float, default=1e-3
        It stops once no one change of an α would add this much to the log marginal likelihood.
    max_iter : int, optional
        A limit on those changes.
    approximation : Nystroem, RandomFourierFeatures or IncompleteCholesky, optional
        A low-rank stand-in for the kernel. By default nothing is approximated. An approximate model
        predicts from its centers.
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
    noise_ : float
        The variance of ε, for a row of typical weight.
    support_ : ndarray of shape (n_vectors,)
        The rows that are relevance vectors.
    dual_coef_, alpha_ : ndarray of shape (n_functions, n_vectors)
        The posterior mode of β, and α.
    intercept_ : ndarray of shape (n_functions,)
        b, whose prior is flat.
    kernel_ : Kernel
        The kernel, with its scale filled in, and any linear term taken about the median row.
    optimality_gap_ : float
        What `tol` bounds, taken in float64 over all the rows.
    n_iter_ : int
        The changes made.

    Examples
    --------
    >>> import numpy as np
    >>> from mercer import RVR
    >>> x = np.linspace(-10, 10, 100)[:, None]
    >>> y = np.sinc(x[:, 0] / np.pi) + np.random.default_rng(0).normal(0, 0.1, 100)
    >>> model = RVR(gamma=0.1).fit(x, y)
    >>> mean, deviation = model.predict([[0.0]], return_std=True)
    >>> len(model.support_) < 12, mean.round(1), deviation.round(1)
    (True, array([1.1]), array([0.1]))
    """

    capabilities = Capabilities(
        "number", predicts_std=True, max_exact_rows=10_000, command_name="rvr"
    )
    stored_state = {
        "_variance_factors": "spread",
        "_min_variance": "floor",
        "_far_field": "far field",
    }
    # The basis functions, the threshold on their summed squares, and the variance far from them.
    _far_field = cast(tuple[Model, float, float] | None, None)  # an annotation would be a parameter

    def _fit(self, data: Dataset, context: FitContext) -> None:
        """Fit the sparse Bayesian regression to `data`, with its predictive variance."""
        limits = context.build_limits(self.tol, self.max_iter)
        space, gram, duplicates, candidates = self._build_problem(data, context)
        y = data.y[duplicates.rows]
        w = duplicates.weights / duplicates.typical_weight
        n_observations = float(duplicates.counts @ duplicates.presence)
        likelihood = GaussianRelevanceLikelihood(gram, y, w, n_observations)
        solution = solve_sparse_bayes(gram, likelihood, candidates, limits)
        self._set_fitted_attributes(data, space, duplicates.rows, [solution], limits)
        self.noise_ = solution.noise
        # The posterior variance of f is that of the mean of y, plus the squares of these outputs.
        posterior = solution.posterior
        support_rows = duplicates.rows[solution.support]
        root = np.pad(posterior.inverse_factor * posterior.scales, ((0, 1), (0, 0)))
        root = np.sqrt(solution.noise) * root
        terms = Terms(support_rows, np.arange(len(root)), root.T)
        self._variance_factors: Model = space.build_model([terms], -root @ posterior.function_means)
        self._min_variance = solution.noise * (1 + 1 / w.sum())
        self._far_field = None
        diagonal = space.compute_diagonal()
        if len(support_rows) and np.ptp(diagonal) <= 1e-9 * diagonal[0]:  # a local kernel
            # Where its functions vanish, f reverts to b, and errs by as much as y varies about b.
            outputs = np.arange(len(support_rows))
            terms = Terms(support_rows, outputs, np.eye(len(outputs)))
            basis_functions = space.build_model([terms], np.zeros(len(outputs)))
            K = gram.compute_block(
                solution.support, np.flatnonzero(duplicates.presence > _MIN_PRESENCE)
            )
            threshold = _FAR_ACTIVATION * float(np.square(K).sum(axis=0).min())
            variance = np.average((y - posterior.intercept) ** 2, weights=w * duplicates.influence)
            self._far_field = basis_functions, max(threshold, 1e-300), float(variance)

    @dispatch_rowwise
    def predict(self, X: Input, return_std: bool = False) -> Any:
        """Return the posterior mean at `X` or, if `return_std`, that and a standard deviation.

        The deviation is that of a new target, noise included. Beyond the training rows, where a
        local kernel vanishes, it grows to that of y about b.
        """
        X = self._check_queries(X)
        mean = self.model_(X)[:, 0]
        if not return_std:
            return mean
        variance = self._min_variance + self._variance_factors(X, _sum_row_squares)
        if self._far_field is not None:
            basis_functions, threshold, far_variance = self._far_field
            activation = np.minimum(basis_functions(X, _sum_row_squares), threshold)
            variance += far_variance * (1 - activation / threshold)
        return mean, np.sqrt(variance)


@declare_parameters
class RVC(Classifier, _RelevanceMachine, stored_as="RVC"):
    """P(y | x) = σ(Σᵢ βᵢ k(xᵢ, x) + b), with βᵢ ~ N(0, 1/αᵢ): the relevance vector classifier.

    The α maximize Laplace's approximation of the marginal likelihood (Tipping and Faul 2003). Most
    become infinite, so the model keeps few rows, and there is no penalty to tune. With more than
    two classes, each is fitted against the rest. Only the ratios of the weights count, except in a
    table of counts, which has each class at most samples.

    Parameters
    ----------
    class_weight : dict or "balanced", optional
        A factor on the weights of each class's rows.
    tol : float, default=1e-3
        It stops once no one change of an α would add this much to the log marginal likelihood.
    max_iter : int, optional
        A limit on those changes.
    approximation : Nystroem, RandomFourierFeatures or IncompleteCholesky, optional
        A low-rank stand-in for the kernel. By default nothing is approximated. An approximate model
        predicts from its centers.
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
    classes_ : ndarray of shape (n_classes,)
        The labels.
    support_ : ndarray of shape (n_vectors,)
        The rows that are relevance vectors.
    dual_coef_, alpha_ : ndarray of shape (n_functions, n_vectors)
        The posterior mode of β, and α.
    intercept_ : ndarray of shape (n_functions,)
        b, whose prior is flat.
    kernel_ : Kernel
        The kernel, with its scale filled in, and any linear term taken about the median row.
    optimality_gap_ : float
        What `tol` bounds, in float64, over the rows that have not left the model five times.
    n_iter_ : int
        The changes made.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from mercer import RVC
    >>> X, y = make_moons(300, noise=0.2, random_state=0)
    >>> model = RVC().fit(X, y)
    >>> len(model.support_) < 12, model.predict_proba([[2.0, 0.0]]).round(1)
    (True, array([[0., 1.]]))
    """

    _: KW_ONLY
    class_weight: ClassWeight = None

    capabilities = Capabilities("classes", max_exact_rows=10_000, command_name="rvc")

    def _fit(self, data: Dataset, context: FitContext) -> None:
        """Fit sparse Bayesian logistic models to `data`: one, or one per class if over two."""
        limits = context.build_limits(self.tol, self.max_iter)
        space, gram, duplicates, candidates = self._build_problem(data, context)
        y = data.y[duplicates.rows]
        w = duplicates.weights / duplicates.typical_weight
        n_classes = len(self.classes_)
        positive_classes = [1] if n_classes == 2 else range(n_classes)
        solutions = []
        for positive_class in positive_classes:
            likelihood = LogisticRelevanceLikelihood(gram, y == positive_class, w)
            solutions.append(solve_sparse_bayes(gram, likelihood, candidates, limits))
        self._set_fitted_attributes(data, space, duplicates.rows, solutions, limits)

    @dispatch_rowwise
    def predict_log_proba(self, X: Input) -> Array:
        """Return the log probability of each class for `X`, of shape (n_samples, n_classes)."""
        return self._compute_outputs(X, normalize_ovr_log_odds)

    @dispatch_rowwise
    def predict_proba(self, X: Input) -> Array:
        """Return the probability of each class for `X`, of shape (n_samples, n_classes).

        With more than two classes, those of the one-against-rest models are rescaled to sum to 1.
        """
        return self._compute_outputs(X, lambda values: np.exp(normalize_ovr_log_odds(values)))


def _sum_row_squares(F: Array) -> Array:
    return np.asarray((F * F).sum(axis=1))


def _compute_median_row(X: Samples, w: Array) -> Samples:
    """Return one sample with the median of each numeric column of `X`, under the weights `w`.

    It is sparse if `X` is. Other columns keep the values of the first row.
    """
    if sparse.issparse(X):
        # A column that is mostly zeros has the median zero.
        nonzero_weights = np.bincount(X.indices, w.repeat(np.diff(X.indptr)))
        columns = np.flatnonzero(nonzero_weights > 0.4 * w.sum())
        medians = _compute_median_row(X[:, columns].toarray(), w)[0]
        return sparse.csr_array((medians, columns, [0, len(columns)]), (1, X.shape[1]))
    row = X[:1].copy()
    columns = np.flatnonzero([isinstance(value, Real) for value in row[0]])
    if len(columns):
        numbers = X[:, columns].astype(np.float64)
        row[0, columns] = np.quantile(
            numbers, _MEDIAN_QUANTILE, axis=0, weights=w, method="inverted_cdf"
        )
    return row
