"""Plots of Gram matrices and their eigenvalues."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from mercer.backends.arrays import Input
from mercer.plot.style import escape_label, get_axes


def spectrum(values: Input, *, ax: Axes | None = None) -> Axes:
    """Plot λᵢ against i, on a logarithmic scale if the values span more than two decades.

    Parameters
    ----------
    values : array-like, or a fitted estimator
        The values, or an estimator with ``eigenvalues_`` or ``correlations_``.
    ax : Axes, optional
    """
    quantity = "correlation" if hasattr(values, "correlations_") else "eigenvalue"
    values = np.asarray(getattr(values, f"{quantity}s_", values), np.float64)
    ax = get_axes(ax)
    ax.plot(np.arange(1, len(values) + 1), values, "o-", markersize=4)
    has_wide_range = values.min() > 0 and values.max() > 100 * values.min()
    ax.set(xlabel="component", ylabel=quantity, yscale="log" if has_wide_range else "linear")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def gram(K: Input, labels: Input | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot the Gram matrix `K` as a heat map, with its rows and columns grouped by class.

    Parameters
    ----------
    K : array-like of shape (n_samples, n_samples)
    labels : array-like of shape (n_samples,), optional
        The class of each sample.
    ax : Axes, optional
    """
    K = np.asarray(K, np.float64)
    ax = get_axes(ax)
    if labels is not None:
        labels = np.asarray(labels)
        classes, codes, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
        if K.shape != (len(codes), len(codes)):
            raise ValueError(f"K has shape {K.shape}, but there are {len(codes)} labels.")
        order = np.argsort(codes, kind="stable")
        K = K[np.ix_(order, order)]
        tick_positions = np.cumsum(class_sizes) - class_sizes / 2 - 0.5
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_ticks(tick_positions, [escape_label(label) for label in classes])
    ax.figure.colorbar(ax.imshow(K), ax=ax, label="k(x, y)")
    return ax
