"""How rows step: the row optimizers, what users declare, and learning rates."""
