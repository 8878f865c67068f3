"""Ids to the ranks that own their rows, vectors back, and gradients to the owners again."""
