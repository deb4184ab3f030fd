"""The summary of a fitted table model, as JSON data and as text."""

import math
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from mercer.cli.output import escape_control_characters
from mercer.columns.column_types import FEATURE_TYPES
from mercer.tables import TableModel
from mercer.tables.evaluation import INTERVAL_COVERAGE

_MAX_LISTED_NAMES = 50  # under one heading
_MAX_LISTED_CLASSES = 12
_MAX_LISTED_IMPORTANCES = 8
_MIN_LISTED_IMPORTANCE = 0.01
#: A column is suspect if it has more of the importance than this, among enough columns.
_MAX_PLAUSIBLE_IMPORTANCE = 0.9
_MIN_COMPARED_COLUMNS = 5
_SCORES_IN_TARGET_UNITS = ("rmse", "mae")
#: The options that give a column a role instead of a type.
_ROLE_OPTIONS = {"group": "--group", "order": "--time"}
_TEXT_WIDTH = 78  # characters, after the heading

#: A heading and its text.
type SummaryEntry = tuple[str, str]


class IntervalSummary(TypedDict):
    """The nominal `coverage` of intervals, the fraction `covered`, and their median `width`."""

    coverage: float
    covered: float
    width: float


class ModelSummary(TypedDict):
    """The output of ``mercer fit --json``. Its keys are a public interface."""

    target: str
    task: str
    classes: list[str] | None
    rows: int
    rows_without_target: int
    duplicate_rows: int
    columns: dict[str, str]
    ignored: list[str]
    missing_cells: dict[str, int]
    notes: list[str]
    leaks: list[str]
    group: str | None
    time: str | None
    model: str
    loss: str | None
    kernel: str | None
    tuned: dict[str, Any]
    cells_searched: int
    approximation: str | None
    held_out_rows: int
    scores: dict[str, float]
    linear: dict[str, float] | None
    baseline: dict[str, float]
    importances: dict[str, float] | None
    interval: IntervalSummary | None


def summarize_model(model: TableModel) -> ModelSummary:
    """Return the summary of a fitted `model`, as data that can be written as JSON."""
    estimator = model.pipeline_[-1]
    search = model.search_
    best_params = search.best_params_ if search else {}
    classes = getattr(estimator, "classes_", None)
    approximation = getattr(estimator, "approximation_", None)
    importances = None
    if hasattr(estimator, "effect"):
        pairs = zip(estimator.kinds_, estimator.feature_importances_.tolist(), strict=True)
        importances = dict(sorted(pairs, key=lambda pair: -pair[1]))
    return {
        "target": model.target,
        "task": model.task_,
        "classes": None if classes is None else [str(label) for label in classes],
        "rows": model.n_rows_,
        "rows_without_target": model.n_without_target_,
        "duplicate_rows": model.n_duplicates_,
        "columns": {str(name): column_type for name, column_type in model.kinds_.items()},
        "ignored": [str(name) for name in model.ignore],
        "missing_cells": {str(name): count for name, count in model.missing_cells_.items()},
        "notes": model.notes_,
        "leaks": [str(name) for name in model.leaks_],
        "group": model.group,
        "time": model.time,
        "model": type(estimator).__name__,
        "loss": getattr(estimator, "loss_", None),
        "kernel": _shorten_repr(repr(estimator.kernel_)) if hasattr(estimator, "kernel_") else None,
        "tuned": {
            name.split("__")[-1]: np.asarray(value).tolist() for name, value in best_params.items()
        },
        "cells_searched": len(search.cv_results_["params"]) if search else 0,
        "approximation": approximation and _describe_approximation(approximation),
        "held_out_rows": len(model.held_out_[0]),
        "scores": model.scores_,
        "linear": model.linear_,
        "baseline": model.baseline_,
        "importances": importances,
        "interval": _summarize_intervals(model),
    }


def _shorten_repr(text: str) -> str:
    """Put a kernel's repr `text` on one line, abbreviate index arrays, and round the floats."""
    text = " ".join(text.split())
    text = re.sub(
        r"array\(\[ ?(\d+),[\d,. ]* (\d+)\](?:, shape=\(\d+,\))?\)", r"[\1, ..., \2]", text
    )
    return re.sub(r"\d+\.\d{4,}(e-?\d+)?", lambda match: f"{float(match[0]):.4g}", text)


