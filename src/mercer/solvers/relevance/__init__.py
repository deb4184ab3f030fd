"""Sparse Bayesian learning: a prior variance for each basis function, of which most become zero."""
