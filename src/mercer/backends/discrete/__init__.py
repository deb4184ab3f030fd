"""Compiled loops for kernels on strings, graphs, time series, bit vectors and feature subsets."""
