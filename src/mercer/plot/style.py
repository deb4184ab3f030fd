"""Functions that the plots share: default axes, colors, and the escaping of user text."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from mercer.backends.arrays import Array, Input
from mercer.kernels.samples import get_column_names

_MAX_PALETTE_COLORS = 20  # of the qualitative colormap "tab20"; more need a continuous one
_MAX_LEGEND_CLASSES = 30  # a longer legend would cover the plot
_MAX_LARGE_MARKERS = 2000  # from this many points on, markers are small so as to overlap less


def get_axes(ax: Axes | None) -> Axes:
    """Return `ax`, or the axes of a new figure if it is None."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def match_input_format(X: Any, points: Array) -> Any:
    """Return `points` as a data frame with the class and columns of `X`, if `X` is a data frame."""
    names = get_column_names(X)
    return points if names is None else type(X)(dict(zip(names, points.T, strict=True)))


def escape_label(value: object, max_length: int = 40) -> str:
    """Format `value` as a label of at most `max_length` characters that Matplotlib shows literally.

    Matplotlib would parse "$" as mathtext, and omit a label that starts with "_" from a legend.
    """
    text = "".join(character if character.isprintable() else " " for character in str(value))
    if len(text) > max_length:
        text = text[: max_length - 1] + "…"
    text = text.replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def get_tick_rotation(labels: list[str], max_characters: int) -> dict[str, Any]:
    """Return text properties that rotate tick `labels` if they would crowd the axis.

    They do if their count times the length of the longest exceeds `max_characters`.
    """
    is_crowded = len(labels) * max(map(len, labels)) > max_characters
    return {"rotation": 55, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}


def get_class_colors(n_classes: int) -> Array:
    """Return distinguishable RGBA colors, of shape (n_classes, 4)."""
    if n_classes <= _MAX_PALETTE_COLORS:
        return np.asarray(colormaps["tab10" if n_classes <= 10 else "tab20"](np.arange(n_classes)))
    return np.asarray(colormaps["turbo"](np.linspace(0, 1, n_classes)))


def draw_points(ax: Axes, points: Array, labels: Input | None = None) -> None:
    """Draw `points` of shape (n_points, 2) on `ax`, colored by their `labels`.

    Labels are treated as classes, unless they are numbers with many distinct values.
    """
    marker_size = 24 if len(points) < _MAX_LARGE_MARKERS else 4
    style: dict[str, Any] = {"s": marker_size, "linewidths": 0, "zorder": 2}
    if labels is None:
        ax.scatter(*points.T, **style)
        return
    values = np.asarray(labels)
    if len(values) != len(points):
        raise ValueError(f"There are {len(points)} points, but {len(values)} labels.")
    classes, codes = np.unique(values, return_inverse=True)
    if len(classes) > _MAX_PALETTE_COLORS and values.dtype.kind in "fiu":
        ax.figure.colorbar(ax.scatter(points[:, 0], points[:, 1], c=values, **style), ax=ax)
    elif len(classes) > _MAX_LEGEND_CLASSES:
        ax.scatter(*points.T, color=get_class_colors(len(classes))[codes], **style)
    else:
        for code, color in enumerate(get_class_colors(len(classes))):
            label = escape_label(classes[code])
            ax.scatter(*points[codes == code].T, color=color, label=label, **style)
        ax.legend(fontsize="small")
