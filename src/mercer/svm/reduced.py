"""The reduced-set method: a fitted kernel expansion, approximated on fewer points."""

import copy
from typing import Annotated

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.utils import Tags, get_tags

from mercer.backends.arrays import Array, Index, Input
from mercer.backends.dataset import Dataset
from mercer.backends.runtime.device import use_device
from mercer.backends.runtime.memory import check_memory
from mercer.base.context import FitContext
from mercer.base.delegation import DelegatingEstimator
from mercer.base.kernel_estimator import KernelEstimator
from mercer.base.parameters import Count, declare_parameters
from mercer.base.space import build_exact_gram
from mercer.base.validation import read_dataset
from mercer.gram.base import Gram
from mercer.kernels.base import Kernel
from mercer.kernels.samples import to_canonical
from mercer.linalg.cholesky import solve_with_root
from mercer.linalg.pivoted_cholesky import PivotedCholesky
from mercer.linalg.products import sum_over_rows
from mercer.linalg.qr import compute_triangular_root
from mercer.models.expansion import Expansion, Terms
from mercer.solvers.linear.forward_selection import select_columns_greedily
from mercer.svm.base import get_support_vectors

# Forward selection chooses among this many candidates for each vector, and at least the minimum.
_CANDIDATES_PER_VECTOR = 3
_MIN_CANDIDATES = 500
_SAMPLES_PER_CANDIDATE = 8  # support vectors among which pivoting chooses the candidates


