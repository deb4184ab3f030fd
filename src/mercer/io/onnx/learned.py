"""The learned kernel's model in an ONNX graph: from a table's columns to its outputs.

The model's own formulas, such as `TableFormula.compute_inputs` and `compute_keys`, run on symbols.
A symbol stands in for a NumPy array there, so it has the type `Symbol`, which is not checked.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from mercer.backends.arrays import Array, FloatDType
from mercer.columns.schema import Schema
from mercer.io.export_support import UnsupportedModelError
from mercer.io.onnx.heads import GraphOutputs, build_classifier_outputs
from mercer.io.onnx.inputs import (
    GraphInputs,
    LazyColumn,
    SymbolicTable,
    find_level_indices,
    split_into_columns,
)
from mercer.io.onnx.kernels import evaluate_kernel_spec
from mercer.io.onnx.tensors import SymbolicTensor
from mercer.kernels.table.encoding import ENTRY_PREFIX, CategoricalFeature, Encoding, parse_entry
from mercer.kernels.table.formula import EncodedRows, TableFormula
from mercer.kernels.table.knots import MAX_TAIL_POSITION, N_SEGMENTS, Warps
from mercer.learned_kernel import terms
from mercer.learned_kernel.duplicates import SiteTable
from mercer.learned_kernel.estimators import AutoKernelClassifier, AutoKernelRegressor
from mercer.learned_kernel.forest import MAX_DEPTH, Forest, build_features
from mercer.learned_kernel.linear import LinearTerm
from mercer.learned_kernel.sites import compute_keys
from mercer.models.heads import Head

type Symbol = Any
#: The numbers of columns of the positions, the codes and the vectors, which lie side by side.
type _BlockSizes = list[int]

#: How each aspect of a number or a date is derived from it. A date is in days since 1970.
_ASPECTS: dict[str, Callable[[Symbol], Symbol]] = {
    "value": lambda x: x,
    "missing": lambda x: np.isnan(x) * 1.0,
    "season": lambda x: np.floor(x) % 365.2425,
    "weekday": lambda x: (np.floor(x) + 3) % 7,
    "hour": lambda x: np.rint(x % 1 * 24 * 1e4) / 1e4,
}


def build_learned_outputs(
    model: AutoKernelRegressor | AutoKernelClassifier, table: SymbolicTable
) -> GraphOutputs:
    """Return the output tensors of the fitted `model`, for the graph's input `table`."""
    learned = model.learned_
    schema = model.kernel_.schema
    if isinstance(table, GraphInputs):
        is_matrix = _has_only_numbers(schema)
        table = (
            table.get_matrix(schema.n_columns) if is_matrix else table.get_columns(schema.labels)
        )
    X, sizes = _encode_columns(
        schema, learned.kernel.encoding, split_into_columns(table, schema.n_columns)
    )
    scores = learned.combine_terms(lambda term: _evaluate_term(term, X, sizes))
    if learned.duplicates is not None:
        warp_anchors = learned.kernel.formula.warp_anchors
        scores = _look_up_sites(learned.duplicates, warp_anchors, X, sizes, scores)
    if is_classifier(model):
        return build_classifier_outputs(model, Head(), scores)
    return {"prediction": learned.convert_scores(scores)}


def _has_only_numbers(schema: Schema) -> bool:
    """Return whether all columns of `schema` are numbers. Raise for a wide sparse matrix."""
    if schema.column_types == ["sparse"]:
        raise UnsupportedModelError("a kernel that was learned on wide sparse rows")
    return set(schema.column_types) == {"number"}


