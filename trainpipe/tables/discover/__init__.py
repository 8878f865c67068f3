"""Finding the tables of a model, which changes nothing; and placing them, which does."""
