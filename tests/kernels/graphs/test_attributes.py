"""Kernels that use edge labels, edge weights and continuous node attributes."""

import itertools
from collections import Counter

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.model_selection import StratifiedKFold, cross_val_score

import mercer
from mercer import kernels
from mercer.io import read_tu
from tests.kernels.test_objects import assert_matches_counts, make_random_graphs
from tests.oracles import assert_close

BOND = np.array([[0, 1], [1, 0]])
BOND_GRAPH_ARGS = np.array([0, 1]), np.array([1, 0]), ["C", "O"]


def make_attributed_graphs(seed):
    rng = np.random.default_rng(seed)
    graphs = make_random_graphs(seed, 5)
    for graph in graphs:
        nx.set_edge_attributes(graph, {e: rng.integers(1, 4) / 10 for e in graph.edges}, "bond")
        nx.set_node_attributes(graph, {v: rng.normal(size=2) for v in graph}, "attributes")
    return graphs


def count_subtrees(graph):
    labels = dict(graph.nodes(data="label"))
    counts = Counter()
    for _ in range(3):
        counts.update(labels.values())
        neighbors = {v: [(edge["bond"], labels[u]) for u, edge in graph[v].items()] for v in graph}
        labels = {v: (labels[v], *sorted(neighbors[v])) for v in graph}
    return counts


