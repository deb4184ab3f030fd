"""The encoding of class labels as integer codes, and class weights."""

from collections.abc import Hashable

import numpy as np
from sklearn.utils.multiclass import type_of_target

from mercer.backends.arrays import Array, Index
from mercer.backends.dataset import Dataset

MAX_CLASSES = 1000  # one-against-one then has half a million machines
# y is taken for an ID column if it has more classes than this, and nearly one for each row.
_MIN_ID_CLASSES = 200
_MIN_ID_FRACTION = 0.9


def encode_classes(
    data: Dataset, class_weight: dict[Hashable, float] | str | None = None
) -> tuple[Array, Array, Dataset]:
    """Replace the labels of `data` with integer codes, and apply `class_weight` to its weights.

    Returns
    -------
    classes : ndarray of shape (n_classes,)
        The sorted labels that have positive weight.
    factors : ndarray of shape (n_classes,)
        The factor on the weights of each class.
    encoded : Dataset
        The rows of positive weight, whose targets are indices into `classes`.
    """
    n_samples = data.size

    def sum_partition(partition: Dataset) -> list[tuple[Array, Array]]:
        classes, totals = _sum_weights_by_label(partition.y, partition.w)
        _check_class_count(len(classes), n_samples)
        return [(classes, totals)]

    partial_sums = data.reduce(sum_partition)
    classes, totals = partial_sums[0]
    if len(partial_sums) > 1:
        labels, weights = map(np.concatenate, zip(*partial_sums, strict=True))
        classes, totals = _sum_weights_by_label(labels, weights)
    has_weight, factors = _compute_class_factors(classes, totals, n_samples, class_weight)

    def encode_partition(partition: Dataset) -> tuple[Index, Array]:
        codes = np.searchsorted(classes, partition.y)
        return (np.cumsum(has_weight) - 1)[codes], partition.w * factors[codes]

    return classes[has_weight], factors[has_weight], data.map(encode_partition)


def _sum_weights_by_label(y: Array, weights: Array) -> tuple[Array, Array]:
    """Validate the labels `y`, and return the sorted distinct ones with their total `weights`."""
    if y.dtype == object and any(label is None for label in y):
        raise ValueError("y has missing labels. Leave out the rows where it is None.")
    if y.dtype.kind not in "biuUS":
        target_type = type_of_target(y, input_name="y", raise_unknown=True)
        if target_type not in ("binary", "multiclass"):
            raise ValueError(
                f"Unknown label type: {target_type}. A classifier needs classes; for a numeric "
                "target, use a regressor."
            )
    classes, codes = np.unique(y, return_inverse=True)
    return classes, np.bincount(codes, weights)


def _check_class_count(n_classes: int, n_samples: int) -> None:
    """Raise ValueError if `n_classes` is over the limit, or suggests that y is an ID column."""
    is_id_column = n_classes > _MIN_ID_CLASSES and n_classes > _MIN_ID_FRACTION * n_samples
    if n_classes > MAX_CLASSES or is_id_column:
        raise ValueError(
            f"y has {n_classes:,} classes in {n_samples:,} rows. Is it an ID column, or a numeric "
            f"target? A classifier takes up to {MAX_CLASSES:,} classes, each with several rows."
        )


def _compute_class_factors(
    classes: Array, totals: Array, n_samples: int, class_weight: dict[Hashable, float] | str | None
) -> tuple[Array, Array]:
    """Return a mask of the `classes` that keep a positive weight, and the factor on each class.

    `totals` holds the total sample weight of each class. `class_weight` is a dict, "balanced" or
    None. Raise ValueError if fewer than two classes remain.
    """
    n_classes = int(np.count_nonzero(totals))
    _check_class_count(n_classes, n_samples)
    if class_weight is None:
        factors = np.ones(len(classes))
    elif isinstance(class_weight, str):
        factors = totals.sum() / (n_classes * np.where(totals > 0, totals, np.inf))
    else:
        factors = _look_up_class_weights(class_weight, classes.tolist())
    has_weight = totals * factors > 0
    if has_weight.sum() < 2:
        raise ValueError(
            f"The number of classes has to be greater than one; got {has_weight.sum()} class whose "
            "sample_weight and class_weight are not zero."
        )
    return has_weight, factors


def _look_up_class_weights(class_weight: dict[Hashable, float], classes: list[Hashable]) -> Array:
    """Validate `class_weight`, and return its value for each of `classes`, by default 1."""
    unknown = set(class_weight) - set(classes)
    if unknown and set(classes) - set(class_weight):
        raise ValueError(f"class_weight names {sorted(unknown, key=str)}, but y has {classes}.")
    factors = np.array([class_weight.get(label, 1.0) for label in classes], np.float64)
    if not (np.isfinite(factors) & (factors >= 0)).all():
        raise ValueError(f"class_weight must be finite and non-negative, not {class_weight}.")
    return factors
