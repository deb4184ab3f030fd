"""Plots of samples in a learned space."""

from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from mercer.backends.arrays import Input
from mercer.plot.style import draw_points, escape_label, get_axes


def embedding(
    Z: ArrayLike,
    labels: Input | None = None,
    *,
    names: Iterable[object] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the second component of `Z` against the first.

    Parameters
    ----------
    Z : array-like of shape (n_samples, n_components)
        Coordinates. A single component is drawn against the row index.
    labels : array-like of shape (n_samples,), optional
        Classes or numbers to color by.
    names : array-like of shape (n_samples,), optional
        A label to write beside each point.
    ax : Axes, optional
    """
    Z = np.asarray(Z, np.float64).reshape(np.shape(Z)[0], -1)
    ax = get_axes(ax)
    points = Z[:, :2] if Z.shape[1] > 1 else np.c_[Z, np.arange(len(Z))]
    draw_points(ax, points, labels)
    if names is not None:
        for name, (x, y) in zip(names, points, strict=True):
            ax.annotate(escape_label(name), (x, y), (3, 2), textcoords="offset points", fontsize=7)
    ax.set(xlabel="component 1", ylabel="component 2" if Z.shape[1] > 1 else "row")
    return ax
