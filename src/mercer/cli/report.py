"""The option --report: one self-contained HTML page that explains a fit."""

import base64
import io
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mercer import plot
from mercer.backends.arrays import Array
from mercer.cli.summary import (
    ModelSummary,
    describe_coverage,
    describe_fit,
    describe_leak,
    summarize_model,
    tabulate_scores,
)
from mercer.columns.names import find_column
from mercer.columns.raw_values import convert_to_strings
from mercer.decomposition.pca import KernelPCA
from mercer.io.files import write_atomically
from mercer.kernels import RBF
from mercer.plot.columns import select_effect_columns
from mercer.tables import Reading, TableModel
from mercer.tables.target import TargetReader
from mercer.version import __version__

_PAGE_TEMPLATE = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><title>{title}</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; color: #222; max-width: 46rem; margin: 2rem auto; padding: 0 1rem }}
th, td {{ padding: .2rem .8rem .2rem 0; text-align: left; vertical-align: top; border-bottom: 1px solid #ddd }}
table {{ border-collapse: collapse; display: block; overflow-x: auto }} img {{ width: 100%; max-width: 36rem }}
h1 {{ overflow-wrap: anywhere }} footer {{ color: #666 }}
</style></head><body><h1>{title}</h1>
{body}
<footer>Mercer {version}</footer></body></html>
"""  # noqa: E501
_FIGURE_WIDTH = 5.2  # inches, so that labels can be read on a phone
_FIGURE_DPI = 170
_MAX_PLOTTED_POINTS = 3000
_MAX_PLOTTED_INTERVALS = 150
_MAX_PLOTTED_IMPORTANCES = 15
_MIN_RELATIVE_GAIN = 0.02  # in the error, below which two models are reported as equal
_SCORE_LABELS = {
    "r2": "R²",
    "rmse": "RMSE",
    "mae": "MAE",
    "balanced_accuracy": "balanced accuracy",
}


def write_report(
    model: TableModel, table: pd.DataFrame, reading: Reading, source_name: str, path: Path
) -> None:
    """Write the report on a fitted `model` to `path`.

    `table` holds its training rows or a sample of them, which `reading` parses, and `source_name`
    is the name of their file.
    """
    summary = summarize_model(model)
    sections = [
        *_render_scores(summary),
        *_render_learned_kernel(model, summary),
        _render_errors(model, summary),
        "<h2>What was read and chosen</h2>" + _render_table(describe_fit(summary)),
    ]
    if summary["tuned"]:
        sections.append(
            _render_plot(
                "Tuning",
                "The cross-validated score of each setting that was tried.",
                lambda ax: plot.search_scores(model.search_, ax=ax),
            )
        )
    sections.append(
        _render_plot(
            "Kernel PCA",
            "The rows in the feature space of the model's kernel, colored by the target.",
            lambda ax: plot_components(model, table, reading, ax),
        )
    )
    title = escape(f"{model.target} from {source_name}")
    page = _PAGE_TEMPLATE.format(title=title, body="\n".join(sections), version=__version__)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, "utf-8")


def plot_components(model: TableModel, table: pd.DataFrame, reading: Reading, ax: Axes) -> None:
    """Plot two kernel principal components of `table` on `ax`, colored by the target.

    The kernel is that of the fitted `model`, and `reading` parses the table.
    """
    is_regression = model.task_ == "regression"
    table = table[TargetReader(model.target, reading, is_regression).find_labeled_rows(table)]
    indices = np.random.default_rng(0).permutation(len(table))[:_MAX_PLOTTED_POINTS]
    table = table.iloc[np.sort(indices)]
    encoder, estimator = model.pipeline_
    if estimator.capabilities.takes_tables:
        kernel = estimator.kernel_
    else:
        kernel = vars(estimator).get("kernel_") or RBF()
    pca = KernelPCA(2, kernel=kernel)
    Z = pca.fit_transform(encoder.transform(model.typed(table, reading)))
    target = find_column(table, model.target)
    y = (
        reading.typed(table, {target: "number"})[target]
        if is_regression
        else convert_to_strings(table[target])
    )
    plot.embedding(Z, y, ax=ax)
    first, second = pca.explained_variance_ratio_
    ax.set(
        xlabel=f"component 1 ({first:.0%} of the variance)", ylabel=f"component 2 ({second:.0%})"
    )


def _render_plot(
    title: str, caption: str, draw: Callable[[Axes], object], height: float = 4
) -> str:
    """Return an HTML section with a figure of `height` inches, whose axes `draw` fills."""
    figure = Figure(figsize=(_FIGURE_WIDTH, height), layout="constrained")
    draw(figure.subplots())
    return _render_figure(title, caption, figure)


def _render_figure(title: str, caption: str, figure: Figure) -> str:
    """Return an HTML section with `figure` embedded. `title` and `caption` are already HTML."""
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=_FIGURE_DPI)
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    return f'<h2>{title}</h2><p>{caption}</p><img alt="{title}" src="{url}">'


def _render_table(rows: Iterable[Sequence[str]]) -> str:
    """Return an HTML table of `rows`, the first value of each of which is its heading."""
    lines = (
        f"<tr><th>{escape(heading)}</th>"
        + "".join(f"<td>{escape(value)}</td>" for value in values)
        + "</tr>"
        for heading, *values in rows
    )
    return f"<table>{''.join(lines)}</table>"


def _render_scores(summary: ModelSummary) -> Iterator[str]:
    """Yield the HTML for the held-out scores in `summary`, and for any suspected leak."""
    yield "<h2>Scores</h2>"
    if summary["linear"]:
        yield f"<p><strong>{_compare_with_linear(summary)}</strong></p>"
    yield f"<p>On {summary['held_out_rows']:,} rows that neither the fit nor the tuning had seen. "
    if summary["linear"]:
        yield "“Linear” is a ridge or logistic regression. "
    constant = "the most frequent class" if summary["classes"] else "the mean"
    yield f"The baseline always predicts {constant}.</p>"
    yield _render_table(
        (_SCORE_LABELS.get(name, name), *values) for name, *values in tabulate_scores(summary)
    )
    if warning := describe_leak(summary):
        yield f"<p><strong>Check:</strong> {escape(warning)}</p>"


def _compare_with_linear(summary: ModelSummary) -> str:
    """Compare the model's held-out error in `summary` with the linear model's, in one sentence."""
    assert summary["linear"] is not None
    if summary["classes"]:
        metric = "error rate"
        model_error = 1 - summary["scores"]["accuracy"]
        linear_error = 1 - summary["linear"]["accuracy"]
        # A count of errors has a standard deviation of about its square root.
        standard_error = math.sqrt((model_error + linear_error) / summary["held_out_rows"])
    else:
        metric = "error (RMSE)"
        model_error = summary["scores"]["rmse"]
        linear_error = summary["linear"]["rmse"]
        standard_error = 0
    tolerance = max(_MIN_RELATIVE_GAIN * linear_error, standard_error) + 1e-12
    if abs(model_error - linear_error) <= tolerance:
        return "A linear model does about as well."
    if model_error > linear_error:
        return f"A linear model's {metric} is {1 - linear_error / model_error:.0%} lower."
    return f"The {metric} is {1 - model_error / linear_error:.0%} lower than a linear model's."


def _render_learned_kernel(model: TableModel, summary: ModelSummary) -> Iterator[str]:
    """Yield HTML sections on importances, effects and calibration, if `model` learns its kernel."""
    uncertainty = model.claims_
    if uncertainty is None:
        return
    n_bars = min(len(summary["importances"] or ()), _MAX_PLOTTED_IMPORTANCES)
    yield _render_plot(
        "Which columns matter",
        "How much the predictions change when a column is shuffled. Columns that hold the same "
        "information split its importance between them.",
        lambda ax: plot.importances(model, ax=ax),
        height=1 + 0.24 * n_bars,
    )
    if n_curves := len(select_effect_columns(model.pipeline_[-1])):
        height = 2.6 * math.ceil(n_curves / 2)
        figure = Figure(figsize=(_FIGURE_WIDTH, height), layout="constrained")
        plot.effects(model, figure=figure)
        yield _render_figure(
            "How they matter",
            "The mean prediction if one column is changed and the rest are kept. It shows the "
            "model, not cause and effect.",
            figure,
        )
    if classes := summary["classes"]:
        event = escape(classes[1]) if len(classes) == 2 else "the predicted class"
        yield _render_plot(
            "How far to trust the probabilities",
            f"Held-out rows, grouped by the probability of {event}. Where a bar crosses the "
            "diagonal, the probability is right within chance.",
            lambda ax: plot.reliability(*uncertainty.T, ax=ax),
        )
    elif summary["interval"]:
        yield _render_plot(
            "How far to trust the intervals",
            f"The {describe_coverage(summary['interval'])}.",
            lambda ax: _plot_intervals(model.held_out_[0], uncertainty, ax),
        )


def _render_errors(model: TableModel, summary: ModelSummary) -> str:
    """Return an HTML section with the held-out confusion matrix or residuals of `model`."""
    y_true, y_pred = model.held_out_
    if summary["classes"]:
        return _render_plot(
            "Confusion matrix",
            "Held-out rows, by true and predicted class.",
            lambda ax: plot.confusion(y_true, y_pred, ax=ax),
        )
    rows = slice(_MAX_PLOTTED_POINTS)
    return _render_plot(
        "Residuals",
        "Held-out errors against the prediction.",
        lambda ax: plot.residuals(y_true[rows], y_pred[rows], ax=ax),
    )


def _plot_intervals(y_true: Array, bounds: Array, ax: Axes) -> None:
    """Plot a sample of the intervals `bounds`, of shape (n_rows, 2), with `y_true` on `ax`."""
    indices = np.random.default_rng(0).permutation(len(y_true))[:_MAX_PLOTTED_INTERVALS]
    indices = indices[np.argsort(bounds[indices].sum(axis=1))]
    y = y_true[indices]
    lower, upper = bounds[indices].T
    x = np.arange(len(indices))
    is_covered = (lower <= y) & (y <= upper)
    ax.vlines(x, lower, upper, color="C0", alpha=0.35, linewidth=2, label="interval")
    ax.plot(x[is_covered], y[is_covered], ".", color="black", markersize=4, label="true value")
    ax.plot(x[~is_covered], y[~is_covered], "x", color="C3", markersize=5, label="missed")
    ax.set(xlabel=f"{len(indices)} held-out rows, in the order of their predictions", xticks=[])
    ax.legend(fontsize="small", loc="upper left")
