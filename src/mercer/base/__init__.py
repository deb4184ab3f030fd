"""The base classes and the utilities with which to write an estimator."""

import lazy_loader

# The names in __init__.pyi are imported on first use, since Mercer's own estimators import the
# submodules of this package.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
