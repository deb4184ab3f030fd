"""Each function returns the array type that it is given, with the same values on a device."""

import numpy as np
import pytest

from mercer.backends.runtime.device import is_tensor, to_device, to_numpy, use_device
from mercer.linalg.cholesky import Cholesky, invert_lower_triangle, solve_with_root
from mercer.linalg.conjugate_gradients import solve_by_conjugate_gradients
from mercer.linalg.eigen import compute_pseudo_inverse, eigh, svd
from mercer.linalg.products import add_to_diagonal, dot, sum_squares
from mercer.linalg.qr import compute_triangular_root
from tests.oracles import assert_close

pytest.importorskip("torch")

FUNCTIONS = {
    "dot": lambda A: dot(A, A),
    "sum_squares": lambda A: sum_squares(A, 0),
    "add_to_diagonal": lambda A: add_to_diagonal(A, np.arange(6.0)),
    "lower": lambda A: Cholesky(A).lower,
    "solve": lambda A: Cholesky(A + 1).solve(A),
    "quadratic_forms": lambda A: Cholesky(A + 1).compute_quadratic_forms(A),
    "inverse_factor": lambda A: Cholesky(A).compute_inverse_factor(),
    "inverse": lambda A: Cholesky(A).compute_inverse(),
    "inverse_diagonal": lambda A: Cholesky(A).compute_inverse_diagonal(3),
    "invert_lower_triangle": invert_lower_triangle,
    "solve_with_root": lambda A: solve_with_root(A, A[0]),
    "triangular_root": lambda A: compute_triangular_root(A.__getitem__, len(A), A.diagonal()),
    "eigenvalues": lambda A: eigh(A)[0],
    "eigenvectors": lambda A: abs(eigh(A)[1]),
    "singular_values": lambda A: svd(A)[1],
    "pseudo_inverse": compute_pseudo_inverse,
    "conjugate_gradients": lambda A: (
        solve_by_conjugate_gradients(lambda V: A @ V, lambda R: R, A + 1, lambda R: False, 3).X
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_result_has_the_array_type_of_the_input(rng, name):
    function = FUNCTIONS[name]
    M = rng.normal(size=(6, 6))
    A = M @ M.T + np.eye(6)
    expected = function(A.copy())
    with use_device("torch:cpu"):
        from_array = function(A.copy())
        from_tensor = function(to_device(A.copy()))
    assert isinstance(from_array, np.ndarray)
    assert is_tensor(from_tensor)
    assert_close(from_array, expected, 1e-11)
    assert_close(to_numpy(from_tensor), expected, 1e-11)
