import tracemalloc

import numpy as np

from mercer import LPSVC


def test_column_generation_stays_within_cache_size(rng):
    X = rng.normal(size=(1500, 2))
    y = X[:, 0] * X[:, 1] > 0
    expected = LPSVC(tol=1e-8).fit(X, y).decision_function(X)
    tracemalloc.start()
    try:
        model = LPSVC(tol=1e-8, cache_size=2).fit(X, y)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 3 * 2**20
    np.testing.assert_allclose(model.decision_function(X), expected, atol=1e-4)
