"""The output of `TableEncoder` for each column type."""

import numpy as np
import pandas as pd
import pytest

from mercer.tables import Reading, TableEncoder
from mercer.tables.encoder import MAX_LEVELS


def encode_column(column_type, train_values, test_values):
    """Fit an encoder on a column of `train_values`, and return its rows for `test_values`."""
    column_types = {"a": column_type}
    reading = Reading()
    train = reading.typed(pd.DataFrame({"a": train_values}), column_types)
    test = reading.typed(pd.DataFrame({"a": test_values}), column_types)
    return TableEncoder(column_types).fit(train).transform(test).tolist()


def test_equivalent_spellings_match_one_level():
    test_values = ["N/A", "3.0", "none", " RED", "new"]
    encoded = encode_column("category", ["", "3", "None", "red"], test_values)
    assert encoded == np.eye(5, 4).tolist()


def test_only_the_most_frequent_levels_are_encoded():
    frequent = [f"level {index:03}" for index in range(MAX_LEVELS)]
    encoded = encode_column("category", ["a rare one", *frequent * 2], [*frequent, "a rare one"])
    assert encoded == np.eye(MAX_LEVELS + 1, MAX_LEVELS).tolist()


def test_letter_case_is_kept_in_molecules_but_not_in_dna():
    assert encode_column("sequence", ["C1CCCCC1", "CCO"], ["c1ccccc1"]) == [["c1ccccc1"]]
    assert encode_column("sequence", ["CCO", "Cc"], ["Cc"]) == [["Cc"]]
    assert encode_column("sequence", ["acgt", "ggta"], ["ACGT"]) == [["acgt"]]


def test_vector_entries_have_a_common_scale():
    assert encode_column("vector", [[0, 0], [6, 8]], [[8, 4], None]) == [[1, 0], [0, 0]]
    with pytest.raises(ValueError, match="lists of 3 numbers, but had 2"):
        encode_column("vector", [[0, 0], [6, 8]], [[1, 2, 3]])
