"""Nearest neighbors, and the small Gaussian problems on them, several at a time in SIMD lanes."""