def _describe_approximation(approximation: Any) -> str:
    """Return the name and the size of a `Vecchia` or `Nystroem` `approximation`."""
    if hasattr(approximation, "n_neighbors"):
        return f"Vecchia, {approximation.n_neighbors} neighbours"
    return f"Nystroem, {approximation.n_components} centres"


def _summarize_intervals(model: TableModel) -> IntervalSummary | None:
    """Return the coverage and width of `model`'s held-out intervals, or None if it has none.

    Intervals with an infinite bound also give None.
    """
    if model.claims_ is None or model.task_ != "regression" or np.isinf(model.claims_).any():
        return None
    lower, upper = model.claims_.T
    y_true = model.held_out_[0]
    return {
        "coverage": INTERVAL_COVERAGE,
        "covered": float(np.mean((lower <= y_true) & (y_true <= upper))),
        "width": float(np.median(upper - lower)),
    }


def _format_number(value: float, reference: float) -> str:
    """Format `value` with as many decimals as give `reference` four significant digits."""
    if not 1e-4 <= abs(reference) < 1e12:
        return f"{value:z.4g}"
    n_decimals = max(0, 3 - math.floor(math.log10(abs(reference))))
    return f"{value:z,.{n_decimals}f}"


def _join_names(names: Sequence[str], max_names: int = _MAX_LISTED_NAMES) -> str:
    """Join the first `max_names` of `names` with commas, and count the rest."""
    n_omitted = len(names) - max_names
    suffix = f" and {n_omitted:,} more (--json lists all)" if n_omitted > 0 else ""
    return ", ".join(names[:max_names]) + suffix


def describe_column_types(column_types: Mapping[str, str]) -> Iterator[SummaryEntry]:
    """Yield the names of the columns of each type in `column_types`, with the used types first."""
    for column_type in sorted(
        dict.fromkeys(column_types.values()), key=lambda t: t not in FEATURE_TYPES
    ):
        names = [name for name in column_types if column_types[name] == column_type]
        if column_type in FEATURE_TYPES:
            yield f"As {column_type}", _join_names(names)
        else:
            yield f"Left out ({_ROLE_OPTIONS.get(column_type, column_type)})", _join_names(names)


def describe_notes(notes: Sequence[str]) -> Iterator[SummaryEntry]:
    """Yield a (heading, text) pair for each of the first `_MAX_LISTED_NAMES` `notes`."""
    yield from (("Note", note) for note in notes[:_MAX_LISTED_NAMES])
    if len(notes) > _MAX_LISTED_NAMES:
        yield "Note", f"--json lists all {len(notes):,} notes"


def describe_leak(summary: ModelSummary) -> str | None:
    """Return a warning about the columns in `summary` that may leak the target, or None."""
    hint = "Use --ignore on a column that is not known at prediction."
    if leaks := summary["leaks"]:
        verb = "alone predicts" if len(leaks) == 1 else "each alone predict"
        return f"{_join_names(leaks)} {verb} the target almost perfectly. {hint}"
    if len(importances := summary["importances"] or {}) >= _MIN_COMPARED_COLUMNS:
        name, importance = next(iter(importances.items()))
        if importance > _MAX_PLAUSIBLE_IMPORTANCE:
            return f"The model depends almost entirely on {name}. {hint}"
    return None


def _describe_data(summary: ModelSummary) -> Iterator[SummaryEntry]:
    """Yield (heading, text) pairs on the target, the rows and the columns in `summary`."""
    task = summary["task"]
    if classes := summary["classes"] or []:
        task += f" of {len(classes)} classes: {_join_names(classes, _MAX_LISTED_CLASSES)}"
    yield "Target", f"{summary['target']} ({task})"
    rows = f"{summary['rows']:,}"
    if n_unlabeled := summary["rows_without_target"]:
        rows += f"; {n_unlabeled:,} more had no target and were left out"
    yield "Rows", rows
    if n_duplicates := summary["duplicate_rows"]:
        yield (
            "Duplicates",
            f"{n_duplicates:,} rows are copies of others; no row is scored by a model that was "
            "fitted on its copy",
        )
    for label in {"NA", "NULL"}.intersection(classes):
        yield "Note", f"{label} is read as a class; use --missing {label} if it is a missing value"
    yield from describe_column_types(summary["columns"])
    if summary["ignored"]:
        yield "Left out (--ignore)", _join_names(summary["ignored"])
    if missing_counts := summary["missing_cells"]:
        heading = "Has missing numbers" if summary["importances"] else "Filled with the mean"
        yield heading, _join_names([f"{name} ({n:,})" for name, n in missing_counts.items()])
    yield from describe_notes(summary["notes"])


