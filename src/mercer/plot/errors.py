"""Plots of a model's errors."""

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from mercer.plot.style import draw_points, escape_label, get_axes, get_tick_rotation

_MAX_ANNOTATED_CLASSES = 30  # a larger confusion matrix has no space for counts and class names
_SAMPLES_PER_BIN = 120  # of a reliability diagram, which has 4 to 10 bins


def confusion(truth: ArrayLike, predicted: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Plot the confusion matrix: the number of samples of each true and each predicted class.

    Parameters
    ----------
    truth, predicted : array-like of shape (n_samples,)
        The true and the predicted classes.
    ax : Axes, optional
    """
    classes, codes = np.unique(np.concatenate([truth, predicted]), return_inverse=True)
    counts = np.zeros((len(classes), len(classes)), int)
    ax = get_axes(ax)
    np.add.at(counts, tuple(codes.reshape(2, -1)), 1)
    ax.imshow(counts, cmap="Blues")
    if len(classes) <= _MAX_ANNOTATED_CLASSES:
        font_size = min(11, 140 / len(classes))
        for row, col in np.argwhere(counts).tolist():
            color = "white" if 2 * counts[row, col] > counts.max() else "black"
            text = str(counts[row, col])
            ax.text(col, row, text, ha="center", va="center", color=color, fontsize=font_size)
        names = [escape_label(label) for label in classes]
        ax.set_xticks(range(len(names)), names, **get_tick_rotation(names, max_characters=36))
        ax.set_yticks(range(len(names)), names)
    ax.set(xlabel="predicted", ylabel="true")
    return ax


def residuals(truth: ArrayLike, predicted: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Plot the residuals y − ŷ against the predictions ŷ.

    Parameters
    ----------
    truth, predicted : array-like of shape (n_samples,)
        The targets y and the predictions ŷ.
    ax : Axes, optional
    """
    ax = get_axes(ax)
    draw_points(ax, np.c_[predicted, np.subtract(truth, predicted)])
    ax.axhline(0, color="black", linewidth=1)
    ax.set(xlabel="predicted", ylabel="true − predicted")
    return ax


def reliability(probability: ArrayLike, happened: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Plot the observed frequency of events against their predicted probability.

    Bars are Wilson's 95% intervals. Calibrated probabilities lie on the diagonal.

    Parameters
    ----------
    probability : array-like of shape (n_samples,)
        The predicted probability of each event.
    happened : array-like of bool, of shape (n_samples,)
        Whether each event occurred.
    ax : Axes, optional
    """
    p = np.asarray(probability, np.float64)
    ax = get_axes(ax)
    n_bins = int(np.clip(len(p) // _SAMPLES_PER_BIN, 4, 10))
    _, bins, bin_sizes = np.unique(
        np.minimum(p * n_bins, n_bins - 1).astype(int), return_inverse=True, return_counts=True
    )
    mean_probability = np.bincount(bins, p) / bin_sizes
    frequency = np.bincount(bins, np.asarray(happened, float)) / bin_sizes
    # Wilson's interval with z = 2.
    center = (bin_sizes * frequency + 2) / (bin_sizes + 4)
    half_width = 2 * np.sqrt(bin_sizes * frequency * (1 - frequency) + 1) / (bin_sizes + 4)
    ax.plot([0, 1], [0, 1], color="gray", linewidth=1)
    ax.vlines(mean_probability, center - half_width, center + half_width)
    ax.plot(mean_probability, frequency, "o")
    ax.set(xlabel="predicted probability", ylabel="observed frequency")
    return ax
