"""Train every model of DeepCTR-Torch and torch-rechub, unmodified, on two ranks and in a plain loop.

It exits with 1 unless all weights agree. The data is synthetic. The libraries are no dependencies of this
project, so install them first:

    .venv/bin/pip install --no-deps deepctr-torch torch-rechub
    .venv/bin/pip install transformers
"""

from __future__ import annotations

import argparse
import sys

from benchmarks.library_models.comparison import RANKS, TOLERANCE, compare
from trainpipe.testing import run_ranks


def main() -> int:
    parser = argparse.ArgumentParser(
        "scripts/check_library_models", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=["*"], help="patterns, such as '*/DeepFM'")
    agreements = run_ranks(compare, RANKS, parser.parse_args().models, timeout=3600)[0]
    print(f"{sum(agreements)} of {len(agreements)} models agree within {TOLERANCE:g}")
    return 0 if agreements and all(agreements) else 1


if __name__ == "__main__":
    sys.exit(main())