def count_paths(graph, resolution=1):
    label = graph.nodes(data="label")
    lengths_in_tenths = nx.all_pairs_dijkstra_path_length(
        graph, weight=lambda *edge: round(10 * edge[2]["bond"])
    )
    pairs = ((u, v, d) for u, row in lengths_in_tenths for v, d in row.items() if u != v)
    return Counter(
        (label[u], label[v], (2 * d + resolution) // (2 * resolution)) for u, v, d in pairs
    )


@pytest.mark.parametrize(
    ("kernel", "count_patterns"),
    [
        (kernels.WeisfeilerLehman(2, edge_label="bond"), count_subtrees),
        (kernels.ShortestPath(weight="bond"), count_paths),
        (kernels.ShortestPath(weight="bond", resolution=0.2), lambda graph: count_paths(graph, 2)),
    ],
)
@given(seed=st.integers(0, 999))
@settings(max_examples=12)
def test_edge_values_are_used_in_every_graph_format(kernel, count_patterns, seed):
    graphs = make_attributed_graphs(seed)
    assert_matches_counts(kernel, graphs, count_patterns)
    pairs = [
        (nx.to_numpy_array(graph, weight="bond"), [label for _, label in graph.nodes(data="label")])
        for graph in graphs
    ]
    formats = (
        pairs,
        [(sparse.csr_matrix(A), labels) for A, labels in pairs],
        list(map(nx.MultiGraph, graphs)),
    )
    for converted in (*formats, list(map(kernels.Graph.of, graphs))):
        assert_close(kernel(converted, graphs), kernel(graphs), 0)


@given(st.integers(0, 999), st.sampled_from([0.1, 0.999]))
def test_labeled_walks_match_the_product_graph(seed, decay_ratio):
    graphs = make_random_graphs(seed, 4)
    matrices = [nx.to_numpy_array(graph) for graph in graphs]
    decay = decay_ratio / max(1, *(np.linalg.eigvalsh(A).max(initial=0) ** 2 for A in matrices))
    labels = [np.array([label for _, label in graph.nodes(data="label")], str) for graph in graphs]

    def sum_walks(i, j):
        has_equal_labels = (labels[i][:, None] == labels[j]).ravel()
        W = np.kron(matrices[i], matrices[j])[has_equal_labels][:, has_equal_labels]
        return np.linalg.inv(np.eye(len(W)) - decay * W).sum()

    expected = [[sum_walks(i, j) for j in range(4)] for i in range(4)]
    assert_close(kernels.RandomWalk(decay, node_label="label")(graphs), expected, 1e-10)


def propagate_attributes(graph):
    values = dict(graph.nodes(data="attributes"))
    while True:
        yield values
        values = {v: np.mean([values[u] for u in graph[v] or [v]], axis=0) for v in graph}


@given(st.integers(0, 999), st.sampled_from([None, "label"]))
def test_propagation_counts_shared_bins(seed, label):
    kernel = kernels.Propagation(2, [1.0, 3.0], 4, node_label=label, random_state=seed)
    bin_widths, shifts = kernel.draw_grids(2)

    def count_bins(graph):
        counts = Counter(
            (
                t,
                grid,
                graph.nodes[v].get(label),
                *np.floor(a / bin_widths[t, grid] + shifts[t, grid]),
            )
            for (t, values), grid in itertools.product(
                zip(range(3), propagate_attributes(graph), strict=False), range(4)
            )
            for v, a in values.items()
        )
        return Counter({key: count / 2 for key, count in counts.items()})

    assert_matches_counts(kernel, make_attributed_graphs(seed), count_bins)


def test_many_grids_approximate_the_laplacian_kernel():
    graphs = [graph for graph in make_attributed_graphs(3) if len(graph)]
    points = [
        [list(v.values()) for v in itertools.islice(propagate_attributes(g), 2)] for g in graphs
    ]
    expected = [
        [
            sum(np.exp(-cdist(*pair, "cityblock") / 2).sum() for pair in zip(a, b, strict=True))
            for a in points
        ]
        for b in points
    ]
    assert_close(kernels.Propagation(1, 2.0, 2000)(graphs), expected, 0.03)


def test_propagation_ignores_units_and_offsets(rng):
    points = rng.normal(size=(20, 2, 3))
    y = rng.normal(size=20)
    model = mercer.LSSVR(kernel=kernels.Propagation())
    outputs = []
    for transformed in (points, points * [1, 1e5, 1e-5] + [1e4, 0, 3]):
        graphs = [(BOND, attributes) for attributes in transformed]
        outputs.append(model.fit(graphs[:15], y[:15]).predict(graphs))
    assert_close(*outputs, 1e-12)


@pytest.mark.parametrize(
    "convert", [lambda graph: graph, kernels.Graph.of], ids=["networkx", "Graph"]
)
def test_saved_model_keeps_node_and_edge_attributes(rng, tmp_path, convert):
    graphs = [convert(graph) for graph in make_attributed_graphs(5)]
    y = rng.normal(size=5)
    kernel = kernels.WeisfeilerLehman(edge_label="bond") + kernels.ShortestPath(weight="bond")
    model = mercer.KernelRidge(
        kernel=kernel + kernels.Propagation() + kernels.RandomWalk(node_label="label")
    )
    mercer.save(model.fit(graphs, y), tmp_path / "model")
    assert_close(mercer.load(tmp_path / "model").predict(graphs), model.predict(graphs), 1e-12)


@pytest.mark.parametrize(
    ("kernel", "graphs", "message"),
    [
        (
            kernels.WeisfeilerLehman(edge_label="bond"),
            [nx.path_graph(2)],
            "edges have no attribute 'bond'",
        ),
        (
            kernels.WeisfeilerLehman(edge_label="bond"),
            [kernels.Graph(*BOND_GRAPH_ARGS)],
            "2 edges.* but 0 values",
        ),
        (
            kernels.WeisfeilerLehman(edge_label="bond"),
            [kernels.Graph(*BOND_GRAPH_ARGS, [1])],
            "2 edges.* but 1 values",
        ),
        (
            kernels.ShortestPath(weight="bond"),
            [kernels.Graph(*BOND_GRAPH_ARGS, [1, 1])],
            "0 values for weight",
        ),
        (kernels.ShortestPath(weight="bond"), [-BOND], "negative weight"),
        (
            kernels.ShortestPath(weight="bond"),
            [kernels.Graph(*BOND_GRAPH_ARGS, None, np.ones((2, 3)))],
            "column index",
        ),
        (kernels.RandomWalk(node_label="label"), [np.triu(BOND)], "directed edge"),
        (kernels.RandomWalk(0.2, node_label="label"), [nx.complete_graph(4)], "under 0.111"),
        (kernels.Propagation(), [(BOND, [1, 2])], "no continuous attributes"),
        (kernels.Propagation(), [nx.path_graph(2)], "no attribute 'attributes'"),
        (kernels.Propagation(), [(BOND, [1.0, np.nan])], "NaN"),
        (
            kernels.Propagation(),
            [(BOND, np.eye(2)), (BOND, [1.0, 2.0])],
            "1 attributes, and some 2",
        ),
        (
            kernels.Propagation(),
            [kernels.Graph(*BOND_GRAPH_ARGS, attributes=np.eye(3))],
            "2 nodes, but numbers for 3",
        ),
    ],
)
def test_invalid_attributes_raise(kernel, graphs, message):
    with pytest.raises(ValueError, match=message):
        kernel(graphs)


def test_propagation_classifies_enzymes(data_directory):
    graphs, y = read_tu(data_directory / "ENZYMES.zip")
    model = mercer.SVC(10, kernel=kernels.Propagation().normalized())
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    assert cross_val_score(model, graphs, y, cv=folds).mean() > 0.6
