"""Each query's list of best items: a model's, from shelf.py, and those of the simple rules."""
