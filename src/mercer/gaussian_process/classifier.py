"""Gaussian process classification, by Laplace's approximation."""

import functools
import itertools
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from mercer.backends.arrays import Array, Input, Samples
from mercer.backends.dataset import Dataset
from mercer.base.context import FitContext, SharedWork, open_fit_context
from mercer.base.estimator import Classifier
from mercer.base.parameters import Capabilities, Count, Integer, declare_parameters
from mercer.base.prediction import dispatch_rowwise
from mercer.gaussian_process.base import GaussianProcess, tabulate_fixed_terms
from mercer.gaussian_process.laplace import (
    LaplaceEvidence,
    LaplaceSolver,
    VecchiaLaplaceEvidence,
    compute_expected_log_odds,
)
from mercer.gaussian_process.local_posterior import LocalPosterior
from mercer.gaussian_process.observations import merge_labels, shuffle_dense_rows
from mercer.gaussian_process.posterior import Posterior
from mercer.gaussian_process.prior import Objective, ObjectiveWithInformation
from mercer.gaussian_process.starts import StartGenerator
from mercer.gaussian_process.theta import ThetaMapping
from mercer.gaussian_process.training_record import (
    TrainingRecord,
    build_record,
    restore_prior,
    restore_rows,
)
from mercer.gaussian_process.vecchia import Vecchia
from mercer.gaussian_process.vecchia_likelihood import ConditioningSets, VecchiaOrdering
from mercer.kernels.base import Kernel
from mercer.kernels.samples import to_canonical
from mercer.models.heads import Vote, normalize_ovr_log_odds
from mercer.solvers.limits import Limits

if TYPE_CHECKING:
    from sklearn.gaussian_process.kernels import Kernel as SklearnKernel

_LABEL_MAGNITUDE = 2.0  # labels are coded as ± this, which sets the initial amplitude of f
_EXACT_TOL = 1e-8  # on the log-odds at the final mode
_VECCHIA_TOL = 1e-4  # on the probabilities at the final mode
_BATCH_ROWS = 2**14  # whose probabilities are integrated at once
_POSTERIOR_MATRICES = 0.6  # the n × n matrices that one fitted problem keeps: a padded triangle


class _BinaryFit(NamedTuple):
    """The summary of one binary problem. `gap` and `n_iter` refer to the search for its mode."""

    kernel: Kernel | SklearnKernel
    log_likelihood: float
    gap: float
    n_iter: int


def _has_probabilities(model: GaussianProcessClassifier) -> bool:
    """Return whether `model` has probabilities, which "one_vs_one" lacks beyond two classes."""
    return model.multi_class == "one_vs_rest" or len(getattr(model, "classes_", ())) <= 2


