"""Folds that respect groups, time order and duplicate rows."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mercer.tables.folds import FoldConstraints


@given(st.integers(2, 30), st.integers(2, 99), st.sampled_from(["group", "time", "both"]))
def test_folds_separate_groups_and_train_on_earlier_rows(n_groups, n_timestamps, split_by):
    rng = np.random.default_rng(n_groups)
    groups = rng.integers(n_groups, size=200)
    timestamps = rng.integers(n_timestamps, size=200).astype(float)
    folds = FoldConstraints(
        200,
        groups=None if split_by == "time" else groups,
        timestamps=None if split_by == "group" else timestamps,
    ).build_folds()
    assert folds
    for train, test in folds:
        assert split_by == "time" or not set(groups[train]) & set(groups[test])
        assert split_by == "group" or timestamps[train].max() < timestamps[test].min()
    tested = np.concatenate([test for _, test in folds])
    assert len(set(tested)) == len(tested)
    assert split_by != "group" or len(tested) == 200


def test_duplicates_in_other_groups_are_not_scored():
    originals = np.arange(200) % 150
    constraints = FoldConstraints(200, groups=np.arange(200) // 10, originals=originals)
    for train, test in constraints.build_folds():
        assert len(test)
        assert not set(originals[train]) & set(originals[test])