def _encode_columns(
    schema: Schema, encoding: Encoding, columns: list[LazyColumn]
) -> tuple[Symbol, _BlockSizes]:
    """Apply the fitted `encoding` to the input `columns`, whose types are in `schema`.

    Return the encoded matrix, and the column counts of its three blocks: numbers as quantile
    positions, category codes, and projected vectors.
    """
    for j in encoding.columns:
        if schema.column_types[j] not in ("number", "date", "time", "category", "vector"):
            raise UnsupportedModelError(f"the {schema.column_types[j]} column {schema.labels[j]!r}")
    if not encoding.columns:
        raise UnsupportedModelError("a model that uses no column")
    codes = {}
    for category in encoding.categories:
        j = category.column
        if schema.column_types[j] == "category":
            aliases = schema.levels[schema.labels[j]][1]
            codes[j] = find_level_indices(columns[j](object), category.levels, aliases) + 1
        else:
            codes[j] = _match_numeric_levels(columns[j](), category)
    numbers = []
    for j, aspect, knots, fill_value, level_scores in encoding.numbers:
        x: Symbol
        if aspect == "score":
            x = codes[j].graph.add_constant(level_scores[:, None]).take(codes[j])
        elif aspect.startswith(ENTRY_PREFIX):
            index, n_entries = parse_entry(aspect)
            x = columns[j](float, n_entries)[:, index : index + 1]
        else:
            x = _ASPECTS[aspect](columns[j]())
        numbers.append(_compute_positions(np.where(np.isnan(x), fill_value, x), knots))
    vectors = []
    for j, _, mean, axes, limit in encoding.projections:
        centered = columns[j](float, len(mean)) - mean
        vectors.append(np.clip(np.where(np.isnan(centered), 0, centered), -limit, limit) @ axes)
    X = np.hstack([*numbers, *(code[:, None] for code in codes.values()), *vectors])
    n_components = sum(projection.axes.shape[1] for projection in encoding.projections)
    return X, [len(numbers), len(codes), n_components]


def _match_numeric_levels(x: Symbol, category: CategoricalFeature) -> Symbol:
    """Return the 1-based index of the level of `category` that each number in `x` equals, or 0.

    Numbers are compared within ``category.tolerance``.
    """
    levels = np.array(category.levels, float)
    codes = np.arange(1.0, len(levels) + 1)[:, None]
    matched = x.map_batches(lambda x: (abs(x - levels) <= category.tolerance) @ codes, len(levels))
    return matched[:, 0].astype(np.int64)


def _compute_positions(x: Symbol, knots: Array) -> Symbol:
    """Return the fractional index of each value of the column `x` among the quantiles `knots`.

    Beyond them it grows as arcsinh, up to a limit. ONNX has no interpolation operator.
    """
    interior = np.clip((x - knots[:-1]) / np.diff(knots), 0, 1).sum(1, keepdims=True)
    excess = x - np.clip(x, knots[0], knots[-1])
    tails = np.clip(np.arcsinh(excess / np.ptp(knots)), -MAX_TAIL_POSITION, MAX_TAIL_POSITION)
    return np.where(excess == 0, interior, tails + N_SEGMENTS * (excess > 0))


class _ColumnBlock(SymbolicTensor):
    """`n_columns` columns of X from `start` on, with the array attributes that formulas read."""

    def __init__(self, X: SymbolicTensor, start: int, n_columns: int) -> None:
        super().__init__(X.graph, X[:, start : start + n_columns].name, X.dtype)
        self.size = n_columns

    @property
    def T(self) -> list[Symbol]:
        """The columns, as a list of one-dimensional tensors."""
        return [self[:, j] for j in range(self.size)]


class _SymbolicRows(EncodedRows):
    """Encoded rows whose arrays are symbols."""

    def __len__(self) -> int:
        return 1  # an array of one row is broadcast to all rows

    @classmethod
    def from_matrix(cls, X: SymbolicTensor, sizes: _BlockSizes) -> _SymbolicRows:
        """Split the encoded matrix `X` into numbers, category codes and vectors, `sizes` wide."""
        starts = np.cumsum(sizes) - sizes
        blocks: list[Symbol] = [
            _ColumnBlock(X, int(start), size) if size else np.empty((1, 0))
            for start, size in zip(starts, sizes, strict=True)
        ]
        return cls(*blocks)


