"""The commands embed, outliers and smooth."""

import sys
from argparse import Namespace
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

import mercer
from mercer.backends.arrays import Array, Samples
from mercer.base.estimator import Estimator
from mercer.cli import inputs
from mercer.cli.output import print_result, save_figure, write_table
from mercer.cli.summary import describe_column_types, describe_notes, format_entries
from mercer.columns.column_types import QUANTITY_TYPES, select_features
from mercer.columns.names import find_column
from mercer.columns.raw_values import convert_to_strings
from mercer.io.readers.table import read_table
from mercer.kernels import RBF
from mercer.tables import Reading, TableEncoder
from mercer.tables.choices import approximate_if_large, configure_model
from mercer.tables.dataset import describe_inferences

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_EMBEDDINGS = {
    "pca": mercer.KernelPCA,
    "cca": mercer.KernelCCA,
    "fisher": mercer.KernelFisherDiscriminant,
    "eigenmaps": mercer.LaplacianEigenmaps,
}
#: With a small nu, a far row would support the boundary alone, and score no worse than rows on it.
_OUTLIER_NU = 0.5
_MAX_OUTLIER_FIT_ROWS = 50_000


class EncodedView(NamedTuple):
    """Some columns of a table: their fitted `encoder`, its output `X`, and how they were read."""

    encoder: TableEncoder
    X: Samples
    column_types: dict[str, str]
    notes: list[str]


def _encode_columns(
    table: pd.DataFrame, excluded: list[str], reading: Reading, options: Namespace
) -> EncodedView:
    """Infer the types of the columns of `table` other than `excluded`, and encode them.

    `reading` parses the values, and `options` has the user's --categorical and --kind.
    """
    categorical = inputs.resolve_columns(table, options.categorical)
    user_types = inputs.get_user_types(table, options)
    inferences = reading.verdicts(table, excluded, categorical, user_types)
    column_types = {name: inference.column_type for name, inference in inferences.items()}
    if not (feature_types := select_features(column_types)):
        raise ValueError(
            f"No column can be a feature; the kinds are {column_types}. Set a usable kind with "
            "--kind COL=KIND."
        )
    encoder = TableEncoder(feature_types)
    typed = reading.typed(table, feature_types)
    notes = list(describe_inferences(inferences, typed))
    return EncodedView(encoder, encoder.fit_transform(typed), column_types, notes)


def _apply_options(model: Estimator, encoder: TableEncoder, options: Namespace) -> None:
    """Set --kernel, --set and --device on `model`, whose input is the output of `encoder`."""
    configure_model(model, encoder, options.kernel or "rbf", inputs.get_model_parameters(options))
    model.set_params(verbose=sys.stderr.isatty())


def _summarize_fit(model: Estimator, *views: EncodedView) -> dict[str, Any]:
    """Return the JSON summary of a `model` fitted on `views`: one or two sets of columns."""
    summary: dict[str, Any] = {"model": type(model).__name__}
    if approximation := getattr(model, "approximation_", None):
        summary["approximation"] = repr(approximation)
    return summary | {
        "columns": list(views[0].encoder.kinds),
        "kinds": {name: value for view in views for name, value in view.column_types.items()},
        "notes": [note for view in views for note in view.notes],
    }


def _write_result(
    result: pd.DataFrame, table: pd.DataFrame, summary: Mapping[str, Any], options: Namespace
) -> None:
    """Write `result` after the --keep columns of `table`, and print `summary`."""
    write_table([inputs.prepend_input_columns(result, table, options.keep)], options)
    entries = [
        *describe_column_types(summary.get("kinds", {})),
        *describe_notes(summary.get("notes", [])),
    ]
    for name, value in summary.items():
        if name not in ("columns", "kinds", "notes"):
            entries.append((name.replace("_", " ").capitalize(), str(value)))
    print_result(summary, format_entries(entries), options, use_stderr=not options.output)


def _create_figure() -> tuple[Figure, Axes]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 5.5), layout="constrained")
    return figure, figure.subplots()


