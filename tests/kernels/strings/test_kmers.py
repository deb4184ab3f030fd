import itertools
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mercer
from mercer import kernels
from mercer.kernels.strings.windows import InexactKmerKernel
from tests.kernels.test_objects import assert_matches_counts, list_windows
from tests.oracles import assert_close

DNA_LISTS = st.lists(st.text("ACGT", max_size=9), min_size=1, max_size=4)


def compute_reverse_complement(string):
    return "".join({"A": "T", "C": "G", "G": "C", "T": "A"}[letter] for letter in reversed(string))


def count_gapped_kmers(string):
    position_pairs = list(itertools.combinations(range(4), 2))
    return Counter(
        ((i, j), window[i] + window[j])
        for window in list_windows(string, 4)
        for i, j in position_pairs
    )


def count_neighbors(string):
    pairs = itertools.product(itertools.product("ACGT", repeat=3), list_windows(string, 3))
    return Counter(u for u, window in pairs if sum(map(str.__ne__, u, window, strict=True)) <= 1)


@pytest.fixture(params=["count", "compare"], scope="module")
def algorithm(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            InexactKmerKernel, "_prefers_comparison", lambda *_: request.param == "compare"
        )
        yield


@pytest.mark.parametrize(
    ("kernel", "count_patterns"),
    [
        (kernels.GappedKmer(4, 2), count_gapped_kmers),
        (kernels.Mismatch(3, 1, "ACGT"), count_neighbors),
        (kernels.Spectrum(2), lambda string: Counter(list_windows(string, 2))),
    ],
)
@given(DNA_LISTS, st.booleans())
@settings(max_examples=12)
def test_kmer_kernels_match_explicit_counts_on_one_and_both_strands(
    algorithm, kernel, count_patterns, strings, both_strands
):
    def count_both_strands(string):
        counts = count_patterns(string) + count_patterns(compute_reverse_complement(string))
        return Counter({u: count / 2**0.5 for u, count in counts.items()})

    assert_matches_counts(
        kernel.set_params(reverse_complement=both_strands),
        strings,
        count_both_strands if both_strands else count_patterns,
    )


def test_long_unicode_strings_match_explicit_counts(algorithm, rng):
    """Long runs of one letter reach the limit of the 8-bit match counters."""
    for letters in ("AC", "A😀"):
        strings = ["".join(rng.choice(list(letters), n)) for n in (31, 32, 33, 600)] + ["A" * 700]
        assert_matches_counts(kernels.GappedKmer(4, 2), strings, count_gapped_kmers)


@pytest.mark.parametrize(
    "kernel",
    [
        kernels.Spectrum((2, 3)),
        kernels.Mismatch(4, 1, "ACGT"),
        kernels.GappedKmer(5, 3, reverse_complement=True),
    ],
)
def test_kmer_weights_sum_to_the_prediction(rng, kernel):
    *strings, query = ["".join(rng.choice(list("ACGT"), 25)) for _ in range(21)]
    table = pd.DataFrame({"id": range(20), "dna": strings})
    Y = rng.normal(size=(20, 2))
    model = mercer.LSSVR(kernel=3 * kernel.normalized().on("dna")).fit(table, Y)
    lengths = {kernels.Spectrum: [2, 3], kernels.Mismatch: [4], kernels.GappedKmer: [5]}[
        type(kernel)
    ]
    weights = mercer.kmer_weights(
        model, [window for n in lengths for window in list_windows(query, n)]
    )
    expected = model.predict(pd.DataFrame({"id": [0], "dna": [query]}))[0]
    assert_close(weights.sum() / np.sqrt(kernel.diag([query])) + model.intercept_, expected, 1e-10)
    default_weights = mercer.kmer_weights(model)
    assert set(list_windows(strings[0], lengths[0])) < set(default_weights.index)
    assert_close(default_weights, mercer.kmer_weights(model, default_weights.index), 1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: kernels.Spectrum(reverse_complement=True)(["ACGU"]),
            r"\['U'\] have no complement",
        ),
        (lambda: kernels.GappedKmer(4, 5)(["ACGT"]), "length must be an integer of at least 5"),
        (lambda: kernels.GappedKmer(60, 30)(["ACGT"]), "too long"),
        (lambda: mercer.kmer_weights(mercer.SVC().fit(np.eye(2), [0, 1])), "kernel is RBF"),
        (
            lambda: mercer.kmer_weights(
                mercer.SVC(kernel=kernels.Spectrum()).fit(["AAA", "CCC"], [0, 1]), ["AC"]
            ),
            "'AC'",
        ),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
