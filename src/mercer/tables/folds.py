"""Cross-validation folds that respect classes, groups, time order and duplicate rows."""

from typing import NamedTuple

import numpy as np
from sklearn.model_selection import GroupKFold

from mercer.backends.arrays import Array, Index
from mercer.model_selection.sampling import draw_sampling_keys

#: The indices of the training rows and of the test rows.
type Fold = tuple[Index, Index]
N_FOLDS = 5


class FoldConstraints(NamedTuple):
    """What decides the fold of each row. An array that does not apply to the table is None.

    Attributes
    ----------
    n_rows : int
    classes, groups, timestamps : ndarray of shape (n_rows,) or None
    originals : ndarray of shape (n_rows,) or None
        The index of the row that each row duplicates, or its own.
    """

    n_rows: int
    classes: Array | None = None
    groups: Array | None = None
    timestamps: Array | None = None
    originals: Index | None = None

    def take_rows(self, indices: Index) -> FoldConstraints:
        """Return the constraints of the rows at `indices`."""
        arrays = (None if array is None else array[indices] for array in self[1:])
        return FoldConstraints(len(indices), *arrays)

    def find_distinct(self) -> Index:
        """Return the indices of the rows that do not duplicate earlier ones."""
        if self.originals is None:
            return np.arange(self.n_rows)
        return np.sort(np.unique(self.originals, return_index=True)[1])

    def build_folds(self) -> list[Fold]:
        """Return up to `N_FOLDS` folds, the last of which tests the most recent rows.

        No group or duplicated row is on both sides, and the training rows precede the test rows.
        """
        if self.groups is None and self.timestamps is None:
            return self.build_random_folds()
        all_rows = np.ones(self.n_rows, bool)
        masks = [(all_rows, all_rows)] * N_FOLDS
        if self.groups is not None:
            group_folds = _assign_group_folds(self.groups)
            n_group_folds = group_folds.max() + 1
            n_folds = n_group_folds if self.timestamps is None else N_FOLDS
            test_masks = (group_folds == fold % n_group_folds for fold in range(n_folds))
            masks = [(~test, test) for test in test_masks]
        if self.timestamps is not None:
            blocks = _assign_time_blocks(self.timestamps)
            masks = [
                (train & (blocks <= fold), test & (blocks == fold + 1))
                for fold, (train, test) in enumerate(masks)
            ]
        if (originals := self.originals) is not None:
            masks = [(train, test & ~np.isin(originals, originals[train])) for train, test in masks]
        rng = np.random.default_rng(0)
        folds = [
            (np.flatnonzero(train), rng.permutation(np.flatnonzero(test))) for train, test in masks
        ]
        return [(train, test) for train, test in folds if len(test) and self._can_train(train)]

    def build_random_folds(self) -> list[Fold]:
        """Return up to `N_FOLDS` random folds, stratified however few rows a class has."""
        originals = np.arange(self.n_rows) if self.originals is None else self.originals
        distinct = self.find_distinct()
        classes = None if self.classes is None else self.classes[distinct]
        order = np.argsort(draw_sampling_keys(classes, len(distinct)), kind="stable")
        if classes is not None:
            order = order[np.argsort(classes[order], kind="stable")]
        rng = np.random.default_rng(0)
        folds = []
        for fold in range(N_FOLDS):
            test = distinct[order[fold::N_FOLDS]]
            is_held_out = np.isin(originals, originals[test])
            duplicates = np.setdiff1d(np.flatnonzero(is_held_out), test)
            folds.append((np.flatnonzero(~is_held_out), rng.permutation(np.r_[test, duplicates])))
        return [(train, test) for train, test in folds if len(test) and self._can_train(train, 2)]

    def _can_train(self, indices: Index, min_rows: int = N_FOLDS) -> bool:
        """Return whether `indices` selects at least `min_rows` rows, and two of any classes."""
        classes = self.classes
        has_variety = classes is None or (classes[indices] != classes[indices[:1]]).any()
        return bool(len(indices) >= min_rows and has_variety)


def _assign_group_folds(groups: Array) -> Index:
    """Return a fold number for each row, such that rows with equal `groups` have the same one."""
    folds = np.zeros(len(groups), np.intp)
    n_folds = min(N_FOLDS, len(np.unique(groups)))
    if n_folds > 1:
        for fold, (_, test) in enumerate(GroupKFold(n_folds).split(folds, groups=groups)):
            folds[test] = fold
    return folds


def _assign_time_blocks(timestamps: Array) -> Index:
    """Number ``N_FOLDS + 1`` blocks of similar size in order. Equal `timestamps` share a block."""
    _, codes, counts = np.unique(timestamps, return_inverse=True, return_counts=True)
    mid_quantiles = (np.cumsum(counts) - counts / 2) / len(timestamps)
    blocks = (mid_quantiles * (N_FOLDS + 1)).astype(np.intp)
    return np.asarray(blocks[codes])
