"""How node labels are read from each graph format."""

import enum

import networkx as nx
import numpy as np
import pytest

import mercer
from mercer import kernels

Element = enum.Enum("Element", "C O")
PATH_ADJACENCY = nx.to_numpy_array(nx.path_graph(3))


def make_path_graph(labels, name="element", **extra_attributes):
    graph = nx.path_graph(len(labels))
    for node, label in enumerate(labels):
        graph.nodes[node].update({name: label}, **extra_attributes)
    return graph


# A path of three nodes has 9 + 5 + 5 + 5 pairs of equal subtrees, and 4² + 2² of equal paths.
@pytest.mark.parametrize(
    ("kernel", "self_value"), [(kernels.WeisfeilerLehman, 24), (kernels.ShortestPath, 20)]
)
def test_node_label_selects_the_attribute(kernel, self_value):
    graphs = [make_path_graph("CCC", label=1), make_path_graph("OOO", label=1)]
    np.testing.assert_array_equal(kernel(node_label="element")(graphs), self_value * np.eye(2))
    np.testing.assert_array_equal(kernel()(graphs), self_value)
    np.testing.assert_array_equal(
        kernel(node_label=None)([make_path_graph("CCC"), (PATH_ADJACENCY, "ONO")]), self_value
    )
    np.testing.assert_array_equal(kernel()([nx.path_graph(3), PATH_ADJACENCY]), self_value)
    assert kernel(node_label="element")(
        [make_path_graph("CCO")], [(PATH_ADJACENCY, {2: "O", 0: "C", 1: "C"})]
    ) == (kernel()([(PATH_ADJACENCY, "CCO")]))


@pytest.mark.parametrize("kernel", [kernels.WeisfeilerLehman, kernels.ShortestPath])
@pytest.mark.parametrize(
    ("graph", "name", "message"),
    [
        (make_path_graph("CCC"), "label", "no attribute 'label'.*'element'.*node_label"),
        (kernels.Graph.of(make_path_graph("CCC")), "label", "no attribute 'label'"),
        (nx.path_graph(3), "element", "no attribute 'element'"),
        (
            nx.compose(nx.path_graph(3), make_path_graph("CC", "label")),
            "label",
            "1 of a graph's 3 nodes",
        ),
        ((PATH_ADJACENCY, {1: "C", 2: "C", 3: "O"}), "label", "cannot be matched"),
        ((PATH_ADJACENCY, {"a": "C", "b": "C", "c": "O"}), "label", "cannot be matched"),
        ((PATH_ADJACENCY, {"C", "N", "O"}), "label", "cannot be matched"),
        (
            kernels.Graph(np.array([0, 2]), np.array([2, 0]), ["C", "C"]),
            "label",
            "node with no label",
        ),
    ],
)
def test_unusable_labels_raise(kernel, graph, name, message):
    with pytest.raises(ValueError, match=message):
        kernel(node_label=name)([graph])


def test_unlabeled_kernels_do_not_require_labels():
    assert (
        kernels.ShortestPath(labels=False)([make_path_graph("CCC")], [make_path_graph("OOO")]) == 20
    )
    assert kernels.RandomWalk()([make_path_graph("CCC")]) == kernels.RandomWalk()([PATH_ADJACENCY])


@pytest.mark.parametrize(
    "labels", ["CO", np.arange(2), list(Element), [(np.int64(1), "a"), (1.5,)]]
)
def test_saved_model_keeps_its_labels(rng, tmp_path, labels):
    extra = {"position": np.zeros(2), "owner": object()}
    graphs = [
        make_path_graph([labels[i] for i in rng.integers(2, size=5)], label=i % 3, **extra)
        for i in range(12)
    ]
    kernel = kernels.WeisfeilerLehman(node_label="element") + kernels.ShortestPath()
    y = rng.normal(size=12)
    K = kernel(graphs)
    mercer.save(mercer.KernelRidge(kernel=kernel).fit(graphs, y), tmp_path / "model")
    expected = K @ np.linalg.solve(K + np.eye(12), y)
    np.testing.assert_allclose(mercer.load(tmp_path / "model").predict(graphs), expected)
