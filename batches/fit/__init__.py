"""The columns' statistics. Every value is checked; the training rows give vocabularies and scales."""
