"""Eigenproblems of Gram matrices and graphs, and clustering by their eigenvectors."""
