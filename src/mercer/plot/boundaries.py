"""Plots of decision boundaries, margins and support vectors."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from sklearn.base import BaseEstimator, is_regressor
from sklearn.pipeline import Pipeline

from mercer.backends.arrays import Array, Input
from mercer.kernels.samples import get_column_names, to_dense, validate_vectors
from mercer.plot.style import (
    draw_points,
    escape_label,
    get_axes,
    get_class_colors,
    match_input_format,
)

_GRID_POINTS = 300  # along each axis
_PADDING_FRACTION = 0.08  # of a feature's range, added on each side


def decision_boundary(
    estimator: BaseEstimator, X: Input, y: Input | None = None, *, ax: Axes | None = None
) -> Axes:
    """Plot the boundary f = 0 and the margins f = ±1, or a regressor's f and its tube f ± ε.

    Support vectors are circled, unless all samples are support vectors.

    Parameters
    ----------
    estimator : estimator or Pipeline
        A fitted classifier or outlier detector on two features, or a regressor on one.
    X : array-like
        The training samples.
    y : array-like, optional
        Their classes or targets.
    ax : Axes, optional
    """
    points = to_dense(validate_vectors(X))
    names = get_column_names(X)
    is_regression = is_regressor(estimator)
    n_features = points.shape[1]
    if n_features != (1 if is_regression else 2):
        raise ValueError(
            "decision_boundary draws a classifier on 2 features or a regressor on 1, but X has "
            f"{n_features}."
        )
    final_step = estimator[-1] if isinstance(estimator, Pipeline) else estimator
    ax = get_axes(ax)
    lower = points.min(axis=0)
    upper = points.max(axis=0)
    padding = np.where(upper > lower, _PADDING_FRACTION * (upper - lower), 1)
    grid_axes = np.linspace(lower - padding, upper + padding, _GRID_POINTS).T

    if is_regression:
        y_pred = estimator.predict(match_input_format(X, grid_axes.T))
        svr = getattr(final_step, "estimator_", final_step)
        if epsilon := getattr(svr, "epsilon_", getattr(svr, "epsilon", 0)):
            ax.fill_between(
                grid_axes[0], y_pred - epsilon, y_pred + epsilon, alpha=0.2, label="ε-tube"
            )
        ax.plot(grid_axes[0], y_pred, color="black", zorder=3)
        points = np.c_[points, estimator.predict(X) if y is None else y]
    else:
        _draw_regions(ax, estimator, grid_axes, X)
    draw_points(ax, points, None if is_regression else y)
    support = getattr(final_step, "support_", ())
    if max(support, default=0) >= len(points):
        raise ValueError("X must be the samples on which the estimator was fitted.")
    if 0 < len(support) < len(points):
        ax.scatter(
            points[support, 0],
            points[support, 1],
            s=70,
            label="support vectors",
            zorder=2,
            facecolors="none",
            edgecolors="black",
            linewidths=0.6,
        )
        ax.legend(fontsize="small")
    titles = [f"feature {j + 1}" for j in range(n_features)] if names is None else list(names)
    y_label = "target" if is_regression else escape_label(titles[1])
    ax.set(xlabel=escape_label(titles[0]), ylabel=y_label)
    return ax


def _draw_regions(ax: Axes, estimator: BaseEstimator, grid_axes: Array, X: Input) -> None:
    """Shade the region of each class that `estimator` predicts, and draw the boundaries on `ax`.

    `grid_axes` has the grid's coordinates along each of the two features. The training samples `X`
    give the input format that `estimator` expects.
    """
    u, v = np.meshgrid(*grid_axes)
    grid = match_input_format(X, np.c_[u.ravel(), v.ravel()])
    classes = getattr(estimator, "classes_", [-1, 1])
    codes = np.searchsorted(classes, estimator.predict(grid)).reshape(u.shape)
    colormap = ListedColormap(get_class_colors(len(classes)))
    ax.contourf(u, v, codes, np.arange(len(classes) + 1) - 0.5, cmap=colormap, alpha=0.12)
    if len(classes) > 2:
        for code in np.unique(codes):
            ax.contour(u, v, codes == code, [0.5], colors="black", linewidths=1)
        return
    f = estimator.decision_function(grid).reshape(u.shape)
    # An ensemble's vote need not agree with the sign of its mean decision function.
    is_consistent = ((f > 0) == codes)[f != 0].all()
    ax.contour(u, v, f if is_consistent else codes - 0.5, [0], colors="black", linewidths=1.5)
    final_step = estimator[-1] if isinstance(estimator, Pipeline) else estimator
    if hasattr(final_step, "classes_") and hasattr(final_step, "support_"):
        ax.contour(u, v, f, [-1, 1], colors="black", linewidths=0.8, linestyles="dashed")
