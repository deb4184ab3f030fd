"""Duplicate rows: which rows are equal, and how many independent observations they hold."""
