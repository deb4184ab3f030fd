"""Detecting numbers that stand for missing values."""

import numpy as np
import pytest

from mercer.tables.placeholders import describe_placeholders


@pytest.mark.parametrize(
    ("value", "low", "high", "is_placeholder"),
    [
        (-200, 600, 2000, True),
        (-99, -5, 40, True),
        (9999, 18, 90, True),
        (0, 100, 120, False),  # a true zero
        (100, 0, 99, False),  # a cap
        (-5, -4, 40, False),
    ],
)
def test_repeated_outlying_integer_gets_a_note(value, low, high, is_placeholder):
    column = np.r_[np.linspace(low, high, 50), [value] * 6, np.nan]
    notes = list(describe_placeholders({"a": column, "b": column, "single": column[:51]}))
    assert len(notes) == int(is_placeholder)
    assert all("of a, b. It is" in note and f"--missing {value}" in note for note in notes)
