"""The fold over composite kernels, against the kernels' own matrices."""

import numpy as np
import pytest

from mercer.backends.dataset import Dataset
from mercer.kernels import RBF, Linear, Matern
from mercer.kernels.learning.fold import (
    combine_values,
    differentiate_operator,
    fold_kernel,
    get_sub_kernels,
)

X = np.random.default_rng(0).normal(size=(7, 4))
COMPOSITE = (2.0 * RBF().on([2, 0]) + Linear() ** 2).on([3, 1, 0]).named("trend") * (
    Matern().normalized() + 0.5
)


def list_leaves(kernel, *is_composite):
    def describe_leaf(leaf, path):
        columns = None if path.columns is None else path.columns.tolist()
        return [(type(leaf).__name__, path.prefix, columns)]

    def concatenate_lists(composite, operands, path):
        return [leaf for leaves in operands.values() for leaf in leaves]

    return fold_kernel(kernel, describe_leaf, concatenate_lists, *is_composite)


def test_fold_of_leaf_matrices_equals_the_kernel_matrix():
    kernel = COMPOSITE.resolve_params(Dataset(X))

    def evaluate_leaf(leaf, path):
        return leaf.compute_matrix(path.select_columns(X), path.select_columns(X))

    actual = fold_kernel(kernel, evaluate_leaf, combine_values)
    np.testing.assert_allclose(actual, kernel.compute_matrix(X, X), rtol=1e-12)


def test_paths_hold_parameter_prefixes_and_composed_columns():
    kernel = COMPOSITE.resolve_params(Dataset(X))
    assert list_leaves(kernel) == [
        ("RBF", "k1__kernel__kernel__k1__kernel__kernel__", [0, 3]),
        ("Linear", "k1__kernel__kernel__k2__kernel__", [3, 1, 0]),
        ("Normalized", "k2__k1__", None),
        ("Constant", "k2__k2__", None),
    ]
    assert list_leaves(kernel, get_sub_kernels)[2] == ("Matern", "k2__k1__kernel__", None)


@pytest.mark.parametrize(
    "kernel", [RBF() + RBF(), RBF() * RBF(), 3.0 * RBF(), RBF() ** 3, RBF().named("a")], ids=repr
)
def test_operator_derivative_matches_the_complex_step(kernel):
    values = dict(zip(get_sub_kernels(kernel), (0.7, 1.9), strict=False))
    for name, value in values.items():
        expected = combine_values(kernel, values | {name: value + 1e-20j}).imag / 1e-20
        assert differentiate_operator(kernel, name, values.get) == pytest.approx(expected)
