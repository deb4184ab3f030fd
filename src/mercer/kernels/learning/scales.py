"""Which parameter of a kernel scales its features, and with which exponent."""

from mercer.kernels.base import Kernel
from mercer.kernels.radial import SCALE_EXPONENTS, Periodic
from mercer.kernels.vector import VectorKernel


def find_scale_parameter(kernel: Kernel) -> tuple[str, float] | None:
    """Find the parameter that scales the features of a distance `kernel` after `resolve_params`.

    Return its name and the exponent p for which its unit is that of the features to the power p,
    such as ("gamma", −2) for the RBF kernel. Return None if there is no such parameter.
    """
    if not isinstance(kernel, VectorKernel) or isinstance(kernel, Periodic):
        return None
    if not kernel.pairing.power or type(kernel).scale is VectorKernel.scale:
        return None
    name = next((name for name in kernel.get_learnable_params() if name in SCALE_EXPONENTS), None)
    return None if name is None else (name, float(-kernel.pairing.power / SCALE_EXPONENTS[name]))
