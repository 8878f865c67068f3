"""Which row an id has, and where rows live."""
