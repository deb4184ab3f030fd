"""`TableModel`: a tuned and scored model of one column of a raw table."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, Literal, Self

import pandas as pd
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from mercer.backends.dask import is_collection
from mercer.backends.runtime.progress import show_progress_bar
from mercer.base.estimator import Estimator
from mercer.base.parameters import Positive, Verbose, declare_parameters
from mercer.columns.checks import skip_column_checks
from mercer.columns.column_types import select_features
from mercer.columns.reading import Reading
from mercer.columns.schema import Schema
from mercer.tables.choices import approximate_if_large, is_classifier_name
from mercer.tables.dataset import DROPPED_LEVELS_NOTE, LabeledRows, TableDataset, read_dataset
from mercer.tables.evaluation import (
    FoldPredictions,
    compute_scores,
    concatenate_field,
    evaluate_fold,
    fit_calibration,
)
from mercer.tables.holdout import FitPlan, plan_in_memory, plan_on_dask
from mercer.tables.leaks import find_leaking_columns
from mercer.tables.partitions import PartitionedTable
from mercer.tables.pipelines import build_pipeline, tune_pipeline
from mercer.tables.predictions import predict_columns

_MAX_LISTED_OUTLIERS = 20  # rows, in a note


@declare_parameters
class TableModel(Estimator, stored_as="TableModel"):
    """target ≈ f(the other columns), with the columns read, encoded and tuned for.

    Up to 2,000 rows, each fifth is scored by a model that was tuned and fitted on the rest. With
    more, one fifth is, up to 20,000 rows. The final model is fitted on all the rows.

    Parameters
    ----------
    target : str
        The column to predict.
    task : {"classification", "regression"}, optional
        By default text, and up to 10 (in a large table, 30) distinct integers, are classes.
    model : str, optional
        By default "auto": `AutoKernelRegressor` or `AutoKernelClassifier`. With a `kernel`,
        wide sparse rows, or `parameters` other than "device", "cache_size" and "verbose", it is
        "ridge" or "svc"; for classes in over 50,000 rows, "lssvc".
    kernel : str, optional
        The kernel on numbers and categories, for any model but "auto"; by default "rbf".
    parameters : dict, optional
        Parameters of the model or its kernel, which are then not tuned.
    ignore, categorical : list of str
        Columns to leave out, and columns of numbers that stand for categories.
    kinds : dict, optional
        The kinds of some columns, instead of the inferred ones: "number", "date",
        "time", "category", "sequence", "text", "vector" or "ID".
    group : str, optional
        A column that names each row's subject. No subject is in both the fitted and the scored
        rows, in the tuning or in the scores. It is no feature, unless `kinds` names it or there is
        no other.
    time : str, optional
        A column of dates or numbers. Rows are scored by a model of earlier rows only. It is a
        feature too, unless `ignore` names it.
    time_budget : float, optional
        Seconds for all the tuning, or for all the fits of "auto".
    verbose : bool, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    task_ : str
    kinds_ : dict
        The kind of each column.
    notes_ : list of str
        What a user might not expect about how the columns were read.
    missing_cells_ : dict
        How many numbers or dates were missing, in each column that lacked some.
    leaks_ : list of str
        The columns that alone predict the target almost perfectly.
    n_duplicates_ : int
        The number of rows that duplicate earlier ones.
        None is scored by a model of its original.
    conventions_ : dict
        The decimal mark, date order and unit of the columns, for a table that does not show them.
    schema_ : Schema or None
        The levels and statistics of the typed columns, against which new tables are checked.
    pipeline_ : Pipeline
        The encoder and the estimator.
    search_ : KernelSearchCV or None
        The search that chose the parameters.
    scores_, baseline_ : dict
        Held-out scores of the model, and of the most frequent class or the mean.
    linear_ : dict or None
        For "auto", those of a ridge or logistic regression.
    claims_ : ndarray of shape (n_held_out, 2) or None
        For "auto", each held-out row's 90% interval; or the probability of the second of two
        classes, or of the most probable of more, and whether that is the true class.
    held_out_ : tuple
        The true and the predicted targets behind the scores.
    n_rows_, n_without_target_ : int
        The numbers of rows that were used, and that had no target.

    Examples
    --------
    >>> import pandas as pd
    >>> from mercer.tables import TableModel
    >>> weights = [f"{kg} kg" for kg in (3, 4, 5, 4, 3, 5, 21, 30, 25, 28, 22, 26)]
    >>> table = pd.DataFrame({"weight": weights, "pet": ["cat"] * 6 + ["dog"] * 6})
    >>> model = TableModel("pet", parameters={"C": 1, "gamma": 1}).fit(table)
    >>> model.kinds_, model.scores_["accuracy"]
    ({'weight': 'number'}, 1.0)
    >>> model.predict(pd.DataFrame({"Weight": ["27 kg"]}))["prediction"].tolist()
    ['dog']
    """

    target: str
    _: KW_ONLY
    task: Literal["classification", "regression"] | None = None
    model: str | None = None
    kernel: str | None = None
    parameters: Mapping[str, Any] | None = None
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    kinds: Mapping[str, str] | None = None
    group: str | None = None
    time: str | None = None
    time_budget: Positive | None = None
    verbose: Verbose = False

    def fit(self, table: pd.DataFrame, reading: Reading | None = None) -> Self:  # type: ignore[override]
        """Read, tune, score and fit a table.

        Parameters
        ----------
        table : DataFrame
            Such as `mercer.io.read_table` returns, or a Dask data frame.
        reading : Reading, optional
            Options for parsing its values.
        """
        with (
            self._replace_fitted_state(),
            skip_column_checks(),
            show_progress_bar("Fitting", self.verbose) as report_progress,
        ):
            plan, n_table_rows = self._plan_fits(table, reading or Reading())
            template, fixed_names = self._build_template(plan.nominal_rows)
            results = []
            for number, step in enumerate(plan.steps, 1):
                if step.tuning_rows is not None:
                    tuning_rows = step.tuning_rows
                    pipeline = self._tune_template(template, fixed_names, tuning_rows, plan)
                self.pipeline_ = step.fit_pipeline(clone(pipeline))
                if step.test_rows is not None:
                    feature_types = select_features(self.kinds_)
                    results.append(
                        evaluate_fold(self.pipeline_, feature_types, tuning_rows, *step.test_rows)
                    )
                report_progress(number / len(plan.steps))
            self.n_rows_ = plan.count_rows()
            self.n_without_target_ = n_table_rows - self.n_rows_
            self._record_scores(results)
            self._note_outliers(None if is_collection(table) else self._row_labels)
            del self._row_labels
        return self

    def _plan_fits(self, table: pd.DataFrame, reading: Reading) -> tuple[FitPlan, int]:
        """Read `table`, and return the plan of the fits and the number of its rows."""
        if not is_collection(table):
            dataset = self._read_table(table, reading)
            return plan_in_memory(dataset.rows, bool(self.time)), len(table)
        if self.group and self.time:
            raise ValueError(
                "On Dask, rows are held out by group or by time, not by both; got "
                f"group={self.group!r} and time={self.time!r}."
            )
        partitioned = PartitionedTable(table)
        plan = plan_on_dask(
            partitioned,
            lambda sample, consecutive_rows: self._read_table(sample, reading, consecutive_rows),
            bool(self.group or self.time),
        )
        return plan, partitioned.n_rows

    def _read_table(
        self, table: pd.DataFrame, reading: Reading, consecutive_rows: pd.DataFrame | None = None
    ) -> TableDataset:
        """Parse `table` with `reading`, and set the attributes that describe its columns.

        If `table` is a random sample, `consecutive_rows` has some adjacent rows, in which a column
        of row numbers can be recognized.
        """
        if self.task is None:
            is_classification = is_classifier_name(self.model)
        else:
            is_classification = self.task == "classification"
        table = _ensure_unique_index(table)
        dataset = read_dataset(self, table, reading, is_classification, consecutive_rows)
        X, y, constraints = dataset.rows
        is_classification = dataset.reader.target.is_classification
        feature_types = dataset.reader.feature_types
        self.task_ = "classification" if is_classification else "regression"
        self.kinds_ = dataset.column_types
        self.notes_ = dataset.notes
        self._row_labels = X.index
        self.missing_cells_ = {name: int(count) for name, count in X.isna().sum().items() if count}
        distinct = constraints.find_distinct()
        self.n_duplicates_ = len(y) - len(distinct)
        rows = distinct if self.n_duplicates_ else slice(None)
        self.leaks_ = find_leaking_columns(X.iloc[rows], feature_types, y[rows], is_classification)
        self.conventions_ = copy.deepcopy(reading.conventions)
        self.missing_ = list(reading.missing)
        self.schema_ = None
        # LIBSVM text has neither levels nor missing values.
        if not table.attrs.get("libsvm") and "sparse" not in feature_types.values():
            types_by_label = {str(name): value for name, value in feature_types.items()}
            self.schema_ = Schema.infer_from(X.rename(columns=str), types_by_label)[0]
        return dataset

    def _build_template(self, n_rows: float) -> tuple[Pipeline, set[str]]:
        """Return the untuned pipeline for `n_rows` rows, and the names of its fixed parameters."""
        template, fixed_names = build_pipeline(
            self.model,
            self.kernel,
            self.parameters or {},
            select_features(self.kinds_),
            self.task_ == "classification",
            n_rows,
        )
        if template[-1].capabilities.takes_tables:  # and so uses every level
            self.notes_ = [note for note in self.notes_ if not note.endswith(DROPPED_LEVELS_NOTE)]
        return template, fixed_names

    def _tune_template(
        self, template: Pipeline, fixed_names: set[str], rows: LabeledRows, plan: FitPlan
    ) -> Pipeline:
        """Tune the pipeline `template` on `rows`, set `search_`, and return an unfitted clone.

        The parameters `fixed_names` keep their values. `plan` gives the number of fits that share
        the time budget, and the number of rows by which an approximation is chosen.
        """
        n_searches = sum(step.tuning_rows is not None for step in plan.steps)
        time_budget = self.time_budget and self.time_budget / n_searches
        pipeline, self.search_ = tune_pipeline(template, fixed_names, rows, time_budget)
        encoder, model = pipeline
        approximate_if_large(model, plan.nominal_rows, rows.X, encoder)
        if hasattr(model, "probability") and plan.nominal_rows < math.inf:
            model.probability = (self.parameters or {}).get("probability", True)
        if self.time_budget and "time_budget" in model.get_params():
            model.set_params(time_budget=self.time_budget / len(plan.steps))
        return pipeline

    def _record_scores(self, results: list[FoldPredictions]) -> None:
        """Set the held-out predictions, the scores and the calibration from fold `results`."""
        y_true = concatenate_field(results, "y_true")

        def score_field(name: str) -> dict[str, float]:
            """Return the scores of the predictions in the field `name` of `results`."""
            y_pred = concatenate_field(results, name)
            return compute_scores(y_true, y_pred, self.task_ == "classification")

        has_linear = results[0].y_linear is not None
        self.held_out_ = (y_true, concatenate_field(results, "y_pred"))
        self.scores_ = score_field("y_pred")
        self.baseline_ = score_field("y_constant")
        self.linear_ = score_field("y_linear") if has_linear else None
        self.claims_ = concatenate_field(results, "uncertainty") if has_linear else None
        self.calibration_ = fit_calibration(self.pipeline_, results)

    def _note_outliers(self, row_labels: pd.Index | None) -> None:
        """Add a note to `notes_` on the rows that the fit excluded for their extreme targets.

        They are named by `row_labels`, the index of the training rows, or counted if it is None.
        """
        indices = getattr(self.pipeline_[-1], "outliers_", ())
        if not len(indices):
            return
        if row_labels is None:
            location = f"{len(indices)} rows"
        else:
            listed = ", ".join(map(str, row_labels[indices][:_MAX_LISTED_OUTLIERS]))
            location = f"{row_labels.name or 'row'} {listed}"
        self.notes_.insert(
            0,
            f"{self.target} is far beyond all its other values on {location}: left out of the fit",
        )

    def typed(self, table: pd.DataFrame, reading: Reading | None = None) -> pd.DataFrame:
        """Return the feature columns of `table`, found by name and parsed as in the fit.

        A `reading` gains the missing values and conventions of the fit. Its own take priority.
        """
        check_is_fitted(self)
        reading = reading or Reading()
        reading.missing = list(dict.fromkeys([*reading.missing, *self.missing_]))
        for setting, values in self.conventions_.items():
            reading.conventions[setting] = values | reading.conventions.get(setting, {})
        return reading.typed(_ensure_unique_index(table), select_features(self.kinds_))

    def check_columns(self, tables: Iterable[pd.DataFrame]) -> None:
        """Raise if a column is empty, or has only unseen levels, in all the batches of a table.

        `predict` checks each table that it is given, unless it is inside `skip_column_checks`.

        Parameters
        ----------
        tables : iterable of DataFrame
            Batches from `typed`. They are read only until each column has shown a known value.
        """
        if self.schema_ is not None:
            self.schema_.check_values(tables)

    def predict(
        self,
        table: pd.DataFrame,
        reading: Reading | None = None,
        *,
        probabilities: bool = False,
        deviations: bool = False,
        interval: float | None = None,
    ) -> pd.DataFrame:
        """Predict each row of a table.

        Parameters
        ----------
        table : DataFrame
        reading : Reading, optional
            Options for parsing its values.
        probabilities : bool, default=False
            Whether to add a column for each class. Those of "svc" and "nusvc" come from
            ``probability=True``. For a classifier that has none of its own, they come from a
            logistic regression on its held-out decision values.
        deviations : bool, default=False
            Whether to add the column "deviation", for "gp" or "spline".
        interval : float, optional
            A coverage such as 0.9. It adds the columns "lower" and "upper", between which that
            fraction of the targets lie.

        Returns
        -------
        DataFrame
            The column "prediction" and the requested ones, with the index of `table`.
        """
        X = self.typed(table, reading)
        if self.schema_ is not None:
            self.schema_.check_table(X)
        with skip_column_checks():
            columns = predict_columns(
                self.pipeline_,
                self.calibration_,
                X,
                probabilities=probabilities,
                deviations=deviations,
                interval=interval,
            )
        return pd.DataFrame(columns, table.index)


def _ensure_unique_index(table: pd.DataFrame) -> pd.DataFrame:
    return table if table.index.is_unique else table.reset_index(drop=True)
