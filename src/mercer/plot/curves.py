"""Plots of functions of one variable."""

import inspect

import numpy as np
from matplotlib.axes import Axes
from scipy.stats import norm
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from mercer.backends.arrays import Input
from mercer.kernels.samples import get_column_names
from mercer.plot.style import draw_points, escape_label, get_axes, match_input_format

_GRID_POINTS = 500  # at which the curve is evaluated


def curve(
    estimator: BaseEstimator,
    X: Input,
    y: Input | None = None,
    *,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Plot f(x) over the range of X, with an uncertainty band if `predict` takes `return_std`.

    Parameters
    ----------
    estimator : estimator or Pipeline
        A fitted regressor on one feature.
    X : array-like of shape (n_samples,) or (n_samples, 1)
    y : array-like of shape (n_samples,), optional
        Targets to draw as points.
    level : float, default=0.95
        The coverage probability of the band.
    ax : Axes, optional
    """
    x = np.asarray(X, np.float64)
    names = get_column_names(X)
    ax = get_axes(ax)
    x = x.reshape(len(x), -1)
    if x.shape[1] != 1:
        raise ValueError(f"curve draws a function of one feature, but X has {x.shape[1]}.")
    x_grid = np.linspace(x.min(), x.max(), _GRID_POINTS)
    final_step = estimator[-1] if isinstance(estimator, Pipeline) else estimator
    X_grid = match_input_format(X, x_grid[:, None])
    if y is not None:
        draw_points(ax, np.c_[x, y])
    if "return_std" in inspect.signature(final_step.predict).parameters:
        mean, std = estimator.predict(X_grid, return_std=True)
        half_width = norm.ppf((1 + level) / 2) * std
        ax.fill_between(
            x_grid,
            mean - half_width,
            mean + half_width,
            color="C1",
            alpha=0.3,
            label=f"{level:.0%} band",
        )
        ax.legend(fontsize="small")
    else:
        mean = estimator.predict(X_grid)
    ax.plot(x_grid, mean, color="black", zorder=3)
    ax.set(
        xlabel="x" if names is None else escape_label(names[0]),
        ylabel=escape_label(getattr(y, "name", "y")),
    )
    return ax
