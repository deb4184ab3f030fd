"""The version of Mercer."""

__version__ = "0.3.0"
