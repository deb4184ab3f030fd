"""Assertions on components, whose signs are arbitrary."""

import numpy as np

from tests.oracles import assert_close


def assert_close_up_to_sign(actual, expected, tol):
    """Assert that each column of `actual` is within `tol` of plus or minus that of `expected`."""
    assert_close(actual * np.sign((actual * expected).sum(0)), expected, tol)
