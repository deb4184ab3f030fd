"""Tuned models of a raw table: what the command line does, for use in Python."""

from mercer.columns.checks import skip_column_checks
from mercer.columns.reading import Reading
from mercer.tables.encoder import TableEncoder
from mercer.tables.model import TableModel

__all__ = ["Reading", "TableEncoder", "TableModel", "skip_column_checks"]
