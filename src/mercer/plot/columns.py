"""Plots of the importance and the effect of each column in a model with a learned kernel."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter
from sklearn.base import BaseEstimator

from mercer.backends.arrays import Array
from mercer.plot.style import escape_label, get_axes, get_class_colors, get_tick_rotation

if TYPE_CHECKING:
    from mercer.learned_kernel.estimators import AutoKernelClassifier, AutoKernelRegressor

type _LearnedEstimator = AutoKernelClassifier | AutoKernelRegressor

# Limits that keep the default figure of effects readable.
_MAX_PANELS = 6
_MAX_CLASSES = 6
_MIN_IMPORTANCE = 0.005  # as a fraction of the total
_MAX_MARKED_VALUES = 12  # a curve through more values has no markers
_LOG_SCALE_RATIO = 20  # of the maximum to the median, above which a positive axis is logarithmic
_MAX_NARROW_INCHES = 6  # a figure up to this width has two panels in a row, and a wider one three
_SECONDS_PER_DAY = 86400


def _get_learned_estimator(model: BaseEstimator) -> _LearnedEstimator:
    """Return `model`, or the last step of a `TableModel`, if it has a learned kernel."""
    estimator: _LearnedEstimator = model.pipeline_[-1] if hasattr(model, "pipeline_") else model
    if not hasattr(estimator, "effect"):
        raise ValueError(
            "model must be an AutoKernelRegressor, an AutoKernelClassifier, or a TableModel "
            f"with its default model, but got a {type(estimator).__name__}."
        )
    return estimator


def importances(model: BaseEstimator, most: int = 15, *, ax: Axes | None = None) -> Axes:
    """Plot each column's fraction of the mean squared change in the outputs when it is permuted.

    Parameters
    ----------
    model : AutoKernelRegressor, AutoKernelClassifier or TableModel
    most : int, default=15
        The maximum number of columns to show.
    ax : Axes, optional
    """
    estimator = _get_learned_estimator(model)
    fractions = estimator.feature_importances_
    names = estimator.kernel_.schema.labels
    ax = get_axes(ax)
    order = np.argsort(-fractions, kind="stable")[:most]
    bars = ax.barh(range(len(order)), 100 * fractions[order])
    ax.bar_label(bars, fmt=_format_percentage, padding=3, fontsize="small")
    ax.set_yticks(range(len(order)), [escape_label(names[j]) for j in order])
    ax.margins(x=0.1, y=0.02)
    ax.invert_yaxis()
    ax.set_xlabel("permutation importance (%)")
    return ax


def _format_percentage(percentage: float) -> str:
    """Format `percentage` with one decimal if it rounds to below 10, and otherwise with none."""
    return f"{percentage:.1f}%" if percentage < 9.95 else f"{percentage:.0f}%"


def effects(
    model: BaseEstimator,
    columns: Sequence[int | str] | None = None,
    *,
    figure: Figure | None = None,
) -> list[Axes]:
    """Plot the mean prediction as a column is set to each of its values, one panel for each column.

    For a classifier it is the probability of the second of two classes, or of the six classes whose
    probabilities change most.

    Parameters
    ----------
    model : AutoKernelRegressor, AutoKernelClassifier or TableModel
    columns : list of names or indices, optional
        By default, up to six of the most important numeric, date and categorical columns.
    figure : Figure, optional

    Returns
    -------
    list of Axes
    """
    target_name = getattr(model, "target", "prediction")
    estimator = _get_learned_estimator(model)
    schema = estimator.kernel_.schema
    if columns is None:
        indices = select_effect_columns(estimator)
    else:
        indices = [schema.get_index(column) for column in columns]
    if not indices:
        raise ValueError("No numeric, date or categorical column has an effect to plot.")
    curves = [estimator.effect(index) for index in indices]
    output_ranges = sum(np.ptp(outputs, axis=0) for _, outputs in curves)
    classes = getattr(estimator, "classes_", None)
    is_binary = classes is not None and len(classes) == 2
    output_indices = sorted(np.argsort(-output_ranges, kind="stable")[:_MAX_CLASSES])
    if is_binary:
        output_indices = [1]
    output_names = [escape_label(j if classes is None else classes[j]) for j in output_indices]

    is_wide = figure is None or figure.bbox.width > _MAX_NARROW_INCHES * figure.dpi
    n_cols = min(3 if is_wide else 2, len(indices))
    n_rows = math.ceil(len(indices) / n_cols)
    if figure is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=(1 + 2.7 * n_cols, 3 * n_rows), layout="constrained")
    panels = list(figure.subplots(n_rows, n_cols, sharey=True, squeeze=False).flat)
    for ax, index, (values, outputs) in zip(panels, indices, curves, strict=False):
        _draw_effect(
            ax, schema.column_types[index], values, outputs[:, output_indices], output_names
        )
        ax.set_xlabel(escape_label(schema.labels[index], max_length=26))
    for ax in panels[len(indices) :]:
        ax.remove()
    if classes is None:
        y_label = escape_label(target_name)
    else:
        y_label = f"probability of {output_names[0]}" if is_binary else "probability"
    figure.supylabel(y_label, fontsize="medium")
    if len(output_indices) > 1:
        handles, labels = panels[0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside upper center", ncols=_MAX_CLASSES)
    return panels[: len(indices)]


def select_effect_columns(estimator: _LearnedEstimator) -> list[int]:
    """Return the indices of the most important columns of `estimator` that have an effect curve."""
    fractions = estimator.feature_importances_
    encoding = estimator.kernel_.encoding
    eligible = {number.column for number in encoding.numbers if number.aspect == "value"}
    eligible |= {category.column for category in encoding.categories if category.position is None}
    order = np.argsort(-fractions, kind="stable").tolist()
    return [j for j in order if j in eligible and fractions[j] > _MIN_IMPORTANCE][:_MAX_PANELS]


def _draw_effect(
    ax: Axes, column_type: str, values: Array, outputs: Array, output_names: list[str]
) -> None:
    """Draw the effect curves of one column on `ax`, with an x-axis that suits its `column_type`.

    `outputs` has a row for each of the column's `values`, and a column for each of `output_names`.
    """
    line_format = "o-" if len(values) <= _MAX_MARKED_VALUES else "-"
    x = values
    if column_type == "category":
        order = np.argsort(outputs[:, 0])
        x = np.arange(len(values))
        line_format = "o"
        labels = [escape_label(level, max_length=16) or "(missing)" for level in values[order]]
        ax.set_xticks(x, labels, fontsize="small", **get_tick_rotation(labels, max_characters=24))
        ax.set_xlim(-0.5, len(x) - 0.5)
        outputs = outputs[order]
    elif column_type == "date":
        x = (values * _SECONDS_PER_DAY).astype("datetime64[s]")
        locator = AutoDateLocator(minticks=2, maxticks=5)  # type: ignore[no-untyped-call]
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    elif values[0] > 0 and values[-1] > _LOG_SCALE_RATIO * np.median(values):
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    else:
        ax.locator_params("x", nbins=4)
    colors = get_class_colors(len(output_names))
    for y, name, color in zip(outputs.T, output_names, colors, strict=True):
        ax.plot(x, y, line_format, color=color, label=name, markersize=4)
    ax.grid(alpha=0.25)
