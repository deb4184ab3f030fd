"""Solvers for the weights of explicit features, in one process or on Dask."""
