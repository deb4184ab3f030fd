"""Reading and writing files."""

import lazy_loader

# The names in __init__.pyi are imported on first use, so that loading a model skips the readers.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
