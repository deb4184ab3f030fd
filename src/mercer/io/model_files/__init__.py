"""Mercer's own model files. docs/model-files.md specifies the format."""
