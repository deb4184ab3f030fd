"""Transformers from a typed table to the input of an estimator."""

import functools
from collections.abc import Mapping
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin

from mercer import kernels
from mercer.backends.arrays import Array, Input, Samples
from mercer.backends.runtime.memory import check_memory
from mercer.columns.checks import check_vector_length
from mercer.columns.column_types import QUANTITY_TYPES, STRING_TYPES
from mercer.columns.schema import Schema
from mercer.columns.sequences import are_caseless
from mercer.columns.vectors import build_sparse_matrix, find_used_features, stack_vectors
from mercer.storage import Stored

#: The number of levels of a category that get an indicator column.
MAX_LEVELS = 200
_MIN_RELATIVE_STD = 1e-14  # over the magnitude of the mean; less is rounding error
_BYTES_PER_INDICATOR = 24  # including the temporary copies
_KMER_LENGTHS = (3, 5)  # the shortest and the longest


class PassthroughEncoder(Stored, TransformerMixin, BaseEstimator, stored_as="TypedColumns"):
    """The identity transformer, which precedes an estimator that takes a typed table itself."""

    def fit(self, X: pd.DataFrame, y: Input | None = None) -> Self:
        """Do nothing, and return this transformer."""
        return self

    def transform(self, X: pd.DataFrame) -> pd.DataFrame:
        """Return `X` unchanged."""
        return X


class TableEncoder(Stored, TransformerMixin, BaseEstimator, stored_as="TableEncoder"):
    """Standardize numbers, dates and times, and one-hot encode categories.

    A missing number gets the mean. The 200 most frequent levels of a category get a column, and
    others are all zeros. A vector is centered, and scaled as a whole so that it does not outweigh
    the other columns together. Sparse rows stay sparse and unscaled. Sequences and text stay
    strings, and come first.

    Parameters
    ----------
    kinds : dict
        The kind of each column, as from `Reading.kinds`.

    Attributes
    ----------
    schema_ : Schema
        The columns, with the rules that match categories and split text into words.
    means_, deviations_ : ndarray
        The means and standard deviations of the numbers, dates and times.
    levels_ : list of list of str
        The encoded levels of each category.
    caseless_ : list of str
        The sequences whose letter case is ignored.
    vectors_ : dict
        The mean and the scale of each vector.
    features_ : dict
        For sparse rows, the features that occur in the fit. Others are dropped.

    Examples
    --------
    >>> import pandas as pd
    >>> from mercer.tables import TableEncoder
    >>> table = pd.DataFrame({"age": [20.0, 40.0], "town": ["ayr", "ely"]})
    >>> TableEncoder({"age": "number", "town": "category"}).fit_transform(table).tolist()
    [[-1.0, 1.0, 0.0], [1.0, 0.0, 1.0]]
    """

    def __init__(self, kinds: Mapping[str, str]) -> None:
        self.kinds = kinds

    @property
    def aliases_(self) -> list[dict[str, str]]:
        """For each category, the spellings of its levels in other dtypes, as "1" for "true"."""
        return [aliases for _, aliases in self.schema_.levels.values()]

    def names_of(self, *kinds: str) -> list[str]:
        """Return the names of the columns whose type is one of `kinds`, such as "number"."""
        return [name for name, column_type in self.kinds.items() if column_type in kinds]

    def fit(self, X: pd.DataFrame, y: Input | None = None) -> Self:
        """Fit the means, deviations and levels of a table `X` from `Reading.typed`."""
        numbers = X[self.names_of(*QUANTITY_TYPES)]
        self.means_ = numbers.mean().fillna(0).to_numpy(np.float64)
        stds = numbers.std(ddof=0).to_numpy(np.float64)
        self.deviations_ = np.where(stds > _MIN_RELATIVE_STD * np.abs(self.means_), stds, np.inf)
        self.schema_: Schema = Schema.from_column_types(self.kinds)
        for name in self.names_of("category"):
            self.schema_.fit_levels(str(name), X[name], MAX_LEVELS)
        self.levels_ = [levels for levels, _ in self.schema_.levels.values()]
        self.caseless_ = [name for name in self.names_of("sequence") if are_caseless(X[name])]
        self.vectors_ = {}
        for name in self.names_of("vector"):
            vectors = pd.DataFrame(stack_vectors(X[name]))
            total_variance = min(vectors.shape[1], max(len(self.kinds) - 1, 1))  # after scaling
            scale = float(np.sqrt(vectors.var(ddof=0).sum() / total_variance)) or np.inf
            self.vectors_[name] = vectors.mean().fillna(0).to_numpy(np.float64), scale
        self.features_ = {name: find_used_features(X[name]) for name in self.names_of("sparse")}
        return self

    def transform(self, X: pd.DataFrame) -> Samples:
        """Encode a table `X` from `Reading.typed`, as a matrix: dense, sparse or of objects."""
        numbers = X[self.names_of(*QUANTITY_TYPES)].to_numpy(np.float64)
        n_bytes = _BYTES_PER_INDICATOR * len(X) * sum(map(len, self.levels_))
        check_memory(n_bytes, "One-hot encoding the categories", "Ignore some of those columns.")
        blocks = [np.nan_to_num((numbers - self.means_) / self.deviations_)]
        for name, levels in zip(self.names_of("category"), self.levels_, strict=True):
            codes, matched_levels = self.schema_.match_levels(str(name), X[name])
            indices = pd.Index(levels, object).get_indexer(pd.Index(matched_levels, object))
            blocks.append(indices[codes, None] == np.arange(len(levels)))
        for name, (mean, scale) in self.vectors_.items():
            vectors = check_vector_length(stack_vectors(X[name]), len(mean), name)
            blocks.append(np.nan_to_num((vectors - mean) / scale))
        dense = np.hstack(blocks)
        if self.features_:
            sparse_blocks = [
                build_sparse_matrix(X[name], features) for name, features in self.features_.items()
            ]
            return sparse.hstack([sparse.csr_matrix(dense), *sparse_blocks], "csr")
        if names := self.names_of(*STRING_TYPES):
            strings = [self._prepare_strings(X[name])[:, None] for name in names]
            return np.hstack([*strings, dense.astype(object)])
        return dense

    def _prepare_strings(self, series: pd.Series) -> Array:
        """Convert a `series` of text or sequences to the objects that its string kernel takes."""
        if self.kinds[series.name] == "text":
            return self.schema_.separate_words(series)
        if series.name in self.caseless_:
            series = series.str.lower()
        return np.asarray(series.to_numpy(object))

    def kernel(self, base: kernels.Kernel) -> kernels.Kernel:
        """Return `base` on the numeric output, plus a normalized kernel on each string column."""
        string_names = self.names_of(*STRING_TYPES)
        terms = []
        for index, name in enumerate(string_names):
            is_text = self.kinds[name] == "text"
            kernel = kernels.BagOfWords() if is_text else kernels.Spectrum(_KMER_LENGTHS)
            terms.append(kernel.normalized().on([index]))
        if len(self.kinds) > len(string_names):
            terms.append(base.on(slice(len(string_names), None)) if string_names else base)
        return functools.reduce(kernels.Sum, terms)
