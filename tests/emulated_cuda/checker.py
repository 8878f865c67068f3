"""The product's race checker, loaded from its file.

Importing it by name would import trainpipe from inside `import torch`, which trainpipe itself may have begun.
"""

import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

_spec = importlib.util.spec_from_file_location(f"{__name__}.races", ROOT / "trainpipe/testing/races.py")
races = sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(races)
