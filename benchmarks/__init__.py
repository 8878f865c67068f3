"""The measurements behind the figures in the docs. README.md lists them."""
