"""Clustering in a kernel's feature space, and by the spectrum of a graph."""
