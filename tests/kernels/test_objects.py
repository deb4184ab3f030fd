import itertools
import json
from collections import Counter

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.model_selection import StratifiedKFold, cross_val_score

import mercer
from mercer import kernels
from mercer.io import read_tu
from mercer.testing import check_kernel
from tests.base.test_common import MODELS, compute_output
from tests.oracles import assert_close, compute_rbf

LETTERS = "aé😀\0"
STRING_LISTS = st.lists(st.text(LETTERS, max_size=7), min_size=1, max_size=5)


def list_windows(string, length):
    return [string[i : i + length] for i in range(len(string) - length + 1)]


def assert_matches_counts(kernel, samples, count_patterns):
    """Assert that `kernel` is the dot product of `count_patterns`, in full and for one row."""
    counters = [count_patterns(sample) for sample in samples]
    expected = [[sum(a[u] * b[u] for u in a) for b in counters] for a in counters]
    np.testing.assert_allclose(kernel(samples), expected, rtol=1e-10)
    np.testing.assert_allclose(kernel(samples[-1:], samples), expected[-1:], rtol=1e-10)
    check_kernel(kernel, samples)
    check_kernel(kernel.normalized(), samples)


@given(STRING_LISTS, st.integers(1, 3), st.integers(0, 2))
def test_spectrum_counts_shared_substrings(strings, min_length, n_extra_lengths):
    kernel = kernels.Spectrum(
        (min_length, min_length + n_extra_lengths) if n_extra_lengths else min_length
    )
    assert_matches_counts(
        kernel,
        strings,
        lambda string: Counter(
            window
            for length in range(min_length, min_length + n_extra_lengths + 1)
            for window in list_windows(string, length)
        ),
    )


@given(STRING_LISTS, st.integers(2, 4), st.integers(0, 2))
def test_mismatch_counts_shared_neighbors(strings, length, n_mismatches):
    def count_patterns(string):
        pairs = itertools.product(
            itertools.product(LETTERS, repeat=length), list_windows(string, length)
        )
        return Counter(
            u for u, w in pairs if sum(map(str.__ne__, u, w, strict=True)) <= n_mismatches
        )

    assert_matches_counts(kernels.Mismatch(length, n_mismatches, LETTERS), strings, count_patterns)


@given(STRING_LISTS, st.integers(1, 4), st.sampled_from([0.3, 1.0]))
def test_subsequence_sums_decayed_subsequences(strings, length, decay):
    def count_patterns(string):
        weights = Counter()
        for indices in itertools.combinations(range(len(string)), length):
            weights["".join(string[i] for i in indices)] += decay ** (indices[-1] - indices[0] + 1)
        return weights

    assert_matches_counts(kernels.Subsequence(length, decay), strings, count_patterns)


@given(st.lists(st.text("ac", min_size=6, max_size=6), min_size=1, max_size=5), st.integers(1, 8))
def test_weighted_degree_counts_aligned_substrings(strings, D):
    def count_patterns(string):
        sqrt_weights = {d: (2 * (D - d + 1) / (D * (D + 1))) ** 0.5 for d in range(1, D + 1)}
        return Counter(
            {
                located_window: sqrt_weights[d]
                for d in sqrt_weights
                for located_window in enumerate(list_windows(string, d))
            }
        )

    assert_matches_counts(kernels.WeightedDegree(D), strings, count_patterns)


def make_random_graphs(seed, n_graphs=6):
    rng = np.random.default_rng(seed)
    graphs = [nx.gnp_random_graph(int(rng.integers(0, 8)), 0.35, seed + i) for i in range(n_graphs)]
    for graph in graphs:
        nx.set_node_attributes(graph, {v: "CNO"[rng.integers(3)] for v in graph}, "label")
    return graphs


def count_subtrees(graph):
    labels = dict(graph.nodes(data="label"))
    counts = Counter()
    for _ in range(3):
        counts.update(labels.values())
        labels = {v: (labels[v], *sorted(labels[u] for u in graph[v])) for v in graph}
    return counts


