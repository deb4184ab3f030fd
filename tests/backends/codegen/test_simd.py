"""SIMD implementations of traced formulas, against NumPy."""

import numpy as np
import pytest

from mercer.backends.codegen.formula import trace_formula
from mercer.backends.codegen.pairings import DOT, KernelSpec
from mercer.backends.tiles.dense import DenseTiles

NONNEGATIVE_VALUES = np.r_[0, np.geomspace(1e-300, 1e300, 2001)]
SIGNED_VALUES = np.r_[
    np.linspace(-700, 700, 2001), np.geomspace(1e-20, 2, 500), -np.geomspace(1e-9, 2, 99)
]


def evaluate_compiled(function, x):
    """Return ``function(x)``, computed as the profile of a dot-product kernel."""
    spec = KernelSpec(DOT, 1.0, function)
    assert spec.formula is not None
    return DenseTiles(spec, np.ones((1, 1)), x[:, None]).compute_tile(
        np.arange(1), np.arange(len(x))
    )[0]


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (np.exp, SIGNED_VALUES),
        (np.tanh, SIGNED_VALUES),
        (np.log, NONNEGATIVE_VALUES[1:]),
        (np.log1p, NONNEGATIVE_VALUES),
        (lambda t: t**0.3 + t**0.5, NONNEGATIVE_VALUES),
        (lambda t: t**7 / 3 - (t**2 + 1) ** -2, SIGNED_VALUES),
        (lambda t: np.where(t > 1, np.minimum(t, 5), abs(t)) * (t != 0), SIGNED_VALUES),
    ],
)
def test_compiled_functions_match_numpy(function, x):
    np.testing.assert_allclose(evaluate_compiled(function, x), function(x), rtol=1e-13)


def test_compiled_cos_matches_numpy():
    np.testing.assert_allclose(
        evaluate_compiled(np.cos, SIGNED_VALUES), np.cos(SIGNED_VALUES), atol=2e-13
    )


def test_compiled_exp_handles_overflow_underflow_and_nan():
    x = np.array([-np.inf, -1e300, -800, 0, 800, np.inf, np.nan])
    np.testing.assert_array_equal(
        evaluate_compiled(np.exp, x), [0, 0, 0, 1, np.inf, np.inf, np.nan]
    )


def test_traced_steps_do_not_depend_on_constants():
    first = trace_formula(lambda t: np.exp(-2 * t))
    second = trace_formula(lambda t: np.exp(-3 * t))
    assert first.steps == second.steps
    assert [*first.constants, *second.constants] == [-2, -3]
