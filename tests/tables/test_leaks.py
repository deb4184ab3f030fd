"""Detecting columns that leak the target."""

import numpy as np
import pandas as pd

from mercer.tables.leaks import find_leaking_columns


def test_only_columns_that_determine_the_target_are_leaks(rng):
    y = rng.normal(size=300)
    X = pd.DataFrame({"monotone": np.exp(3 * y), "abs": np.abs(y), "noise": rng.normal(size=300)})
    X["correlated"] = y + 0.5 * rng.normal(size=300)
    X["missing"] = np.where(y > 1, np.nan, X.noise)
    X["level"] = np.where(y > 1, "a", rng.choice(["b", "c"], 300))
    X["code"] = [f"c{i // 2}" for i in range(300)]
    column_types = {name: "number" if X[name].dtype == float else "category" for name in X}
    assert find_leaking_columns(X, column_types, y, is_classification=False) == ["monotone"]
    leaks = find_leaking_columns(X, column_types, y > 1, is_classification=True)
    assert leaks == ["monotone", "missing", "level"]
