"""Validated access to the labels, weights and vectors on the nodes and edges of a `Graph`."""

from collections.abc import Hashable, Sequence
from numbers import Integral
from typing import Any, Literal

import numpy as np

from mercer.backends.arrays import Array
from mercer.kernels.graphs.graph import Graph, has_attribute_dicts, is_continuous

type _ElementType = Literal["node", "edge"]


def get_node_labels(graph: Graph, attribute: Hashable) -> list[Hashable]:
    """Return the label of each node of `graph`: its `attribute`, if nodes have attribute dicts.

    All labels are None if `attribute` is None, or if it is "label" and all the dicts are empty.
    """
    nodes = graph.labels
    if attribute is None or (
        attribute == "label" and has_attribute_dicts(nodes) and not any(nodes)
    ):
        return [None] * len(nodes)
    if not has_attribute_dicts(nodes):
        return nodes
    hint = "Set node_label to one that every node has, or to None to compare graphs without labels."
    return _get_attribute(nodes, attribute, "node", hint)


def get_node_vectors(graph: Graph, attributes: Hashable | Sequence[Hashable]) -> Array:
    """Return the continuous attributes of `graph`, of shape (n_nodes, n_attributes).

    If its nodes have attribute dicts, `attributes` names the one or several to concatenate.
    """
    nodes = graph.labels
    blocks: list[Array | list[Any]]
    if graph.attributes is not None:
        blocks = [graph.attributes]
    elif has_attribute_dicts(nodes):
        hint = "Set node_attributes to the ones that every node has."
        names = attributes if isinstance(attributes, list | tuple) else [attributes]
        blocks = [_get_attribute(nodes, name, "node", hint) for name in names]
    elif any(map(is_continuous, nodes)):
        blocks = [nodes]
    else:
        raise ValueError(
            f"{graph!r} has no continuous attributes. For labels, use WeisfeilerLehman."
        )
    return np.hstack([_to_finite_matrix(block, len(nodes), "node") for block in blocks])


def get_edge_labels(graph: Graph, attribute: Hashable) -> list[Hashable]:
    """Return the label of each edge of `graph`: its `attribute`, if edges have attribute dicts."""
    return _get_edge_values(graph, attribute, "edge_label")


def get_edge_weights(graph: Graph, key: Any) -> Array:
    """Return the length of each edge of `graph`.

    `key` is an attribute name if the edges have attribute dicts, and a column index if they have
    several weights each.
    """
    if not len(graph.sources):
        return np.zeros(0)
    values = _get_edge_values(graph, key, "weight") if graph.weights is None else graph.weights
    columns = _to_finite_matrix(values, len(graph.sources), "edge")
    n_columns = columns.shape[1]
    if n_columns > 1 and not (isinstance(key, Integral) and 0 <= int(key) < n_columns):
        raise ValueError(
            f"The edges have {n_columns} weights each, so weight must be a column index, "
            f"not {key!r}."
        )
    weights: Array = columns[:, key if n_columns > 1 else 0]
    if weights.min() < 0:
        raise ValueError(
            f"An edge has the negative weight {weights.min():g}, but lengths must be non-negative."
        )
    return weights


def _get_edge_values(
    graph: Graph, attribute: Hashable, param_name: Literal["edge_label", "weight"]
) -> list[Any]:
    """Return the `attribute` of each edge of `graph`, for the kernel's parameter `param_name`.

    Edges without attribute dicts give their labels, which are not accepted as weights.
    """
    edges = [] if graph.edge_labels is None else graph.edge_labels
    lacks_weights = param_name == "weight" and edges and not has_attribute_dicts(edges)
    if len(edges) != len(graph.sources) or lacks_weights:
        n_values = 0 if param_name == "weight" else len(edges)
        raise ValueError(
            f"A graph has {len(graph.sources)} edges, counting both directions, but {n_values} "
            f"values for {param_name}={attribute!r}. Provide one for each edge, or set "
            f"{param_name} to None."
        )
    if not has_attribute_dicts(edges):
        return edges
    hint = f"Set {param_name} to one that every edge has, or to None."
    return _get_attribute(edges, attribute, "edge", hint)


def _get_attribute(
    elements: list[dict[Hashable, Any]], name: Hashable, element_type: _ElementType, hint: str
) -> list[Any]:
    """Return attribute `name` from each dict in `elements`, a graph's nodes or edges.

    If any lacks it, raise a ValueError that mentions `element_type` and ends with `hint`.
    """
    try:
        return [element[name] for element in elements]
    except KeyError:
        n_missing = sum(name not in element for element in elements)
        available = sorted({repr(key) for element in elements for key in element})
        raise ValueError(
            f"{n_missing} of a graph's {len(elements)} {element_type}s have no attribute {name!r}. "
            f"Its attributes are: {', '.join(available) or 'none'}. {hint}"
        ) from None


def _to_finite_matrix(values: Array | list[Any], n_rows: int, element_type: _ElementType) -> Array:
    """Convert `values` to a finite float64 matrix of `n_rows` rows, one for each node or edge."""
    if len(values) != n_rows:
        raise ValueError(f"A graph has {n_rows} {element_type}s, but numbers for {len(values)}.")
    try:
        matrix = np.asarray(values, np.float64).reshape(n_rows, -1)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Each {element_type} must have equally many numbers: {error}") from None
    if not np.isfinite(matrix).all():
        raise ValueError(f"The numbers on a graph's {element_type}s contain NaN or infinity.")
    return matrix
