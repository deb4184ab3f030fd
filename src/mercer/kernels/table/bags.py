"""Weighted bags of the words, k-mers or sparse features of a column."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Samples, SparseMatrix
from mercer.kernels.strings import Spectrum
from mercer.kernels.strings.text import count_words

_MAX_TERMS = 200_000  # in one vocabulary, which bounds the size of a model
_KMER_LENGTHS = (1, 5)  # the shortest and the longest
_MAX_FEATURE_SCALE = 10  # of a sparse feature, over the median scale


class Bag(NamedTuple):
    """The vocabulary of a column, with a weight for each term.

    Attributes
    ----------
    column : int
        The index of the column.
    bag_type : {"text", "counted text", "sequence", "caseless sequence", "sparse"}
        "counted text" counts each occurrence of a word, and "text" only the first.
    terms : ndarray of shape (n_terms,)
        The sorted indices of the words, k-mers or sparse features.
    weights : ndarray of shape (n_terms,)
    """

    column: int
    bag_type: str
    terms: Array
    weights: Array

    def build_matrix(self, values: Samples) -> SparseMatrix:
        """Return a sparse row of weighted counts for each of `values`, of unit norm for strings."""
        counts = _count_terms(values, self.bag_type)
        indices = np.minimum(np.searchsorted(self.terms, counts.indices), len(self.terms) - 1)
        is_known = self.terms[indices] == counts.indices
        data = (counts.data * self.weights[indices])[is_known]
        indptr = np.r_[0, np.cumsum(is_known)][counts.indptr]
        M = sparse.csr_array((data, indices[is_known], indptr), (counts.shape[0], len(self.terms)))
        if self.bag_type != "sparse":
            M.data /= np.sqrt(M.multiply(M).sum(axis=1)).repeat(np.diff(M.indptr))
        return M


def fit_bag(column: int, column_type: str, values: Samples, excluded_terms: Array) -> Bag:
    """Fit the weighted vocabulary of a column: its words, k-mers or sparse feature indices.

    It has the terms that occur in two or more of `values`, except for `excluded_terms`. `column` is
    the column's index, and `column_type` is "text", "sequence" or "sparse". Strings get inverse
    document frequency weights.
    """
    from mercer.columns.sequences import are_caseless

    bag_type = column_type
    if column_type == "sequence" and are_caseless(values):
        bag_type = "caseless sequence"
    elif column_type == "text":
        bag_type = "counted text"
    counts = _count_terms(values, bag_type)
    n_rows = counts.shape[0]
    terms, frequencies = np.unique(counts.indices, return_counts=True)
    frequencies[np.isin(terms, excluded_terms)] = 0
    n_terms = min(_MAX_TERMS, (frequencies > 1).sum())
    selected = np.sort(np.argsort(-frequencies, kind="stable")[:n_terms])
    if bag_type == "sparse" and len(selected):
        squares = np.bincount(np.searchsorted(terms, counts.indices), counts.data**2)
        weights = _compute_feature_weights(squares[selected], frequencies[selected], n_rows)
    else:
        weights = np.log((1 + n_rows) / frequencies[selected]) + (column_type == "text")
    return Bag(column, bag_type, terms[selected].astype(np.int64), weights)


def _compute_feature_weights(squares: Array, frequencies: Array, n_rows: int) -> Array:
    """Weight sparse features so that the mean squared norm of the `n_rows` rows is 1.

    `squares` and `frequencies` hold each feature's sum of squares and number of non-zeros. A
    feature in much larger units than the others is scaled down, so that it does not dominate them.
    """
    scales = np.sqrt(squares / frequencies) + 1e-300
    weights = np.where(scales > _MAX_FEATURE_SCALE * np.median(scales), 1 / scales, 0)
    weights = np.where(weights > 0, weights * np.median(scales), 1)
    return np.asarray(weights / np.sqrt(weights**2 @ squares / n_rows or 1))


def _count_terms(values: Samples, bag_type: str) -> SparseMatrix:
    """Return a CSR matrix of the word or k-mer counts of each of `values`.

    `bag_type` selects words (a text type) or k-mers (a sequence type). For "sparse", `values` is
    already such a matrix.
    """
    if bag_type == "sparse":
        return values
    if bag_type == "caseless sequence":
        values = np.array([sequence.lower() for sequence in values], object)
    if bag_type.endswith("text"):
        return count_words(values, is_binary=bag_type == "text")
    return Spectrum(_KMER_LENGTHS).prepare_samples(values[:, None])
