"""Linear systems in a Gram matrix, their preconditioners, and column selection."""
