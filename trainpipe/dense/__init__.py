"""The dense step, and the parameters that take whole gradients."""
