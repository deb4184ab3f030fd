"""The posterior of an exact or low-rank Gaussian process, as functions of a new sample."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular

from mercer.backends.arrays import Array, Index, PreparedSamples, Samples
from mercer.backends.dataset import Dataset
from mercer.backends.neighborhoods.tree import NeighborTree
from mercer.backends.runtime.threads import parallel_map
from mercer.kernels.fourier import FourierBasis
from mercer.kernels.learning.input_gradient import (
    compute_central_differences,
    compute_diagonal_gradient,
    compute_input_gradient,
)
from mercer.kernels.learning.metric import KernelMetric
from mercer.kernels.learning.terms import list_summands
from mercer.kernels.samples import to_canonical, to_dense
from mercer.kernels.scales import compute_feature_scales
from mercer.linalg.cholesky import factorize_with_jitter
from mercer.linalg.products import dot, sum_squares
from mercer.models.expansion import Expansion, FeatureModel, Model
from mercer.storage import Stored

#: The step of a numerical gradient, relative to the spread of the feature.
RELATIVE_DIFFERENCE_STEP = 1e-6
#: The rows from which those spreads are estimated.
SPREAD_SAMPLE_ROWS = 1000
_MIN_RELATIVE_VARIANCE = 1e-15  # of the prior variance; anything less is rounding error
_GRADIENT_BATCH_ROWS = 256  # the gradient of k(x, x) takes a square tile for each batch
# Draws at many points.
_N_ANCHORS = 256  # the coarsest points, on which every block is conditioned
_BLOCK_SIZE = 256  # the most points drawn at once, and the most neighbors they are conditioned on
_NEIGHBORS_PER_POINT = 8  # candidates for those neighbors
_MAX_SPARSE_FEATURES = 1000  # wider sparse samples are not densified for a neighbor search


@dataclass(eq=False)
class Posterior(Stored, stored_as="Posterior"):
    """A mean, and the covariance a (k − explained·explained + added·added), for the amplitude a.

    Attributes
    ----------
    model : Model
        The mean, with an output for each target.
    explained : Model or None
        L⁻¹k for an exact process, or an approximation's features. None if the kernel has exact
        features, which explain all of k.
    added : Model or None
        A root of the covariance that is due to the intercept and to the weights of any features.
    """

    model: Model
    explained: Model | None
    added: Model | None

    @property
    def intercept(self) -> Array:
        """The intercept of the mean, for each target."""
        return self.model.intercept

    @property
    def _covariance_terms(self) -> list[tuple[int, Model]]:
        """`explained` and `added`, where present, each with its sign in the covariance."""
        terms = ((-1, self.explained), (1, self.added))
        return [(sign, model) for sign, model in terms if model is not None]

    def predict_mean(self, X: Samples) -> Array:
        """Return the mean at `X`, with a column for each target."""
        return self.model(X)

    def predict_moments(self, X: Samples, diagonal: float | None = None) -> tuple[Array, Array]:
        """Return the mean at `X`, and the variance over the amplitude.

        `diagonal` is k(x, x), for a precomputed kernel that cannot evaluate it.
        """
        terms = self._covariance_terms

        def compute_variance(prepared: PreparedSamples, n_rows: int) -> Array:
            """Return the variance over the amplitude for a batch of `n_rows` `prepared` samples."""
            prior_variance = np.full(n_rows, diagonal or 0.0)
            if self.explained and diagonal is None:
                prior_variance = self.explained.compute_diagonal(prepared)
            change = sum(
                sign * sum_squares(model.evaluate_prepared(prepared, n_rows), 1)
                for sign, model in terms
            )
            min_variance = _MIN_RELATIVE_VARIANCE * prior_variance
            return np.asarray(np.maximum(prior_variance + change, min_variance))

        return self.model(X), terms[0][1].map_batches(X, compute_variance)

    def predict_covariance(self, X: Samples) -> Array:
        """Return the covariance among the rows of `X`, over the amplitude."""
        samples = to_canonical(X)
        if self.explained:
            covariance = self.explained.kernel.compute_matrix(samples, samples)
        else:
            covariance = np.zeros((X.shape[0], X.shape[0]))
        for sign, model in self._covariance_terms:
            V = model(X)
            covariance += sign * dot(V, V.T)
        return covariance

    def split_terms(self, row: Samples) -> list[Posterior]:
        """Return the posterior of each of the kernel's summands, without the intercept.

        `row` is any one sample. It gives the number of features of each summand.
        """
        terms = list_summands(self.model.kernel)

        def restrict_model(model: Model, index: int) -> Model:
            """Return `model` with only the kernel's summand number `index`, and no intercept."""
            model = dataclasses.replace(model, intercept=0 * model.intercept)
            if len(terms) == 1:
                return model
            if not isinstance(model, FeatureModel):
                return dataclasses.replace(model, kernel=terms[index])
            features: list[Samples] = [
                term.compute_features(term.prepare_samples(to_canonical(row))) for term in terms
            ]
            mask = np.repeat(np.arange(len(terms)) == index, [Z.shape[1] for Z in features])
            return dataclasses.replace(model, weights=model.weights * mask[:, None])

        return [
            Posterior(
                restrict_model(self.model, index),
                self.explained and restrict_model(self.explained, index),
                self.added and restrict_model(self.added, index),
            )
            for index in range(len(terms))
        ]

    def predict_gradients(self, X: Samples, with_variance: bool) -> tuple[Array, Array]:
        """Return the gradients at `X` of the mean, and of the variance over the amplitude.

        Their shapes are (n_queries, n_features, n_targets) and (n_queries, n_features). The second
        is computed only `with_variance`.
        """
        n_targets = len(self.intercept)
        n_queries, n_features = X.shape
        mean_gradient = np.empty((n_queries, n_features, n_targets))
        variance_gradient = np.zeros((n_queries, n_features))
        basis = self._covariance_terms[0][1]
        reference = (basis.centers if isinstance(basis, Expansion) else X)[:SPREAD_SAMPLE_ROWS]
        steps = RELATIVE_DIFFERENCE_STEP * compute_feature_scales(Dataset(to_dense(reference)))
        for start in range(0, n_queries, _GRADIENT_BATCH_ROWS):
            batch = slice(start, start + _GRADIENT_BATCH_ROWS)
            queries = to_canonical(to_dense(X[batch]))
            for target, unit_vector in enumerate(np.eye(n_targets)):
                V = np.tile(unit_vector, (len(queries), 1))
                mean_gradient[batch, :, target] = _differentiate_model(
                    self.model, queries, V, steps
                )
            if not with_variance:
                continue
            for sign, model in self._covariance_terms:
                V = 2 * sign * model(queries)
                variance_gradient[batch] += _differentiate_model(model, queries, V, steps)
            if self.explained:
                kernel = self.explained.kernel
                variance_gradient[batch] += compute_diagonal_gradient(kernel, queries, steps)
        return mean_gradient, variance_gradient

    def draw_errors(self, X: Samples, draw_normal: Callable[[int], Array]) -> Array:
        """Draw f less its mean at the many rows of `X`, over the root of the amplitude.

        The points are taken from coarse to fine. Each block of close points is drawn under the
        exact covariance, given the anchors and its nearest coarser points. ``draw_normal(n)``
        returns n rows of standard normal numbers, with a column for each draw.
        """
        kernel = self._covariance_terms[0][1].kernel
        n_points = X.shape[0]
        if X.dtype == object or (sparse.issparse(X) and X.shape[1] > _MAX_SPARSE_FEATURES):
            Z = np.random.default_rng(0).random((n_points, 1))  # arbitrary neighbors
        else:
            samples = to_canonical(to_dense(X))
            Z = KernelMetric(kernel, samples).transform(samples)
        order = NeighborTree(Z).compute_max_min_order()
        innovations = draw_normal(n_points)
        errors = np.empty_like(innovations)
        anchors = to_canonical(X[order[:_N_ANCHORS]])
        min_jitter = (
            1e-14 * float(kernel.compute_diagonal(kernel.prepare_samples(anchors)).max()) + 1e-300
        )

        def draw_conditionally(drawn_rows: Index, new_rows: Index) -> None:
            """Draw the errors at `new_rows`, given those already drawn at `drawn_rows`."""
            C = self.predict_covariance(X[np.r_[drawn_rows, new_rows]])
            n_drawn = len(drawn_rows)
            initial_jitter = min_jitter + 1e-8 * C.diagonal().max()
            L = factorize_with_jitter(
                lambda jitter: C + jitter * np.eye(len(C)), initial_jitter
            ).lower
            whitened = errors[drawn_rows]
            if n_drawn:
                whitened = solve_triangular(L[:n_drawn, :n_drawn], whitened, lower=True)
            errors[new_rows] = L[n_drawn:] @ np.r_[whitened, innovations[new_rows]]

        def draw_block(coarser_tree: NeighborTree, new_rows: Index) -> None:
            """Draw the errors at `new_rows`, given anchors and neighbors from `coarser_tree`."""
            ranks = coarser_tree.find_nearest(Z[new_rows], _NEIGHBORS_PER_POINT)
            ranks, counts = np.unique(ranks[ranks >= _N_ANCHORS], return_counts=True)
            most_frequent = np.sort(ranks[np.argsort(-counts, kind="stable")[:_BLOCK_SIZE]])
            draw_conditionally(order[np.r_[:_N_ANCHORS, most_frequent]], new_rows)

        n_done = 4 * _N_ANCHORS
        draw_conditionally(order[:0], order[:n_done])
        while n_done < n_points:  # each level triples the points
            level = order[n_done : 3 * n_done]
            level = level[NeighborTree(Z[level]).get_leaf_order()]
            blocks = np.array_split(level, 1 << (len(level) // _BLOCK_SIZE).bit_length())
            parallel_map(functools.partial(draw_block, NeighborTree(Z[order[:n_done]])), blocks)
            n_done *= 3
        return errors


def _differentiate_model(model: Model, X: Array, V: Array, steps: Array) -> Array:
    """Return the gradient of ``V[i] @ model(X[i])`` with respect to X[i], for each row i.

    `steps` holds the step in each feature, for where the gradient must be numerical.
    """
    if not isinstance(model, Expansion) or isinstance(model.kernel, FourierBasis):
        return compute_central_differences(lambda Q: (model(Q) * V).sum(axis=1), X, steps)
    W = np.zeros((len(X), model.centers.shape[0])) if model.terms else V
    for centers, outputs, coef in model.terms:
        W[:, centers] = dot(V[:, outputs], coef.T)
    return compute_input_gradient(model.kernel, X, to_canonical(to_dense(model.centers)), W, steps)
