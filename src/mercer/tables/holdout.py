"""The sequence of fits that scores a table model and then fits all rows, in memory or on Dask."""

import math
from collections.abc import Callable
from typing import NamedTuple

import pandas as pd
from sklearn.pipeline import Pipeline

from mercer.backends.arrays import Array, Index, Samples
from mercer.tables.dataset import LabeledRows, TableDataset
from mercer.tables.duplicates import find_originals
from mercer.tables.partitions import PartitionedTable

_MAX_NESTED_ROWS = 2000  # up to which every fold is tuned and scored
_MAX_HELD_OUT_ROWS = 20_000  # on Dask, also the size of the samples that reach the client
_HELD_OUT_FRACTION = 0.2


class FitStep(NamedTuple):
    """One fit of a `FitPlan`.

    Attributes
    ----------
    tuning_rows : LabeledRows or None
        The rows to tune on. None keeps the parameters of the previous step.
    fit_pipeline : callable
        Fits a pipeline on the training rows, and returns it.
    test_rows : tuple or None
        The held-out X and y.
    """

    tuning_rows: LabeledRows | None
    fit_pipeline: Callable[[Pipeline], Pipeline]
    test_rows: tuple[pd.DataFrame, Array] | None = None


class FitPlan(NamedTuple):
    """The fits of a table model.

    Attributes
    ----------
    steps : list of FitStep
        Those that score the model, and last the one on all the rows.
    nominal_rows : float
        The number of rows by which a model and its approximation are chosen. Infinite on Dask.
    count_rows : callable
        Returns the number of rows that have a target, once the steps have run.
    """

    steps: list[FitStep]
    nominal_rows: float
    count_rows: Callable[[], int]


def plan_in_memory(rows: LabeledRows, is_time_ordered: bool) -> FitPlan:
    """Plan nested cross-validation if `rows` are few, and otherwise one held-out fold.

    If `is_time_ordered`, that fold is the latest.
    """
    X, y, constraints = rows
    if not (folds := constraints.build_folds()):
        raise ValueError(
            "No rows can be held out: there are too few groups or distinct times, or the remaining "
            "rows would have only one class."
        )
    is_nested = len(y) <= _MAX_NESTED_ROWS
    if not is_nested:
        train, test = folds[-1 if is_time_ordered else 0]
        folds = [(train, test[:_MAX_HELD_OUT_ROWS])]

    def build_step(train: Index, test: Index) -> FitStep:
        """Return the step that tunes and fits on the rows `train`, and scores the rows `test`."""
        training = LabeledRows(X.iloc[train], y[train], constraints.take_rows(train))
        return FitStep(
            training, lambda pipeline: pipeline.fit(training.X, training.y), (X.iloc[test], y[test])
        )

    final_step = FitStep(rows if is_nested else None, lambda pipeline: pipeline.fit(X, y))
    return FitPlan([*(build_step(*fold) for fold in folds), final_step], len(y), lambda: len(y))


def plan_on_dask(
    table: PartitionedTable,
    read_dataset: Callable[[pd.DataFrame, pd.DataFrame], TableDataset],
    has_group_or_time: bool,
) -> FitPlan:
    """Plan fits on all the rows of `table`, with types, encoding and parameters from a sample.

    `read_dataset` takes a random sample and some consecutive rows. With `has_group_or_time`, the
    held-out rows are whole groups, or the latest.
    """
    sampling_rate = min(1.0, _MAX_HELD_OUT_ROWS / max(table.n_rows, 1))
    sample = table.sample_rows(0, sampling_rate)
    held_out_fraction = min(_HELD_OUT_FRACTION, sampling_rate)
    dataset = read_dataset(sample, table.read_head(_MAX_HELD_OUT_ROWS))
    reader = dataset.reader
    if has_group_or_time:
        table.rank_by(reader.compute_holdout_keys, sample)
    elif dataset.rows.constraints.originals is not None:
        table.rank_by(reader.hash_examples, sample)
    sample = table.sample_rows(held_out_fraction, 1.0, sampling_rate / (1 - held_out_fraction))
    if not len(sample):
        raise ValueError("No rows can be held out: there are too few groups or times.")
    X_sample, y_sample, constraints = reader.read_rows(sample)
    constraints = constraints._replace(originals=find_originals(X_sample, y_sample))
    fitted_targets: Samples = None  # the Dask array of the latest fit

    def fit_pipeline(pipeline: Pipeline, min_rank: float) -> Pipeline:
        """Fit the encoder on the sample, and the estimator on all rows that are not held out.

        Each row has a rank in [0, 1), and those below `min_rank` are held out.
        """
        nonlocal fitted_targets
        encoder = pipeline[0].fit(X_sample, y_sample)

        def encode_partition(partition: pd.DataFrame) -> tuple[Samples, Array]:
            X, y, _ = reader.read_rows(partition)
            return encoder.transform(X), y

        X, fitted_targets = table.encode_rows(encode_partition, sample.iloc[:1], min_rank)
        pipeline[-1].fit(X, fitted_targets)
        return pipeline

    X_test, y_test, _ = reader.read_rows(table.sample_rows(0, held_out_fraction))
    scoring_step = FitStep(
        LabeledRows(X_sample, y_sample, constraints),
        lambda pipeline: fit_pipeline(pipeline, held_out_fraction),
        (X_test, y_test),
    )
    final_step = FitStep(None, lambda pipeline: fit_pipeline(pipeline, 0.0))
    return FitPlan(
        [scoring_step, final_step], math.inf, lambda: len(fitted_targets.compute_chunk_sizes())
    )
