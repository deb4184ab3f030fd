"""Reading graph data sets in the TU format (Morris et al. 2020)."""

import itertools
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.runtime.memory import check_memory
from mercer.kernels import Graph

_MEMORY_PER_FILE_BYTE = 20  # bytes, while the text is parsed


def read_tu(path: str | os.PathLike[str]) -> tuple[list[Graph], Array | None]:
    """Read the graphs of a TU data set, and their classes or targets.

    Parameters
    ----------
    path : path
        A directory or a zip file that contains ``NAME_A.txt`` and ``NAME_graph_indicator.txt``,
        and optionally the labels and the attributes of the nodes, the edges and the graphs.

    Returns
    -------
    graphs : list of Graph
        The attributes of the edges are their `weights`.
    y : ndarray, or None if the data set has no targets
    """
    path = Path(path)
    if path.is_dir():
        return _read_dataset(_TUFiles(path, {file.name.lower(): file for file in path.rglob("*")}))
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not a directory or a zip file.")
    with zipfile.ZipFile(path) as archive:
        n_file_bytes = sum(entry.file_size for entry in archive.infolist())
        check_memory(_MEMORY_PER_FILE_BYTE * n_file_bytes, f"Reading {path}", "")
        members = [zipfile.Path(archive, name) for name in archive.namelist()]
        return _read_dataset(_TUFiles(path, {member.name.lower(): member for member in members}))


class _TUFiles:
    """The `files` of the one data set at `path`, keyed by their lowercase names."""

    def __init__(self, path: Path, files: Mapping[str, Path | zipfile.Path]) -> None:
        prefixes = [
            name.removesuffix("_a.txt")
            for name in files
            if name.endswith("_a.txt") and not name.startswith(".")
        ]
        if len(prefixes) != 1 or f"{prefixes[0]}_graph_indicator.txt" not in files:
            raise ValueError(f"{path} must contain one NAME_A.txt and NAME_graph_indicator.txt.")
        self.path = path
        self._files = files
        self._prefix = prefixes[0]

    def read_optional(self, name: str, dtype: type, n_rows: int) -> Array | None:
        """Parse ``NAME_{name}.txt`` to `n_rows` rows of `dtype`, or return None if it is absent."""
        exists = f"{self._prefix}_{name}.txt" in self._files
        return self.read_matrix(name, dtype, n_rows) if exists else None

    def read_matrix(self, name: str, dtype: type, n_rows: int | None = None) -> Array:
        """Parse the file ``NAME_{name}.txt``, which must have `n_rows` rows if that is given."""
        file = self._files[f"{self._prefix}_{name}.txt"]
        matrix: Array = np.empty((0, 2), dtype)
        try:
            text = file.read_text(encoding="utf-8-sig")
            if lines := [line for line in text.splitlines() if line.strip(", \t")]:
                matrix = np.loadtxt(lines, dtype, delimiter="," if "," in text else None, ndmin=2)
        except ValueError as error:
            raise ValueError(f"{file.name} is not a table of numbers: {error}") from None
        if n_rows not in (None, len(matrix)):
            raise ValueError(f"{file.name} has {len(matrix)} rows, but should have {n_rows}.")
        return matrix


def _read_dataset(files: _TUFiles) -> tuple[list[Graph], Array | None]:
    """Return the graphs in the TU data set `files`, and their targets or None."""
    graph_of_node = files.read_matrix("graph_indicator", np.int64)[:, 0] - 1
    edges = files.read_matrix("a", np.int64) - 1
    _check_structure(files.path, graph_of_node, edges)
    n_nodes = len(graph_of_node)
    n_graphs = graph_of_node[-1] + 1

    # Group the edges by graph, and number each graph's nodes from 0.
    edge_order = np.argsort(edges[:, 0], kind="stable")
    edges = edges[edge_order]
    node_offsets = np.searchsorted(graph_of_node, np.arange(n_graphs + 1))
    edge_offsets = np.searchsorted(edges[:, 0], node_offsets)
    edges = edges - node_offsets[graph_of_node[edges[:, :1]]]

    node_labels = files.read_optional("node_labels", np.int64, n_nodes)
    edge_labels = files.read_optional("edge_labels", np.int64, len(edges))
    weights = files.read_optional("edge_attributes", np.float64, len(edges))
    attributes = files.read_optional("node_attributes", np.float64, n_nodes)
    node_label_list = [None] * n_nodes if node_labels is None else node_labels[:, 0].tolist()
    edge_label_list = None if edge_labels is None else _convert_to_labels(edge_labels[edge_order])
    if weights is not None:
        weights = _squeeze_single_column(weights[edge_order])
    graph_arguments = [
        _split_by_graph(edges[:, 0], edge_offsets),
        _split_by_graph(edges[:, 1], edge_offsets),
        _split_by_graph(node_label_list, node_offsets),
        _split_by_graph(edge_label_list, edge_offsets),
        _split_by_graph(weights, edge_offsets),
        _split_by_graph(attributes, node_offsets),
    ]
    graphs = list(map(Graph, *graph_arguments, strict=True))

    y = files.read_optional("graph_labels", np.int64, n_graphs)
    if y is None:
        y = files.read_optional("graph_attributes", np.float64, n_graphs)
    return graphs, None if y is None else _squeeze_single_column(y)


def _check_structure(path: Path, graph_of_node: Array, edges: Array) -> None:
    """Raise ValueError unless the nodes are sorted by graph, and each edge is within a graph.

    `graph_of_node` has shape (n_nodes,) and `edges` (n_edges, 2). Both are numbered from 0.
    """
    n_nodes = len(graph_of_node)
    if (
        not n_nodes
        or graph_of_node[0] < 0
        or (np.diff(graph_of_node) < 0).any()
        or graph_of_node[-1] > 2 * n_nodes  # bounds the memory for graphs without nodes
    ):
        raise ValueError(
            f"{path}: NAME_graph_indicator.txt must number the graphs from 1, in ascending order."
        )
    if (
        edges.shape[1] != 2
        or ((edges < 0) | (edges >= n_nodes)).any()
        or np.diff(graph_of_node[edges]).any()
    ):
        raise ValueError(
            f"{path}: each line of NAME_A.txt must join two of the nodes 1 to {n_nodes}, "
            "in one graph."
        )


def _squeeze_single_column(matrix: Array) -> Array:
    return matrix[:, 0] if matrix.shape[1] == 1 else matrix


def _convert_to_labels(matrix: Array) -> list[int | tuple[int, ...]]:
    """Return a hashable label for each row: an integer, or a tuple if there are several columns."""
    rows = _squeeze_single_column(matrix).tolist()
    return list(rows if matrix.shape[1] == 1 else map(tuple, rows))


def _split_by_graph(values: Array | list[Any] | None, offsets: Index) -> list[Any]:
    """Return ``values[offsets[i]:offsets[i + 1]]`` for each graph i, or None for each."""
    bounds = itertools.pairwise(offsets.tolist())
    return [None if values is None else values[start:stop] for start, stop in bounds]
