"""Dense factorizations and iterative methods, on NumPy arrays or PyTorch tensors.

A function returns the array type that it is given: that of the right-hand operand for a product or
a solve, and that of the matrix for a factorization. Inside `use_device`, large NumPy operands are
also processed on the device. On the CPU, long operations are split into tasks for the thread pool,
so that Ctrl-C is handled between them.
"""