@declare_parameters
class ReducedSet(DelegatingEstimator, stored_as="ReducedSet"):
    """min Σᵢ vᵢ (f(xᵢ) − Σⱼ βⱼ k(zⱼ, xᵢ) − b)² over at most m points z: a sparse copy of f.

    The estimator is fitted first. The points are then chosen greedily among its support vectors,
    or all the rows if it has none, and their weights are refitted to its outputs on the training
    rows. For a classifier, vᵢ favors rows near the boundary. Prediction takes time in proportion
    to m.

    Parameters
    ----------
    estimator : estimator
        Any Mercer estimator that predicts with a kernel expansion.
    n_vectors : int, default=100
        m.

    Attributes
    ----------
    estimator_ : estimator
        The full fit.
    support_ : ndarray of shape (m,)
        The rows of X that are kept. Linear and short polynomial models need none.
    support_vectors_ : array or sparse matrix of shape (m, n_features)
        ``X[support_]``.
    dual_coef_ : ndarray of shape (n_outputs, m)
        β.
    intercept_ : ndarray of shape (n_outputs,)
        b.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from mercer import SVC, ReducedSet
    >>> X, y = make_moons(100, noise=0.1, random_state=0)
    >>> model = ReducedSet(SVC(), n_vectors=5).fit(X, y)
    >>> len(model.estimator_.support_) > 20, len(model.support_)
    (True, 5)
    >>> model.predict([[0.0, 1.0], [1.0, -0.5]])
    array([0, 1])
    """

    estimator: Annotated[KernelEstimator, KernelEstimator]
    n_vectors: Count = 100

    def __sklearn_tags__(self) -> Tags:
        tags = copy.deepcopy(get_tags(self.estimator))
        tags.transformer_tags = None
        return tags

    def _get_template(self) -> KernelEstimator:
        """Return the unfitted `estimator`, whose prediction methods this one offers."""
        return self.estimator

    def _read_dataset(self, X: Input, y: Input | None, sample_weight: Input | None) -> Dataset:
        """Validate `X` and `sample_weight` as `estimator` does. Its own fit validates `y`."""
        if "approximation" not in self.estimator.get_params(deep=False):
            raise ValueError(
                f"estimator must fit an expansion over its training rows; got {self.estimator!r}."
            )
        return read_dataset(clone(self.estimator), X, None, sample_weight, "none")

    def _fit(self, data: Dataset, context: FitContext) -> None:
        """Fit `estimator`, and delegate to a copy whose model has only `n_vectors` centers."""
        X, y, sample_weight = context.fit_arguments
        options = {} if sample_weight is None else {"sample_weight": sample_weight}
        full = clone(self.estimator).fit(X, y, **options)
        model = full.model_
        reduced = copy.copy(full)
        support = np.arange(0)
        coef = np.zeros((0, len(model.intercept)))
        if isinstance(model, Expansion):
            # The basis of an approximation need not be a kernel of two samples.
            kernel = full.approximation_.kernel_ if full.approximation_ else model.kernel
            with use_device(full.device):
                support, coef, intercept = self._reduce_expansion(full, model, kernel, data)
            terms = [Terms(np.arange(len(support)), np.arange(len(intercept)), coef)]
            centers = to_canonical(data.X[support if len(support) else [0]])
            reduced.model_ = Expansion(kernel, intercept, centers, terms)
        self.estimator_ = full
        self.support_ = data.source_indices[support]
        self.dual_coef_ = coef.T
        self.support_vectors_ = get_support_vectors(full, data, support)
        self.intercept_ = reduced.model_.compute_plain_intercept()
        self._set_delegate(reduced)

    def _reduce_expansion(
        self, full: KernelEstimator, model: Expansion, kernel: Kernel, data: Dataset
    ) -> tuple[Index, Array, Array]:
        """Fit at most `n_vectors` functions of `kernel` to the outputs of `model` on `data`.

        `full` is the fitted estimator to which `model` belongs.

        Returns
        -------
        support : ndarray of shape (n_vectors,)
            The rows of `data` that are the centers.
        coef : ndarray of shape (n_vectors, n_outputs)
        intercept : ndarray of shape (n_outputs,)
        """
        support = np.searchsorted(
            data.source_indices, vars(full).get("support_", data.source_indices)
        )
        is_small = len(support) <= self.n_vectors and full.approximation is None
        if is_small and sum(len(block.centers) for block in model.terms) == len(support):
            return support, model.get_dense_coef()[: len(support)], model.intercept
        gram = build_exact_gram(kernel, data.X)
        Y = model(data.X)
        all_rows = np.arange(data.size)
        squared_margins = np.abs(Y).min(axis=1) ** 2 if is_classifier(full) else 0
        sqrt_weights = np.sqrt(data.w / (1 + squared_margins))

        def build_design(batch: slice, centers: Index) -> Array:
            """Return the weighted rows `batch` of [1, K[:, centers], Y]."""
            K = gram.compute_block(all_rows[batch], centers)
            return np.asarray(np.c_[np.ones(len(K)), K, Y[batch]] * sqrt_weights[batch, None])

        candidates = support[self._choose_candidates(gram, support)]

        def compute_cross_products(batch: slice) -> Array:
            """Return DᵀD for the rows `batch` of the design matrix D on all the candidates."""
            design = build_design(batch, candidates)
            return np.asarray(design.T @ design)

        m = 1 + len(candidates)  # columns of the design, with the intercept first
        H = sum_over_rows(compute_cross_products, data.size, m**2 / 2)
        selected = select_columns_greedily(H[:m, :m], H[:m, m:], min(m, self.n_vectors + 1))
        support = np.sort(candidates[selected[1:] - 1])
        m = len(selected)
        R = compute_triangular_root(
            lambda batch: build_design(batch, support), data.size, np.zeros(m + Y.shape[1])
        )
        coef = solve_with_root(R[:m, :m], R[:m, :m].T @ R[:m, m:])
        return support, coef[1:], coef[0]

    def _choose_candidates(self, gram: Gram, support: Index) -> Index:
        """Return the indices into `support` of a few times `n_vectors` dissimilar rows of `gram`.

        They are the pivots of a Cholesky factorization, and so far apart in feature space.
        """
        n_candidates = max(_CANDIDATES_PER_VECTOR * self.n_vectors, _MIN_CANDIDATES)
        n_bytes = 112 * min(n_candidates, len(support)) ** 2
        check_memory(n_bytes, f"Choosing n_vectors={self.n_vectors} points", "Lower n_vectors.")
        if n_candidates >= len(support):
            return np.arange(len(support))
        rng = np.random.default_rng(0)
        sample = Dataset(np.argsort(support)).sample(_SAMPLES_PER_CANDIDATE * n_candidates, rng).X
        factor = PivotedCholesky(gram.take(support[sample]), np.ones(len(sample)), rng)
        factor.increase_rank(n_candidates)
        return np.asarray(sample[factor.pad_pivots(n_candidates)])
