"""Code generation: from a kernel's formula to SIMD instructions."""