def run_embed(options: Namespace) -> None:
    """Embed the rows of the table ``options.data`` in ``options.components`` dimensions."""
    reader_options = inputs.get_reader_options(options, options.target, options.names)
    table = read_table(options.data, **reader_options)
    reading = inputs.create_reading(options)
    target = options.target or (table.attrs.get("libsvm") and "label")
    target = target and find_column(table, target)
    name_column = options.names and find_column(table, options.names)
    second_columns = inputs.resolve_columns(table, options.second)
    labels = convert_to_strings(table[target]).to_numpy(str) if target else None
    label_columns = [name for name in (name_column, target) if name]
    excluded = [*label_columns, *second_columns, *inputs.resolve_columns(table, options.ignore)]
    views = [_encode_columns(table, excluded, reading, options)]
    X = views[0].X
    model = _EMBEDDINGS[options.method](n_components=options.components)
    _apply_options(model, views[0].encoder, options)
    approximate_if_large(model, len(table))

    if options.method == "fisher":
        if labels is None:
            raise ValueError("--method fisher needs classes. Name their column with --target.")
        is_labeled = labels != ""
        max_components = max(len(set(labels[is_labeled])) - 1, 1)
        model.set_params(n_components=min(options.components, max_components))
        Z = model.fit(X[is_labeled], labels[is_labeled]).transform(X)
    elif options.method == "cca":
        if not second_columns:
            raise ValueError("--method cca needs a second view. Name its columns with --second.")
        excluded = [name for name in table.columns if name not in second_columns]
        views.append(_encode_columns(table, excluded, reading, options))
        model.set_params(kernel_y=views[1].encoder.kernel(RBF()))
        Z = np.hstack(model.fit(X, views[1].X).transform(X, views[1].X))
    else:
        Z = model.fit_transform(X)

    if options.picture:
        if target and options.method != "fisher" and reading.kind(table[target], False) == "number":
            labels = reading.typed(table, {target: "number"})[target].to_numpy()
        point_names = convert_to_strings(table[name_column]) if name_column else None
        coordinates = Z[:, [0, model.n_components]] if options.method == "cca" else Z
        _plot_embedding(coordinates, labels, point_names, options)
    output_names = [
        f"{prefix}component_{index + 1}"
        for prefix in ("", "second_")
        for index in range(model.n_components)
    ]
    result = pd.DataFrame(Z, table.index, output_names[: Z.shape[1]])
    summary = _summarize_fit(model, *views)
    spectrum = "correlations" if options.method == "cca" else "eigenvalues"
    summary[spectrum] = [float(f"{value:.6g}") for value in getattr(model, f"{spectrum}_")]
    options.keep = options.keep or label_columns
    _write_result(result, table, summary, options)


def _plot_embedding(
    Z: Array, labels: Array | None, point_names: pd.Series | None, options: Namespace
) -> None:
    """Save a scatter plot of `Z` to --picture, colored by `labels` and with `point_names`."""
    from mercer import plot

    figure, ax = _create_figure()
    plot.embedding(Z, labels, names=point_names, ax=ax)
    if options.method == "cca":
        ax.set(xlabel="first view", ylabel="second view")
    save_figure(figure, options.picture)


def run_outliers(options: Namespace) -> None:
    """Score each row of the table ``options.data`` by SVDD, and flag the top ``options.share``."""
    table = read_table(options.data, **inputs.get_reader_options(options))
    excluded = inputs.resolve_columns(table, options.ignore)
    if table.attrs.get("libsvm"):
        excluded.append("label")
    view = _encode_columns(table, excluded, inputs.create_reading(options), options)
    if not 0 < options.share < 1:
        raise ValueError(f"--share must lie between 0 and 1, not {options.share}.")
    model = mercer.SVDD(_OUTLIER_NU)
    _apply_options(model, view.encoder, options)
    indices = np.sort(np.random.default_rng(0).permutation(len(table))[:_MAX_OUTLIER_FIT_ROWS])
    scores = -model.fit(view.X[indices]).decision_function(view.X)
    is_outlier = scores > np.sort(scores)[-1 - int(options.share * len(table))]
    result = pd.DataFrame({"outlier": is_outlier.astype(int), "score": scores}, table.index)
    summary = _summarize_fit(model, view) | {"outliers": int(is_outlier.sum())}
    _write_result(result, table, summary, options)


def run_smooth(options: Namespace) -> None:
    """Fit a smoothing spline to the columns ``options.x`` and ``options.y`` of ``options.data``."""
    table = read_table(options.data, **inputs.get_reader_options(options, options.x, options.y))
    reading = inputs.create_reading(options)
    x_name = find_column(table, options.x)
    y_name = find_column(table, options.y)
    x_type = reading.kind(table[x_name])
    x_type = x_type if x_type in QUANTITY_TYPES else "number"
    typed = reading.typed(table, {x_name: x_type, y_name: "number"})
    complete_rows = typed.dropna()
    X = complete_rows[[x_name]]
    y = complete_rows[y_name]
    spline = mercer.SmoothingSpline(options.lam, options.df).fit(X, y)
    X_query = typed[[x_name]].dropna()
    y_pred, std = spline.predict(X_query, return_std=True)
    if options.picture:
        from mercer import plot

        figure, ax = _create_figure()
        plot.curve(spline, X, y, ax=ax)
        save_figure(figure, options.picture)
    result = pd.DataFrame({"prediction": y_pred, "deviation": std}, X_query.index)
    summary = {"df": float(spline.df_), "lam": float(spline.lam_), "rows_used": len(y)}
    options.keep = options.keep or [x_name, y_name]
    _write_result(result.reindex(table.index), table, summary, options)
