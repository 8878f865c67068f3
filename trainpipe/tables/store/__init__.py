"""How a rank stores its rows of a table: which row an id has, where that row is, and what has changed."""
