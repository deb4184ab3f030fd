"""Composite kernels: sums, products, powers, weights, normalization, names and column selection."""

from mercer.kernels.algebra.arithmetic import Constant, Power, Product, Scaled, Sum
from mercer.kernels.algebra.wrappers import Named, Normalized, OnColumns

__all__ = ["Constant", "Named", "Normalized", "OnColumns", "Power", "Product", "Scaled", "Sum"]
