"""Solvers. Each works on any Gram matrix, and ends by checking its answer in float64."""
