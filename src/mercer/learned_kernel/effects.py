"""What each column does to a model's outputs: its importance, and its partial dependence."""

from dataclasses import replace
from typing import Any

import numpy as np

from mercer.backends.arrays import Array
from mercer.kernels.table.encoding import ENTRY_PREFIX, parse_entry
from mercer.kernels.table.formula import EncodedRows
from mercer.learned_kernel.linear import LinearTerm
from mercer.learned_kernel.model import LearnedModel
from mercer.learned_kernel.terms import GlobalExpansion
from mercer.models.heads import Head

_MAX_SHUFFLED_COLUMNS = 256  # those with the largest warps; the others count as 0
_MAX_LEVELS = 10
_GRID_SIZE = 40
_MAX_NUMERIC_LEVELS = 100
_BACKGROUND_SIZE = 48


def _compute_outputs(model: LearnedModel, rows: EncodedRows) -> Array:
    """Return the predictions, or the probability of each class."""
    if model.duplicates is not None and len(model.sample) > 0.9 * len(model.duplicates.keys):
        scores = model.compute_scores(rows)[0]  # a small discrete table, which is mostly looked up
    else:
        scores = model.combine_terms(lambda term: term(rows))
    if model.likelihood.n_classes:
        return np.exp(Head().compute_log_probabilities(scores))
    return np.asarray(model.convert_scores(scores))


def compute_importances(model: LearnedModel) -> Array:
    """Return each column's fraction of the mean squared output change when it is shuffled."""
    encoding = model.kernel.encoding
    out = np.zeros(model.kernel.schema.n_columns)
    rows = model.sample[: max(32, 20_000 // max(len(encoding.columns), 1))]
    shuffled = rows[np.roll(np.arange(len(rows)), 1)]
    baseline = _compute_outputs(model, rows)

    def measure_changes(variants: list[EncodedRows]) -> Array:
        """Return the summed squared change from the baseline outputs for each of the `variants`."""
        outputs = _compute_outputs(model, EncodedRows.concatenate(variants))
        changes = outputs.reshape(len(variants), *baseline.shape) - baseline
        return np.asarray(((changes / model.likelihood.scale) ** 2).sum((1, 2)))

    if model.kernel.schema.column_types == ["sparse"]:
        # A wide sparse matrix is one column. Its dense features are shuffled one at a time, and
        # the others together: they share that result by their linear effects.
        for index, number in enumerate(encoding.numbers):
            if number.aspect.startswith(ENTRY_PREFIX):
                positions = rows.positions.copy()
                positions[:, index] = shuffled.positions[:, index]
                variant = replace(rows, positions=positions)
                out[parse_entry(number.aspect)[0]] = measure_changes([variant])[0]
        if encoding.bags:
            effects = _compute_bag_effects(model)
            total = measure_changes([replace(shuffled, positions=rows.positions)])[0]
            out[encoding.bags[0].terms] = total * effects / (effects.sum() or 1)
        return out / (out.sum() or 1)
    sizes = np.zeros(len(out))
    warp_ranges = model.kernel.formula.weights.warp_increments.sum((0, 2))
    np.add.at(sizes, np.array([n.column for n in encoding.numbers], np.intp), warp_ranges)
    groups: list[Any] = [*encoding.categories, *encoding.projections, *encoding.bags]
    sizes[[group.column for group in groups]] = np.inf
    columns = sorted(encoding.columns, key=lambda column: -sizes[column])[:_MAX_SHUFFLED_COLUMNS]
    for start in range(0, len(columns), 32):
        batch = columns[start : start + 32]
        out[batch] = measure_changes([encoding.replace_column(rows, shuffled, j) for j in batch])
    return out / (out.sum() or 1)


def _compute_bag_effects(model: LearnedModel) -> Array:
    """Return the sum of squares of each sparse feature's linear effect in `model`, at its centers.

    The features are those of the first bag (sparse count matrix). A feature's coefficient is summed
    over the linear terms and the dot product parts of the kernel expansions, each weighted by its
    component's total stacking weight, ``slope + log_slope``.
    """
    coef: Any = 0
    squares: Any = 0
    for component in model.components:
        for term in component.terms:
            weight = component.slope + component.log_slope
            if isinstance(term, LinearTerm):
                coef = coef + weight * term.bag_coefs[0]
            elif isinstance(term, GlobalExpansion):
                bag = term.centers.bags[0]
                coef = coef + weight * term.formula.weights.bag_weights[0] * (bag.T @ term.coef)
                squares = squares + bag.multiply(bag).sum(axis=0)
    return np.asarray((coef**2).sum(1) * squares)


def compute_partial_dependence(model: LearnedModel, column: int) -> tuple[Array, Array]:
    """Return grid values of the column with the index `column`, and the mean output at each.

    The mean is over a sample of the training rows of `model`. Raise ValueError unless the column is
    a number, a date or a category that varied in the fit.
    """
    encoding = model.kernel.encoding
    schema = model.kernel.schema
    rows = model.sample[:_BACKGROUND_SIZE]
    numbers = [n for n in encoding.numbers if n.column == column and n.aspect == "value"]
    categories = [
        (index, category)
        for index, category in enumerate(encoding.categories)
        if category.column == column and category.position is None
    ]
    if numbers and categories:  # between its levels, such a number has no effect of its own
        levels = np.array(categories[0][1].levels)
        values = levels[:: 1 + (len(levels) - 1) // _MAX_NUMERIC_LEVELS]
    elif numbers:
        knots = numbers[0].knots
        grid = np.interp(np.linspace(1, len(knots) - 2, _GRID_SIZE), np.arange(len(knots)), knots)
        grid = grid.round() if schema.column_types[column] == "date" else grid
        values = knots if len(knots) < 13 else np.unique(grid)
    elif categories:
        index, category = categories[0]
        counts = np.bincount(model.sample.codes[:, index].astype(np.intp))[1:]
        commonest = np.argsort(-counts, kind="stable")[: min(_MAX_LEVELS, (counts > 0).sum())]
        values = np.array(category.levels, object)[commonest]
    else:
        raise ValueError(
            f"Column {schema.labels[column]!r} has no effect curve: it is not a number, a date or "
            "a category that varied in the fit."
        )
    replaced = encoding.select_column(column).encode_columns(
        {column: values.repeat(len(rows))}, len(values) * len(rows)
    )
    variants = encoding.replace_column(
        EncodedRows.concatenate([rows] * len(values)), replaced, column
    )
    return values, _compute_outputs(model, variants).reshape(len(values), len(rows), -1).mean(1)
