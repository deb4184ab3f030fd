"""Weighted sums of a pairing's terms for each feature, which give the gradient in its scales."""

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Samples
from mercer.backends.codegen.pairings import Pairing
from mercer.backends.runtime.device import get_namespace, move_like, to_numpy

# Fraction of the row pairs with a feature stored in both rows, above which dense loops are faster.
_MIN_DENSE_PAIR_FRACTION = 0.005
_BATCH_PAIRS = 2**18  # pairs of stored entries in a batch, which bounds the temporary arrays
_BATCH_FEATURES = 1024  # features that are converted to dense form at once
_MIN_RELATIVE_SUM = 1e-7  # of an expanded square's terms; a smaller sum has canceled


def sum_terms_by_feature(pairing: Pairing, X: Samples, Y: Samples, G: Array) -> Array:
    """Compute Σᵢⱼ G[i, j] term(X[i, k], Y[j, k]) for each feature k.

    Parameters
    ----------
    pairing : Pairing
        Supplies term(x, y), the contribution of one feature to a dot product or a distance.
    X : array or sparse matrix of shape (m, n_features)
    Y : array or sparse matrix of shape (n, n_features)
    G : array or tensor of shape (m, n)
        The weight of each pair of samples.

    Returns
    -------
    ndarray of shape (n_features,)
    """
    out = np.zeros(X.shape[1])
    X, Y = (X, Y) if pairing.power else map(_to_dense, (X, Y))
    if not (sparse.issparse(X) or sparse.issparse(Y)):
        is_varying = (Y[0] != X).any(axis=0) | (Y[0] != Y).any(axis=0)
        if is_varying.all() or not pairing.power:
            return _sum_dense_terms(pairing, X, Y, G)
        out[is_varying] = _sum_dense_terms(pairing, X[:, is_varying], Y[:, is_varying], G)
        return out
    G = to_numpy(G)
    X = sparse.csc_array(X)
    Y = sparse.csc_array(Y)
    term = pairing.term
    x_counts = np.diff(X.indptr)
    y_counts = np.diff(Y.indptr)
    is_frequent = x_counts.astype(np.int64) * y_counts > _MIN_DENSE_PAIR_FRACTION * G.size
    # Pair each stored entry with zeros first, then correct the pairs in which both are stored.
    x_column, y_column = (
        np.repeat(np.arange(len(out)), column_counts) for column_counts in (x_counts, y_counts)
    )
    out += np.bincount(x_column, G.sum(axis=1)[X.indices] * term(X.data, 0.0), len(out))
    out += np.bincount(y_column, G.sum(axis=0)[Y.indices] * term(0.0, Y.data), len(out))
    n_partners = np.where(is_frequent, 0, y_counts)[x_column]
    for entries in np.array_split(np.arange(X.nnz), 1 + n_partners.sum() // _BATCH_PAIRS):
        counts = n_partners[entries]
        i = np.repeat(entries, counts)
        j = Y.indptr[x_column[i]] + np.arange(len(i)) - np.repeat(counts.cumsum() - counts, counts)
        x = X.data[i]
        y = Y.data[j]
        overlap = term(x, y) - term(x, 0.0) - term(0.0, y)
        out += np.bincount(x_column[i], G[X.indices[i], Y.indices[j]] * overlap, len(out))
    for columns in np.array_split(
        np.flatnonzero(is_frequent), 1 + is_frequent.sum() // _BATCH_FEATURES
    ):
        out[columns] = sum_terms_by_feature(
            pairing, X[:, columns].toarray(), Y[:, columns].toarray(), G
        )
    return out


def _to_dense(X: Samples) -> Array:
    return np.asarray(X.toarray() if sparse.issparse(X) else X)


def _sum_dense_terms(pairing: Pairing, X: Array, Y: Array, G: Array) -> Array:
    """Compute Σᵢⱼ G[i, j] pairing.term(X[i, k], Y[j, k]) for each feature k of dense `X` and `Y`.

    A squared difference is expanded into matrix products, unless the result cancels.
    """
    if pairing.power == 2:
        A = move_like(X - Y[0], G)
        B = move_like(Y - Y[0], G)
        squares = to_numpy(G.sum(axis=1) @ A**2 + G.sum(axis=0) @ B**2)
        sums = squares - 2 * to_numpy(get_namespace(G).einsum("ik,ik->k", A, G @ B))
        if (np.abs(sums) > _MIN_RELATIVE_SUM * np.abs(squares)).all():
            return np.asarray(sums)
    G = to_numpy(G)
    pairs = zip(X.T.copy(), Y.T.copy(), strict=True)
    return np.array([np.vdot(G, pairing.term(x[:, None], y)) for x, y in pairs])
