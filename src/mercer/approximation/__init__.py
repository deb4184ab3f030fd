"""Transformers to a few features whose dot products are close to a kernel."""
