import shutil

import pytest

from mercer.io import read_tu

FILES = {
    "A": "1, 2\n2, 1\n5, 4\n4, 5\n",
    "graph_indicator": "1\n1\n2\n3\n3\n",
    "graph_labels": "1\n-1\n1\n",
}


def write_dataset(directory, transform_text=str, **files):
    """Write `FILES`, updated by `files`, as a TU data set, and return its directory."""
    (directory / "set").mkdir()
    for name, text in (FILES | {"node_labels": "7\n8\n9\n7\n7\n"} | files).items():
        (directory / "set" / f"T_{name}.txt").write_bytes(transform_text(text).encode())
    return directory / "set"


@pytest.mark.parametrize(
    "transform_text",
    [
        str,
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: text.replace(", ", "\t"),
    ],
)
def test_directory_and_zip_give_same_graphs(tmp_path, transform_text):
    for path in (
        write_dataset(tmp_path, transform_text),
        shutil.make_archive(tmp_path / "z", "zip", tmp_path, "set"),
    ):
        graphs, y = read_tu(path)
        assert [graph.labels for graph in graphs] == [[7, 8], [9], [7, 7]]
        assert [(list(graph.sources), list(graph.targets)) for graph in graphs] == [
            ([0, 1], [1, 0]),
            ([], []),
            ([0, 1], [1, 0]),
        ]
        assert list(y) == [1, -1, 1]


def test_attributes_stay_with_their_nodes_and_edges(tmp_path):
    nodes = "".join(f"{i}.5, {-i}\n" for i in range(5))
    files = {"edge_labels": "1\n2\n3\n4\n", "edge_attributes": "0.1\n0.2\n0.3\n0.4\n"}
    graphs, _ = read_tu(write_dataset(tmp_path, node_attributes=nodes, **files))
    assert [graph.edge_labels for graph in graphs] == [[1, 2], [], [4, 3]]
    assert [graph.weights.tolist() for graph in graphs] == [[0.1, 0.2], [], [0.4, 0.3]]
    assert graphs[2].attributes.tolist() == [[3.5, -3], [4.5, -4]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"A": "1, 3\n"}, "in one graph"),
        ({"A": "from, to\n"}, "T_A.txt"),
        ({"graph_labels": "1\n"}, "should have 3"),
        ({"edge_labels": "1\n"}, "T_edge_labels.txt has 1 rows, but should have 4"),
        ({"node_attributes": "1.5\n"}, "should have 5"),
        ({"node_attributes": "1.5, , 2\n" * 5}, "T_node_attributes.txt is not a table"),
    ],
)
def test_invalid_file_gives_specific_error(tmp_path, files, message):
    with pytest.raises(ValueError, match=message):
        read_tu(write_dataset(tmp_path, **files))
