"""The kernels for fingerprints, series, strings and graphs, in estimators and model files."""

import numpy as np
import pytest
from sklearn.base import clone

import mercer
from mercer import kernels
from tests.base.test_common import MODELS, compute_output
from tests.oracles import assert_close

rng = np.random.default_rng(0)
CYCLE_GRAPH = np.roll(np.eye(5), 1, 0) + np.roll(np.eye(5), -1, 0)
CASES = [
    (kernels.Tanimoto(), rng.random((36, 70)) < 0.3),
    (kernels.MinMax(), rng.poisson(2, (36, 9))),
    (kernels.ANOVA(gamma=0.5), rng.normal(size=(36, 3))),
    (
        kernels.GlobalAlignment(3.0, 5),
        [rng.normal(size=(rng.integers(8, 11), 2)) for _ in range(36)],
    ),
    (
        kernels.GappedKmer(5, 3, True).normalized(),
        ["".join(letters) for letters in rng.choice(list("ACGT"), (36, 30))],
    ),
    (
        kernels.Propagation(1, 1.0, origin=0).normalized(),
        [(CYCLE_GRAPH, attributes) for attributes in rng.normal(size=(36, 5, 2))],
    ),
]


@pytest.mark.parametrize("case_index", range(len(CASES)))
def test_saved_model_matches_a_model_on_the_precomputed_matrix(case_index, tmp_path):
    """Estimators see a kernel only through its tiles, so each is tested with two of the cases."""
    kernel, X = CASES[case_index]
    y = np.arange(30) % 2
    K = kernel(X, X[:30])
    for model in MODELS[case_index % 3 :: 3]:
        expected = compute_output(
            clone(model).set_params(kernel="precomputed").fit(K[:30], y), K[30:]
        )
        mercer.save(clone(model).set_params(kernel=kernel).fit(X[:30], y), tmp_path / "model")
        assert_close(compute_output(mercer.load(tmp_path / "model"), X[30:]), expected, 1e-6)
