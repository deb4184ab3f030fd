"""A SIMD exponential, for compiled loops that `call_routine` it on a buffer."""

import functools

import numpy as np

from mercer.backends.codegen.pairings import SQUARED_DISTANCE, CompiledProfile, KernelSpec


@functools.cache
def compile_exponential() -> CompiledProfile:
    """Compile a routine that replaces each float64 t by e⁻ᵗ. Return its address and constants."""
    return KernelSpec(SQUARED_DISTANCE, 1.0, lambda t: np.exp(-t)).compile_profile(
        np.dtype(np.float64)
    )
