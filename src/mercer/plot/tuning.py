"""Plots of a hyperparameter search."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from sklearn.base import BaseEstimator

from mercer.backends.arrays import Index
from mercer.plot.style import escape_label, get_axes

_SUBSAMPLE_OPACITY = 0.45  # of a candidate that was scored only on a subsample
_MIN_COLOR_QUANTILE = 0.2  # lower scores share one color, so that good candidates can be told apart


def search_scores(search: BaseEstimator, *, ax: Axes | None = None) -> Axes:
    """Plot the mean held-out score over two parameters, such as C and gamma, and mark the best.

    Each cell of the heat map shows the best score over any other parameters. Candidates that were
    scored only on a subsample of the rows are pale.

    Parameters
    ----------
    search : KernelSearchCV or GridSearchCV
        A fitted search.
    ax : Axes, optional
    """
    results = search.cv_results_
    ax = get_axes(ax)
    metric = search.refit if isinstance(search.refit, str) and search.multimetric_ else "score"
    candidates = results["params"]
    scores = results[f"mean_test_{metric}"]
    sample_counts = np.asarray(results.get("n_samples", np.ones(len(candidates))))
    y_name, x_name = _select_axis_params(candidates)
    y_labels, rows = _encode_values([params.get(y_name, "") for params in candidates])
    x_labels, cols = _encode_values([params.get(x_name, "") for params in candidates])
    score_grid = np.full((len(y_labels), len(x_labels)), np.nan)
    opacity = np.zeros_like(score_grid)
    # The last candidate to be written to a cell has the most samples, and then the best score.
    for i in np.lexsort((np.nan_to_num(scores, nan=-np.inf), sample_counts)):
        is_complete = sample_counts[i] == sample_counts.max()
        score_grid[rows[i], cols[i]] = scores[i]
        opacity[rows[i], cols[i]] = 1 if is_complete else _SUBSAMPLE_OPACITY
    min_score = np.nanquantile(score_grid, _MIN_COLOR_QUANTILE)
    image = ax.imshow(score_grid, origin="lower", aspect="auto", vmin=min_score, alpha=opacity)
    ax.figure.colorbar(image, ax=ax, label=f"held-out {escape_label(metric)}", extend="min")
    best = search.best_index_
    label = f"best: {scores[best]:.4g}"
    ax.plot(cols[best], rows[best], "r*", markersize=14, markeredgecolor="white", label=label)
    ax.set_xticks(range(len(x_labels)), x_labels, rotation=45, ha="right")
    ax.set_yticks(range(len(y_labels)), y_labels)
    ax.set(ylabel=escape_label(y_name.split("__")[-1]), xlabel=escape_label(x_name.split("__")[-1]))
    ax.legend(fontsize="small", loc="lower right", bbox_to_anchor=(1, 1), frameon=False)
    return ax


def _select_axis_params(candidates: list[dict[str, Any]]) -> tuple[str, str]:
    """Return two parameters that vary among `candidates`, a penalty first; "" for a missing one."""
    all_names = dict.fromkeys(name for params in candidates for name in params)
    names = [
        name for name in all_names if len({repr(params.get(name)) for params in candidates}) > 1
    ]
    names.sort(key=lambda name: not name.endswith(("C", "alpha", "nu")))
    names += ["", ""]
    return names[0], names[1]


def _encode_values(values: list[Any]) -> tuple[list[str], Index]:
    """Return labels for the sorted distinct `values`, and the index of each value among them."""
    is_numeric = all(np.asarray(value).dtype.kind in "if" for value in values)
    levels, indices = np.unique(
        [np.mean(value) if is_numeric else str(value) for value in values], return_inverse=True
    )
    return [f"{level:.3g}" if is_numeric else escape_label(level) for level in levels], indices
