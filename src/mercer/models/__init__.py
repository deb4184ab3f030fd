"""Fitted functions, and how their values become predictions."""