def describe_fit(summary: ModelSummary) -> Iterator[SummaryEntry]:
    """Yield (heading, text) pairs from `summary` on the parsed table and the chosen model."""
    yield from _describe_data(summary)
    if warning := describe_leak(summary):
        yield "Check", warning
    constraints = []
    if summary["group"]:
        constraints.append(f"of a {summary['group']} that the fit has not seen")
    if summary["time"]:
        constraints.append(f"later in {summary['time']} than the fitted ones")
    if constraints:
        yield "Scored on", "rows " + ", and ".join(constraints)
    model = summary["model"]
    if kernel := "a learned kernel" if summary["importances"] else summary["kernel"]:
        model += f" on {kernel:.200}"
    if summary["loss"] not in (None, "squared_error"):
        model += f", with the {summary['loss']} loss"
    yield "Model", model
    if tuned := summary["tuned"]:
        values = ", ".join(f"{name} = {np.mean(value):.3g}" for name, value in tuned.items())
        yield "Tuned", f"{values} (best of {summary['cells_searched']})"
    if summary["approximation"]:
        yield "Approximation", f"{summary['approximation']}, as an exact fit would take too long"


def describe_coverage(interval: IntervalSummary) -> str:
    """Describe the held-out coverage and width in `interval`, in one sentence."""
    width = _format_number(interval["width"], interval["width"])
    return (
        f"{interval['coverage']:.0%} intervals covered {interval['covered']:.1%} of the held-out "
        f"targets; their median width is {width}"
    )


def tabulate_scores(summary: ModelSummary) -> list[list[str]]:
    """Return a header and a row for each score: of the model, a linear model, and a constant."""
    columns = {"model": summary["scores"]}
    if summary["linear"]:
        columns["linear"] = summary["linear"]
    columns["baseline"] = summary["baseline"]
    rows = [["", *columns]]
    for name, model_score in summary["scores"].items():
        reference = model_score if name in _SCORES_IN_TARGET_UNITS else 0.1
        values = [_format_number(scores[name], reference) for scores in columns.values()]
        rows.append([name, *values])
    return rows


def format_entries(entries: Iterable[SummaryEntry]) -> Iterator[str]:
    """Yield the lines of `entries` for a terminal, with each text wrapped beside its heading."""
    for heading, text in entries:
        text = escape_control_characters(text)
        lines = textwrap.wrap(text, _TEXT_WIDTH, break_long_words=False, break_on_hyphens=False)
        for index, line in enumerate(lines):
            label = "" if index else f"{heading}:"
            yield f"{label:<21} {line}"


def format_summary(summary: ModelSummary) -> Iterator[str]:
    """Yield the lines of the whole `summary` for a terminal."""
    yield from format_entries(describe_fit(summary))
    importances = [
        f"{name} {importance:.0%}"
        for name, importance in (summary["importances"] or {}).items()
        if importance >= _MIN_LISTED_IMPORTANCE
    ]
    if importances:
        listed = ", ".join(importances[:_MAX_LISTED_IMPORTANCES])
        yield from format_entries([("Most important", listed)])
    yield ""
    rows = tabulate_scores(summary)
    column_width = max(12, *(len(value) + 2 for _, *values in rows for value in values))
    for name, *values in rows:
        heading = f"  {name}" if name else f"Held-out ({summary['held_out_rows']:,} rows)"
        yield f"{heading:<24}" + "".join(f"{value:>{column_width}}" for value in values)
    if summary["interval"]:
        yield from ("", describe_coverage(summary["interval"]) + ".")
