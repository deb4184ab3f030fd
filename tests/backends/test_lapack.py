"""The integer width of the calls into SciPy's BLAS and LAPACK."""

import ctypes
import runpy

import numpy as np
import pytest
from scipy.linalg import cython_blas

from mercer.backends import lapack


@pytest.mark.parametrize("integer_size", [4, 8])
def test_integers_have_the_width_of_the_scipy_build(integer_size, monkeypatch):
    monkeypatch.setattr(cython_blas, "_blas_int_size", lambda: integer_size)
    module = runpy.run_path(lapack.__file__)
    sizes = []

    def record_sizes(*arguments):
        references = [argument._obj for argument in arguments if hasattr(argument, "_obj")]
        sizes.extend(ctypes.sizeof(value) for value in references if type(value.value) is int)

    module["_call_routine"].__globals__["_load_routine"] = lambda name, n_arguments: record_sizes
    module["solve_cholesky"](np.eye(3), np.ones((2, 3)))  # potrs: n, nrhs, lda, ldb and info
    module["invert_factor"](np.eye(3))  # trtri: n, lda and info
    assert sizes == [integer_size] * 8
