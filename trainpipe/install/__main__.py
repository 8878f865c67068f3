"""Runs `trainpipe setup` as `python -m trainpipe.install`, for where the command is not on the path."""

import sys

from trainpipe.install import setup

sys.exit(setup(cpu="--cpu" in sys.argv[1:]))
