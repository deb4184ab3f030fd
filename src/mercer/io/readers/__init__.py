"""Readers of tables and of graph data sets."""
