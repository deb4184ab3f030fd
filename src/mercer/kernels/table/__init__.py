"""The kernel that is learned from a table: how cells become coordinates, and its formula."""
