"""Matrices that are computed one tile at a time."""