def _apply_warps(warps: Warps, positions: Symbol) -> Symbol:
    """Apply `warps`, a piecewise linear function for each column, to quantile `positions`.

    The functions are tabulated at the integers, and interpolated in between.
    """
    n_numbers = len(warps.increments)
    table = warps(np.arange(-1.0, N_SEGMENTS + 2).repeat(n_numbers).reshape(-1, n_numbers))
    segments = np.clip(np.floor(positions), -1, N_SEGMENTS)
    values, increments = (
        positions.graph.add_constant(A.ravel()).take(
            (segments + 1) * n_numbers + np.arange(n_numbers)
        )
        for A in (table, np.diff(table, axis=0))
    )
    return _ColumnBlock(values + (positions - segments) * increments, 0, n_numbers)


class _SymbolicFormula(TableFormula):
    """A formula whose warps run on symbols, in place of compiled code."""

    def warp_numbers(
        self, rows: EncodedRows, sub_kernel: int, dtype: FloatDType = np.float64
    ) -> Symbol:
        """Apply the piecewise linear functions of the sub-kernel at an index to numeric columns.

        `sub_kernel` is that index, and `rows` has the columns. `dtype` is unused.
        """
        if not len(self.warp_anchors):
            return rows.positions
        return _apply_warps(self._warps[sub_kernel], rows.positions)


def _compute_inputs(formula: TableFormula, X: Symbol, sizes: _BlockSizes) -> list[Symbol]:
    """Return the inputs of the four sub-kernels of `formula`, for the encoded matrix `X`.

    `sizes` counts its columns of numbers, category codes and vectors. The last input is that of the
    dot product, with its last two columns swapped.
    """
    symbolic_formula = _SymbolicFormula(formula.weights, formula.warp_anchors)
    *inputs, linear = (
        block if isinstance(block, SymbolicTensor) else X.broadcast_row(block)
        for block in symbolic_formula.compute_inputs(_SymbolicRows.from_matrix(X, sizes))[:4]
    )
    return [*inputs, np.hstack([linear[:, :-2], linear[:, -1:], linear[:, -2:-1]])]


def _evaluate_term(term: terms.Term, X: Symbol, sizes: _BlockSizes) -> Symbol:
    """Return the values of `term`, one summand of a learned model, on the encoded matrix `X`.

    `sizes` counts its columns of numbers, category codes and vectors.
    """
    if isinstance(term, LinearTerm):
        scores = term(_SymbolicRows.from_matrix(X, sizes), _apply_warps)
        return scores if isinstance(scores, SymbolicTensor) else X.broadcast_row(scores)
    if isinstance(term, Forest):
        return _evaluate_forest(term, X, sizes)
    if isinstance(term, terms.GlobalExpansion):
        evaluate = functools.partial(_evaluate_global_expansion, term, sizes)
        return X.map_batches(evaluate, min(len(term.coef), 2**11))
    if isinstance(term, terms.LocalExpansions):
        evaluate = functools.partial(_evaluate_local_expansions, term, sizes)
        return X.map_batches(evaluate, 2**62)  # one row at a time
    if isinstance(term, terms.LevelEffects):
        pairs = zip(term.effects, sizes[0] + term.category_indices, strict=True)
        return sum(X.graph.add_constant(effect).take(X[:, column]) for effect, column in pairs)
    raise UnsupportedModelError(f"a learned term of the type {type(term).__name__}")


def _evaluate_forest(forest: Forest, X: Symbol, sizes: _BlockSizes) -> Symbol:
    """Return the mean leaf value over the trees of `forest`, for the encoded matrix `X`.

    `sizes` counts its columns of numbers, category codes and vectors. All trees are descended at
    once. A leaf is its own child, so extra steps change nothing.
    """
    rows = _SymbolicRows.from_matrix(X, sizes)
    features = build_features(rows, forest.warp_anchors, forest.levels, forest.n_vectors)
    graph = X.graph
    split_features = graph.add_constant(forest.features.astype(np.int64))
    thresholds = graph.add_constant(forest.thresholds)
    children = graph.add_constant(forest.children.ravel().astype(np.int64))
    nodes = X.broadcast_row(forest.roots).astype(np.int64)
    for _ in range(MAX_DEPTH):
        values = features.apply_operator("GatherElements", split_features.take(nodes), axis=1)
        sides = (values > thresholds.take(nodes)).astype(np.int64)
        nodes = children.take(nodes.apply_operator("Add", nodes).apply_operator("Add", sides))
    return graph.add_constant(forest.values).take(nodes).astype(float).sum(1) / len(forest.roots)


