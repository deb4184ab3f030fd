"""Benchmarks of Mercer against its fastest peers. Run ``make bench``."""