def count_paths(graph):
    label = graph.nodes(data="label")
    lengths = nx.all_pairs_shortest_path_length(graph)
    return Counter((label[u], label[v], d) for u, row in lengths for v, d in row.items() if d)


def count_walks(graph):
    A = nx.to_numpy_array(graph)
    return Counter({t: np.linalg.matrix_power(A * 0.1, t).sum() for t in range(60)})


@pytest.mark.parametrize(
    ("kernel", "count_patterns"),
    [
        (kernels.WeisfeilerLehman(2), count_subtrees),
        (kernels.ShortestPath(), count_paths),
        (kernels.RandomWalk(0.01), count_walks),
    ],
)
@given(seed=st.integers(0, 999))
def test_graph_kernels_match_explicit_counts(kernel, count_patterns, seed):
    graphs = make_random_graphs(seed)
    assert_matches_counts(kernel, graphs, count_patterns)
    pairs = [
        (nx.to_numpy_array(graph), [label for _, label in graph.nodes(data="label")])
        for graph in graphs
    ]
    assert_close(kernel(pairs, graphs), kernel(graphs), 1e-12)


class SharedPairs(kernels.Pairwise):
    def represent(self, x):
        return Counter(itertools.pairwise(x))

    def compare(self, x, y):
        return sum(x[u] * y[u] for u in x)


class CountedPairs(kernels.Counting):
    def patterns(self, x):
        return itertools.pairwise(x)


class WeightedPairs(kernels.Counting):
    def patterns(self, x):
        return {u: -float(count) for u, count in Counter(itertools.pairwise(x)).items()}


@pytest.mark.parametrize("kernel", [SharedPairs(), CountedPairs(), WeightedPairs()], ids=repr)
@given(st.lists(st.lists(st.sampled_from([1, "1", 2.5]), max_size=5), min_size=1, max_size=5))
def test_custom_kernel_accepts_any_objects(kernel, samples):
    assert_matches_counts(kernel, samples, lambda x: Counter(itertools.pairwise(x)))


def test_string_kernels_are_exact_on_many_strings(rng):
    strings = ["".join(rng.choice(list("aaaaacgt"), rng.integers(0, 30))) for _ in range(700)]
    counts = (
        pd.DataFrame([Counter(list_windows(string, 5)) for string in strings]).fillna(0).to_numpy()
    )
    assert_close(kernels.Spectrum(5)(pd.Series(strings)), counts @ counts.T, 0)
    assert_close(
        kernels.Subsequence()(strings[:99])[90],
        [kernels.Subsequence()(strings[90:91], [string])[0, 0] for string in strings[:99]],
        1e-12,
    )


@pytest.mark.parametrize(
    "model", [*MODELS, mercer.SVC(approximation=mercer.IncompleteCholesky(20))], ids=repr
)
@pytest.mark.parametrize("sample_type", ["strings", "graphs"])
def test_every_estimator_accepts_strings_and_graphs(rng, model, sample_type):
    strings = ["".join(rng.choice(list("acgt"), 20)) for _ in range(50)]
    samples = strings if sample_type == "strings" else make_random_graphs(1, 200)
    kernel = kernels.Spectrum(3) if sample_type == "strings" else kernels.WeisfeilerLehman()
    samples = [sample for sample in samples if len(sample) > 4][:50]
    kernel = kernel.normalized()
    y = np.arange(50) % 2
    model = clone(model)
    if isinstance(model, mercer.KernelCCA):
        model.set_params(kernel_y="linear")
    expected = compute_output(
        clone(model).set_params(kernel="precomputed").fit(kernel(samples[:40]), y[:40]),
        kernel(samples[40:], samples[:40]),
    )
    assert_close(
        compute_output(model.set_params(kernel=kernel).fit(samples[:40], y[:40]), samples[40:]),
        expected,
        1e-6,
    )