def _look_up_sites(
    table: SiteTable, warp_anchors: Array, X: Symbol, sizes: _BlockSizes, scores: Symbol
) -> Symbol:
    """Replace the `scores` of rows that equal a training row by the scores stored in `table`.

    Rows are matched by a hash of the encoded matrix `X`, in which `sizes` counts the columns of
    numbers, category codes and vectors. `warp_anchors` has an entry for each numeric column.
    """
    rows = _SymbolicRows.from_matrix(X, sizes)
    keys: Symbol = compute_keys(rows, warp_anchors, sizes[1], sizes[2])
    mapping = {
        "keys_int64s": table.keys.astype(np.int64).tolist(),
        "values_int64s": list(range(len(table.keys))),
        "default_int64": -1,
    }
    indices = keys.astype(np.int64).apply_operator("LabelEncoder", domain="ai.onnx.ml", **mapping)
    return np.where(indices[:, None] >= 0, X.graph.add_constant(table.scores).take(indices), scores)


def _evaluate_global_expansion(
    term: terms.GlobalExpansion, sizes: _BlockSizes, X: Symbol
) -> Symbol:
    """Return k(X, centers) @ coef + intercept for `term`, on a batch `X` of encoded rows.

    `sizes` counts its columns of numbers, category codes and vectors.
    """
    inputs = _compute_inputs(term.formula, X, sizes)
    centers = term.formula.compute_inputs(term.centers)
    arguments = zip(term.formula.distance_specs, inputs[:3], centers[:3], strict=True)
    K = (
        sum(evaluate_kernel_spec(spec, A, B.T) for spec, A, B in arguments)
        + inputs[3] @ centers.dot_product.T
    )
    return K @ term.coef + term.intercept


def _evaluate_local_expansions(
    term: terms.LocalExpansions, sizes: _BlockSizes, x: Symbol
) -> Symbol:
    """Return a weighted mean of the kernel expansions of the clusters nearest to one row `x`.

    `term` has an expansion for each cluster. `sizes` counts the columns of numbers, category codes
    and vectors in the encoded `x`.
    """
    formula = term.formula
    graph = x.graph
    symbolic_formula = _SymbolicFormula(formula.weights, formula.warp_anchors)
    point: Symbol = terms.embed_rows(symbolic_formula, _SymbolicRows.from_matrix(x, sizes))
    squares = np.square(point - term.centroids.astype(np.float64)).sum(1)
    squares, clusters = squares.find_smallest(terms.OVERLAP + 1)
    fractions = np.square(squares[-1:] - squares[:-1]) + 1e-30
    clusters = clusters[:-1]
    # Clusters are padded to one size, with coefficients of zero.
    cluster_sizes = np.diff(term.offsets)
    ranks = np.arange(cluster_sizes.max())
    is_member = ranks < cluster_sizes[:, None]
    slots = np.where(is_member, term.offsets[:-1, None] + ranks, 0)
    members = graph.add_constant(term.members[slots].astype(np.int32)).take(clusters)
    members = members.apply_operator("Reshape", [-1])
    inputs = _compute_inputs(formula, x, sizes)
    member_inputs = [
        graph.add_constant(block).take(members).apply_operator("Transpose")
        for block in formula.compute_inputs(term.rows)[:4]
    ]
    K = inputs[3] @ member_inputs[3]
    for i, spec in enumerate(formula.distance_specs):
        pairings = spec.pairing.term(member_inputs[i], inputs[i][0, :, None])
        K = K + spec.profile(np.atleast_2d(spec.weights) @ pairings)
    coef = graph.add_constant(term.coef[slots] * is_member[:, :, None]).take(clusters)
    intercepts = graph.add_constant(term.intercepts * (cluster_sizes > 0)[:, None]).take(clusters)
    K = K.apply_operator("Reshape", [terms.OVERLAP, 1, -1])
    return (fractions / fractions.sum(0))[None] @ ((K @ coef)[:, 0] + intercepts)
