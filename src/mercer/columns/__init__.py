"""Type inference, parsing and the schema for the columns of a table."""