def test_mixed_table_matches_the_dense_solution(rng, frame_class):
    numbers = rng.normal(size=(30, 2))
    strings = ["".join(rng.choice(list("acgt"), 9)) for _ in range(30)]
    table = frame_class(
        {"age": numbers[:, 0], "sequence": strings, "dose": numbers[:, 1], "note": ["x"] * 30}
    )
    K = compute_rbf(numbers, numbers, 1 / numbers.var(0).sum()) + kernels.Spectrum(3)(strings)
    model = mercer.KernelRidge(
        kernel=kernels.RBF().on(["age", "dose"]) + kernels.Spectrum(3).on("sequence")
    )
    assert_close(
        model.fit(table, numbers[:, 0]).predict(table),
        K @ np.linalg.solve(K + np.eye(30), numbers[:, 0]),
        1e-9,
    )
    with pytest.raises(ValueError, match="feature names"):
        model.predict(table[["dose", "sequence", "age", "note"]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mercer.SVC().fit(["ac", "gt"], [0, 1]), "takes vectors of numbers"),
        (lambda: kernels.RBF()(["ac", "gt"]), "takes vectors of numbers"),
        (lambda: (kernels.RBF() + kernels.Spectrum())(["12", "34"]), "takes vectors of numbers"),
        (
            lambda: type("K", (kernels.Pairwise,), {"compare": lambda *_: None})()([{1}]),
            "must return a finite",
        ),
        (lambda: kernels.Spectrum()(np.eye(3)), "list of strings"),
        (lambda: kernels.Spectrum()(["ac", None]), "sample 1"),
        (lambda: kernels.Spectrum()("acgt"), "got one str"),
        (lambda: kernels.WeightedDegree()(["ac"], ["acg"]), "equal length"),
        (lambda: kernels.WeisfeilerLehman()(["ac"]), "takes NetworkX graphs"),
        (lambda: kernels.RandomWalk(0.2)([nx.complete_graph(4)]), "under 0.111"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_values_match_kernlab_and_grakel(data_directory):
    reference = json.loads(
        (data_directory / "reference/kernlab_spectrum_promoters.json").read_text()
    )
    terminated = [s + "\n" for s in reference["sequences"]]
    assert_close(kernels.Spectrum(3)(terminated), reference["unnormalised"], 0)
    assert_close(kernels.Spectrum(3).normalized()(terminated), reference["normalised"], 1e-14)
    cases = json.loads((data_directory / "reference/grakel_mutag.json").read_text())["cases"]
    graphs = read_tu(data_directory / "MUTAG.zip")[0][:5]
    kernels_by_name = {
        "wl_subtree": kernels.WeisfeilerLehman(3),
        "shortest_path_labelled": kernels.ShortestPath(),
        "shortest_path_unlabelled": kernels.ShortestPath(labels=False),
    }
    for name, kernel in kernels_by_name.items():
        assert_close(kernel(graphs), cases[name]["gram"], 0)
        assert_close(kernel.normalized()(graphs), cases[f"{name}_normalised"]["gram"], 1e-14)


@pytest.mark.parametrize(
    ("name", "model", "min_accuracy"),
    [
        ("promoters.csv", mercer.SVC(kernel=kernels.Spectrum(4).normalized()), 0.9),
        ("MUTAG.zip", mercer.SVC(100, kernel=kernels.WeisfeilerLehman(1).normalized()), 0.85),
        ("NCI1.zip", mercer.SVC(10, kernel=kernels.WeisfeilerLehman(5).normalized()), 0.83),
    ],
)
def test_accuracy_on_public_data_reaches_the_minimum(data_directory, name, model, min_accuracy):
    if name.endswith("zip"):
        X, y = read_tu(data_directory / name)
    else:
        y, X = pd.read_csv(data_directory / name).T.to_numpy()
    folds = StratifiedKFold(10, shuffle=True, random_state=0)
    assert cross_val_score(model, X, y, cv=folds).mean() >= min_accuracy
