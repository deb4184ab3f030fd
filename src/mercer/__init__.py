"""Mercer: fast kernel methods on any kernel, with answers checked in float64."""

import lazy_loader

# The names in __init__.pyi are imported on first use, so that a program loads only the methods that
# it calls, and the command line starts without scikit-learn or Numba.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)

# A star import must not shadow the standard library's `io`, nor a user's `kernels` or `tables`.
_NOT_STAR_IMPORTED = {"__version__", "io", "kernels", "plot", "tables", "testing"}
__all__ = [name for name in _names if name not in _NOT_STAR_IMPORTED]
