"""Embeddings and kernels from a graph of the samples."""
