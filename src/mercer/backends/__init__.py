"""Where arithmetic runs: compiled SIMD code, tiles, threads and memory."""