@declare_parameters
class GaussianProcessClassifier(Classifier, GaussianProcess, stored_as="GaussianProcessClassifier"):
    """P(second class | x) = logistic(b + f(x)), with f ~ GP(0, a·k), by Laplace's approximation.

    a and the kernel's parameters maximize the approximate marginal likelihood, from starts that
    follow the data, as in `GaussianProcessRegressor`. A scikit-learn kernel is the whole model: a
    is 1 and b is 0. More than two classes make several such problems, each with its own parameters.

    Parameters
    ----------
    kernel : Kernel, str, callable or None, default="rbf"
        A kernel from `mercer.kernels` or `sklearn.gaussian_process.kernels`; one of scikit-learn's
        names; "precomputed"; or a function. None is scikit-learn's default kernel.
    multi_class : {"one_vs_rest", "one_vs_one"}, default="one_vs_rest"
        How several classes are split into binary problems. "one_vs_one" gives no probabilities.
    max_iter_predict : int, default=100
        A limit on the Newton steps to the mode.
    warm_start : bool, default=False
        As in scikit-learn. Each search for a mode starts from the last one in any case.
    n_jobs : int, optional
        As in scikit-learn. A fit uses as many threads as BLAS is allowed.
    approximation : Vecchia, optional
        By default nothing is approximated.
    amplitude : float, optional
        a. By default it is learned.
    fixed : "all" or list of str, default=()
        Parameters of the kernel to keep as they are, such as "length_scale" or "season__period".
    bounds : dict, optional
        The lower and upper bounds of some learned parameters, by the same names.
    fit_intercept : bool or "auto", default="auto"
        Whether b is estimated (flat prior) or is 0. "auto" is False for a scikit-learn kernel.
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
    classes_ : ndarray of shape (n_classes,)
    n_classes_ : int
    kernel_ : Kernel
        The learned k; for several problems, a tuple or scikit-learn's ``CompoundKernel``.
    amplitude_, intercept_ : ndarray of shape (n_problems,)
        a and b.
    log_marginal_likelihood_value_ : float
        The mean over the problems. An estimated b is integrated out.
    theta_ : ndarray
        The logarithms of the learned parameters, as `log_marginal_likelihood` takes them.
    optimality_gap_ : float
        The largest change in a probability by the last Newton step, in float64.
    n_iter_ : int
        The largest number of L-BFGS iterations in any problem.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from mercer import GaussianProcessClassifier
    >>> X, y = make_moons(200, noise=0.2, random_state=0)
    >>> GaussianProcessClassifier().fit(X, y).predict([[0.0, 1.0], [1.0, -0.5]])
    array([0, 1])
    """

    _: KW_ONLY
    multi_class: Literal["one_vs_rest", "one_vs_one"] = "one_vs_rest"
    max_iter_predict: Count = 100
    warm_start: bool = False
    n_jobs: Integer | None = None

    capabilities = Capabilities(
        "classes", learns_kernel=True, max_exact_rows=3000, command_name="gpclassifier"
    )
    stored_state = {"_posteriors": "posteriors", "_training": "training"}

    def _build_default_kernel(self) -> SklearnKernel:
        """Return scikit-learn's default kernel for classification, for ``kernel=None``."""
        from sklearn.gaussian_process import kernels

        return kernels.ConstantKernel(1.0, "fixed") * kernels.RBF(1.0, "fixed")

    def _get_fitted_kernel(self) -> Kernel:
        """Return the first binary problem's learned kernel, as one of Mercer's."""
        return self._training[0]["kernel"]

    def _recommend_approximation(self, has_few_features: bool) -> str:
        """Return a sentence that names the approximation for data too large for an exact fit."""
        if has_few_features:
            return "Pass approximation=Vecchia(), which suits few features."
        return "Use KernelLogisticRegression(approximation=Nystroem()), which suits these samples."

    def _fit(self, data: Dataset, context: FitContext) -> None:
        if not isinstance(self.approximation, Vecchia | None):
            raise ValueError(
                "GaussianProcessClassifier takes only approximation=Vecchia(); got "
                f"{self.approximation!r}. For a low-rank approximation, use "
                "KernelLogisticRegression, which finds the same posterior mode."
            )
        limits = context.build_limits(1e-3, self.max_iter)
        is_fixed = self.optimizer is None or (self.amplitude is not None and self.fixed == "all")
        data = merge_labels(data, learns_prior=not (is_fixed or self._has_sklearn_kernel))
        problems = self._split_binary_problems(
            data.take(np.arange(data.size)).transform(to_canonical)
        )
        sizes = np.array([problem.size for problem in problems], float)
        n_matrices = 2 + np.square(sizes / sizes.max()).sum() * _POSTERIOR_MATRICES
        n_neighbors = self._choose_n_neighbors(problems[sizes.argmax()], n_matrices, limits.memory)
        self.n_iter_ = 1
        self.n_classes_ = len(self.classes_)
        self._posteriors: list[Posterior | LocalPosterior] = []
        self._training: list[TrainingRecord] = []
        fits = [self._fit_binary(problem, n_neighbors, limits) for problem in problems]
        kernels, log_likelihoods, gaps, n_iters = zip(*fits, strict=True)
        self.kernel_: Any = kernels[0] if self.n_classes_ == 2 else kernels
        if self.n_classes_ > 2 and self._has_sklearn_kernel:
            from sklearn.gaussian_process.kernels import CompoundKernel

            self.kernel_ = CompoundKernel(list(kernels))
        self.approximation_ = Vecchia(n_neighbors) if n_neighbors else None
        self.amplitude_ = np.array([record["amplitude"] for record in self._training])
        self.intercept_ = np.array([posterior.intercept[0] for posterior in self._posteriors])
        self.log_marginal_likelihood_value_ = float(np.mean(log_likelihoods))
        hint = f"or raise max_iter_predict={self.max_iter_predict} ({max(n_iters)} steps were used)"
        self._check_convergence(max(gaps), context.build_limits(limits.tol), 1, hint)

    def _split_binary_problems(self, data: Dataset) -> list[Dataset]:
        """Return the binary problems of `data`. The sign of each target is its class."""

        def encode_labels(rows: Dataset, positive_class: int) -> Dataset:
            is_positive = rows.y == positive_class
            return rows.replace(y=np.where(is_positive, _LABEL_MAGNITUDE, -_LABEL_MAGNITUDE))

        n_classes = len(self.classes_)
        if n_classes == 2:
            return [encode_labels(data, 1)]
        if self.multi_class == "one_vs_rest":
            return [encode_labels(data, label) for label in range(n_classes)]
        return [
            encode_labels(data.take(np.flatnonzero(np.isin(data.y, pair))), pair[1])
            for pair in itertools.combinations(range(n_classes), 2)
        ]

    def _fit_binary(self, data: Dataset, n_neighbors: int, limits: Limits) -> _BinaryFit:
        """Fit the binary problem `data`, exactly if `n_neighbors` is 0, and store its posterior."""
        data = shuffle_dense_rows(data) if n_neighbors else data
        specification = self._specify_prior(data, data, 0.0)
        solver = LaplaceSolver(data, self.max_iter_predict)
        metric_kernel = None
        evidence: LaplaceEvidence | VecchiaLaplaceEvidence

        def build_exact(rows: Dataset) -> ObjectiveWithInformation:
            rows_solver = solver if rows is data else LaplaceSolver(rows, self.max_iter_predict)
            return rows_solver.solve_exact

        def build_vecchia(sets: ConditioningSets) -> ObjectiveWithInformation:
            return functools.partial(solver.solve_vecchia, sets=sets, memory=limits.memory)

        if n_neighbors:
            prior, ordering, sets, _ = self._learn_vecchia_prior(
                specification, data, n_neighbors, build_exact, build_vecchia, limits
            )
            metric_kernel = ordering.kernel
            del ordering  # frees its tree before the posterior builds one
            evidence = solver.solve_vecchia(prior, sets, limits.memory, _VECCHIA_TOL)
        else:
            spare_memory = limits.memory - 24 * data.size**2
            specification = tabulate_fixed_terms(specification, data, spare_memory)
            prior = specification.template
            if specification.free_names:
                start_generator = StartGenerator(specification, data, data, is_classification=True)
                prior = self._learn_exact_prior(
                    specification, start_generator, data, build_exact, limits
                )
            evidence = solver.solve_exact(prior, _EXACT_TOL)
        self._posteriors.append(evidence.build_posterior())
        diagonal = None
        if self._is_precomputed:  # new samples are assumed to share a constant k(x, x)
            values = data.X.matrix.diagonal()
            diagonal = float(values[0]) if np.ptp(values) <= 1e-9 * values[0] else None
        stored_rows = None if self._is_precomputed else data
        record = build_record(prior, stored_rows, specification.free_names)
        self._training.append(record | {"metric": metric_kernel, "diagonal": diagonal})
        kernel = self._export_kernel(prior, 0.0)
        return _BinaryFit(kernel, evidence.value, evidence.gap, evidence.n_iter)

    def _build_theta_mappings(self) -> list[ThetaMapping]:
        """Return the map from θ to priors for each binary problem."""
        sklearn_kernels = [None] * len(self._training)
        if self._has_sklearn_kernel:
            sklearn_kernels = [self.kernel_] if self.n_classes_ == 2 else self.kernel_.kernels
        return [
            ThetaMapping(restore_prior(record), record["names"], kernel, self.n_features_in_)
            for record, kernel in zip(self._training, sklearn_kernels, strict=True)
        ]

    @property
    def theta_(self) -> Array:
        """The logs of the learned amplitude and kernel parameters of each binary problem."""
        mappings = self._build_theta_mappings()
        return np.concatenate([mapping.encode_template() for mapping in mappings])

    def _restore_objective(self, record: TrainingRecord, memory: int) -> Objective:
        """Return the likelihood of the binary problem in `record`, within `memory` bytes."""
        data = restore_rows(record)
        solver = LaplaceSolver(data, self.max_iter_predict)
        if not self.approximation_:
            return functools.partial(solver.solve_exact, tol=_EXACT_TOL)
        assert record["metric"] is not None
        ordering = VecchiaOrdering(record["metric"], data.X, self.approximation_.n_neighbors)
        sets = ordering.sort_max_min().build_conditioning_sets()
        return functools.partial(solver.solve_vecchia, sets=sets, memory=memory, tol=_VECCHIA_TOL)

    def log_marginal_likelihood(
        self, theta: ArrayLike | None = None, eval_gradient: bool = False, clone_kernel: bool = True
    ) -> Any:
        """Return the approximate log p(y) at the parameters `theta`, and on request its gradient.

        Parameters
        ----------
        theta : array-like, optional
            Logarithms as in ``theta_`` (the default), or one problem's, which all then share.
        eval_gradient : bool, default=False
            Whether to return the gradient with respect to `theta` too.
        clone_kernel : bool, default=True
            As in scikit-learn. The fitted model never changes.
        """
        check_is_fitted(self)
        if theta is None:
            if eval_gradient:
                raise ValueError("Gradient can only be evaluated for theta!=None")
            return self.log_marginal_likelihood_value_
        mappings = self._build_theta_mappings()
        n_problems = len(mappings)
        theta = np.asarray(theta, np.float64)
        is_per_problem = n_problems > 1 and theta.shape == self.theta_.shape
        vectors = np.split(theta, n_problems) if is_per_problem else [theta] * n_problems
        results = []
        with open_fit_context(self, SharedWork()) as context:
            for mapping, vector, record in zip(mappings, vectors, self._training, strict=True):
                objective = self._restore_objective(record, context.memory)
                results.append(mapping.evaluate_likelihood(vector, objective, eval_gradient))
        values, gradients = zip(*results, strict=True)
        if not eval_gradient:
            return float(np.mean(values))
        gradient = np.concatenate(gradients) if is_per_problem else np.sum(gradients, axis=0)
        return float(np.mean(values)), gradient / n_problems

    def _lacks_variance(self) -> bool:
        """Return whether k(x, x) is unknown for new samples, under a precomputed kernel."""
        return self._is_precomputed and self._training[0]["diagonal"] is None

    def _check_has_variance(self) -> None:
        """Raise ValueError if k(x, x) is unknown for new samples, under a precomputed kernel."""
        if self._lacks_variance():
            raise ValueError(
                "Probabilities need k(x, x) for new samples, which kernel='precomputed' gives only "
                "if its diagonal is constant. Pass the kernel as an object or a function."
            )

    def _predict_latent(self, X: Samples) -> tuple[Array, Array]:
        """Return the mean and the variance of b + f at `X`, with a column for each problem."""
        self._check_has_variance()
        diagonal = self._training[0]["diagonal"] if self._is_precomputed else None
        moments = (
            posterior.predict_moments(X, diagonal)
            if isinstance(posterior, Posterior)
            else posterior.predict_moments(X)
            for posterior in self._posteriors
        )
        means, variances = zip(*moments, strict=True)
        white_noise = [record["noise"] for record in self._training]
        return np.hstack(means), np.column_stack(variances) * self.amplitude_ + white_noise

    def _predict_log_odds(self, X: Input) -> Array:
        """Return each problem's log-odds at `X`, or its latent mean if the variance is unknown."""
        queries = self._check_queries(X)
        if self._lacks_variance():
            return np.hstack([posterior.predict_mean(queries) for posterior in self._posteriors])
        batches = (queries[i : i + _BATCH_ROWS] for i in range(0, queries.shape[0], _BATCH_ROWS))
        return np.concatenate(
            [compute_expected_log_odds(*self._predict_latent(batch)) for batch in batches]
        )

    @dispatch_rowwise
    def latent_mean_and_variance(self, X: Input) -> tuple[Array, Array]:
        """Return the posterior mean and variance of b + f at `X` for each binary problem."""
        mean, variance = self._predict_latent(self._check_queries(X))
        return (mean[:, 0], variance[:, 0]) if self.n_classes_ == 2 else (mean, variance)

    @dispatch_rowwise
    def decision_function(self, X: Input) -> Array:
        """Return each class's log-odds at `X` (of two, the second's), or "one_vs_one" votes."""
        scores = self._predict_log_odds(X)
        if _has_probabilities(self):
            return scores[:, 0] if self.n_classes_ == 2 else scores
        return Vote(self.n_classes_).compute_scores(0.5 - special.expit(scores))

    @dispatch_rowwise
    def predict(self, X: Input) -> Array:
        """Return the most probable class of each row of `X`."""
        check_is_fitted(self)
        if self.n_classes_ == 2:  # the variance does not change the sign of the log-odds
            mean = self._posteriors[0].predict_mean(self._check_queries(X))
            return np.asarray(self.classes_.take(mean[:, 0] > 0))
        return np.asarray(self.classes_.take(self.decision_function(X).argmax(axis=1)))

    @available_if(_has_probabilities)  # type: ignore[untyped-decorator]
    @dispatch_rowwise
    def predict_proba(self, X: Input) -> Array:
        """Return the probability of each class at `X`, averaged over the posterior of f."""
        scores = self._predict_log_odds(X)
        self._check_has_variance()
        return np.exp(normalize_ovr_log_odds(scores))
