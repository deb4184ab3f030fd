"""The smoothing spline, against SciPy and R."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import CubicSpline, make_smoothing_spline

from mercer import SmoothingSpline
from tests.oracles import assert_close


@given(lam=st.sampled_from([1e-4, 0.1, 30]), n=st.integers(5, 40), seed=st.integers(0, 99))
def test_fit_matches_scipy(lam, n, seed):
    rng = np.random.default_rng(seed)
    x = np.cumsum(rng.uniform(0.2, 1, n))
    y = rng.normal(size=n)
    w = rng.uniform(0.3, 3, n)
    order = rng.permutation(n)
    grid = rng.uniform(x[0], x[-1], 30)
    spline = SmoothingSpline(lam).fit(x[order], y[order], w[order])
    expected = make_smoothing_spline(x, y, w, lam)
    for derivative_order in range(4):
        assert_close(
            spline.derivative(grid, derivative_order), expected(grid, derivative_order), 1e-8
        )
    assert_close(spline.predict([x[-1] + 50]), [expected(x[-1]) + 50 * expected(x[-1], 1)], 1e-8)
    leverage = np.array([make_smoothing_spline(x, e, w, lam)(x) for e in np.eye(n)]).diagonal()
    assert spline.df_ == pytest.approx(leverage.sum())
    noise = w @ (y - expected(x)) ** 2 / (n - leverage.sum())
    assert_close(spline.predict(x, return_std=True)[1], np.sqrt(noise * leverage / w), 1e-6)


@pytest.mark.parametrize(("jitter", "offset"), [(0, 0), (1e-8, 0), (1e-14, 0), (0, 1.7e9)])
def test_near_ties_give_the_fit_of_exact_ties(rng, jitter, offset):
    x = np.repeat(np.arange(20.0), 3)
    y = np.sin(x / 3) + 0.2 * rng.normal(size=60)
    spline = SmoothingSpline(1).fit(
        (x + jitter * rng.normal(size=60) + offset)[::-1, None], y[::-1]
    )
    np.testing.assert_allclose(
        spline.predict(np.arange(3) + offset), [0.0538, 0.36355, 0.61823], atol=1e-5
    )


def test_extreme_penalties_give_the_interpolant_and_the_line(rng):
    x = np.sort(rng.random(9))
    y = rng.normal(size=9)
    grid = np.linspace(0.3, 0.7, 9)
    for spline in (SmoothingSpline(0), SmoothingSpline(df=9)):
        assert_close(
            spline.fit(x, y).predict(grid), CubicSpline(x, y, bc_type="natural")(grid), 1e-8
        )
    for spline in (SmoothingSpline(1e30), SmoothingSpline(df=2)):
        assert_close(spline.fit(x, y).predict(grid), np.polyval(np.polyfit(x, y, 1), grid), 1e-8)


def test_fit_matches_r(data_directory):
    reference = json.loads((data_directory / "reference/r_smooth_spline_mcycle.json").read_text())
    x, y = pd.read_csv(data_directory / "mcycle.csv").to_numpy().T
    assert SmoothingSpline().fit(x, y).df_ == pytest.approx(12.26, abs=0.01)
    for case in reference["cases"].values():
        spline = SmoothingSpline(case["lambda_original_x_units"]).fit(x, y)
        np.testing.assert_allclose(
            spline.predict(reference["unique_x"]), case["fitted_at_unique_x"], atol=2e-3
        )
        assert SmoothingSpline(df=case["df"]).fit(x, y).lam_ == pytest.approx(spline.lam_, rel=1e-2)


def test_fit_is_accurate_on_a_million_points(rng):
    x = rng.uniform(0, 1e4, 10**6)
    spline = SmoothingSpline().fit(x, np.sin(x / 500) + rng.normal(size=10**6))
    assert spline.score(x, np.sin(x / 500)) > 0.9998
    assert spline.noise_ == pytest.approx(1, abs=0.01)


def test_integer_weights_equal_repeated_rows(rng):
    x = rng.random(80)
    counts = rng.integers(0, 3, 80)
    y = np.sin(6 * x) + 0.2 * rng.normal(size=80)
    weighted = SmoothingSpline().fit(x, y, counts)
    assert_close(
        weighted.predict(x),
        SmoothingSpline().fit(x.repeat(counts), y.repeat(counts)).predict(x),
        1e-6,
    )
    assert weighted.score(x, np.sin(6 * x)) > 0.97


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({}, [1, 1, 1], "2 distinct"),
        ({"df": 4}, [1, 2, 3], "4 distinct"),
        ({"df": 2, "lam": 1}, [1, 2, 3], "not both"),
        ({}, [1, np.nan, 3], "NaN"),
        ({}, np.eye(3), "one feature"),
    ],
)
def test_invalid_input_is_refused(options, x, message):
    with pytest.raises(ValueError, match=message):
        SmoothingSpline(**options).fit(x, [1, 2, 4])


def test_fit_is_unchanged_in_units_whose_cube_overflows():
    x = np.arange(30.0)
    expected = SmoothingSpline().fit(x, np.sin(x / 4)).predict(x)
    unit = 2.0**470
    assert_close(SmoothingSpline().fit(x * unit, np.sin(x / 4)).predict(x * unit), expected, 1e-12)
