"""Statistical tests with kernels."""
