"""How a Gram matrix is computed. Solvers see a kernel only through these classes."""
