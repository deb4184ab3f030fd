"""The report's comparison with a linear model."""

import pytest

from mercer.cli.report import _compare_with_linear


@pytest.mark.parametrize(
    ("n_rows", "n_model_errors", "n_linear_errors", "expected"),
    [
        (344, 3, 4, "about as well"),
        (34400, 300, 400, "The error rate is 25% lower"),
        (34400, 400, 300, "A linear model's error rate is 25% lower"),
    ],
)
def test_only_a_significant_difference_is_reported(
    n_rows, n_model_errors, n_linear_errors, expected
):
    summary = {
        "scores": {"accuracy": 1 - n_model_errors / n_rows},
        "linear": {"accuracy": 1 - n_linear_errors / n_rows},
        "classes": ["a", "b"],
        "held_out_rows": n_rows,
    }
    assert expected in _compare_with_linear(summary)
