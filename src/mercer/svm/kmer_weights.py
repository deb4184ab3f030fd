"""The weight of each k-mer in a fitted model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from mercer.kernels.algebra import Normalized, OnColumns, Scaled
from mercer.kernels.strings.windows import KmerKernel
from mercer.models.expansion import Expansion

if TYPE_CHECKING:
    import pandas as pd


def kmer_weights(
    model: BaseEstimator, kmers: Sequence[str] | None = None
) -> "pd.Series | pd.DataFrame":  # noqa: UP037
    """Return w(u) in f(x) = b + Σᵤ w(u), where u runs over the windows of x.

    With a normalized kernel, the sum is divided by √k(x, x) of the kernel inside. The effect of a
    variant is the change in the sum over the windows that cover it.

    Parameters
    ----------
    model : estimator
        Fitted with `Spectrum`, `Mismatch` or `GappedKmer`, which may be normalized, scaled or on a
        column; or a search over such an estimator.
    kmers : list of str, optional
        By default, those of the model's own strings. Gaps and mismatches give others weight too.

    Returns
    -------
    Series, or DataFrame with a column for each of several functions
        Indexed by k-mer, by default from the greatest weight down. A one-vs-one machine has a
        function for each pair of classes.

    Examples
    --------
    >>> from mercer import SVC, kmer_weights
    >>> from mercer.kernels import Spectrum
    >>> model = SVC(kernel=Spectrum(4)).fit(["GTATAC", "CTATAG", "GGCCAC", "CGCCAG"], [1, 1, 0, 0])
    >>> kmer_weights(model).index[0]
    'TATA'
    """
    import pandas as pd

    check_is_fitted(model)
    expansion = getattr(getattr(model, "best_estimator_", model), "model_", None)
    if not isinstance(expansion, Expansion):
        raise ValueError(f"{model!r} is not a kernel expansion, so it has no k-mer weights.")
    kernel = expansion.kernel
    X = expansion.centers
    coef = expansion.get_dense_coef()
    while isinstance(kernel, Normalized | Scaled | OnColumns):
        if isinstance(kernel, OnColumns):
            X = X[:, kernel.columns]
        elif isinstance(kernel, Scaled):
            coef *= kernel.weight
        else:
            coef *= kernel.prepare_samples(X)[1][:, None]
        kernel = kernel.kernel
    if not isinstance(kernel, KmerKernel):
        raise ValueError(
            "K-mers have weights under Spectrum, Mismatch or GappedKmer, but the model's kernel is "
            f"{expansion.kernel!r}."
        )
    names, weights = kernel.compute_kmer_weights(X, coef, None if kmers is None else list(kmers))
    table = pd.DataFrame(weights, pd.Index(names, name="kmer"))
    if kmers is None:
        table = table.iloc[np.argsort(-weights.max(axis=1), kind="stable")]
    return table if weights.shape[1] > 1 else table[0].rename("weight")
