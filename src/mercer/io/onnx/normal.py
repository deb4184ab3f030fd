"""The standard normal distribution in a graph. ONNX Runtime's erf is float32 only."""

import numpy as np
from scipy import special

from mercer.io.onnx.tensors import Symbolic

_N_NEWTON_STEPS = 6
_CHEBYSHEV_DEGREE = 24


def compute_log_tail(z: Symbolic) -> Symbolic:
    """Return log Φ(−z) for z ≥ 0, by a Chebyshev series."""

    def compute_remainder(x: Symbolic) -> Symbolic:
        """Return the smooth term log Φ(−z) + z²/2 − log t, at x = 2t − 1 = (4 − z) / (4 + z)."""
        return np.log(special.erfcx(4 * (1 - x) / (1 + x) / np.sqrt(2)) / (1 + x))

    coefficients = np.polynomial.chebyshev.chebinterpolate(compute_remainder, _CHEBYSHEV_DEGREE)
    t = 4 / (4 + z)
    x = 2 * t - 1
    current = 0.0
    previous = 0.0
    for coefficient in coefficients[:0:-1]:  # Clenshaw's recurrence
        current, previous = 2 * x * current - previous + coefficient, current
    return x * current - previous + coefficients[0] + np.log(t) - z * z / 2


def compute_quantile(p: Symbolic) -> Symbolic:
    """Return Φ⁻¹(p) for 0 < p < 1. Newton's method descends to it, as log Φ is concave."""
    log_target = np.log(np.minimum(p, 1 - p))
    z = np.sqrt(-2 * log_target)
    for _ in range(_N_NEWTON_STEPS):
        log_tail = compute_log_tail(z)
        z = z + (log_tail - log_target) * np.sqrt(2 * np.pi) * np.exp(log_tail + z * z / 2)
    return np.sign(p - 0.5) * z
