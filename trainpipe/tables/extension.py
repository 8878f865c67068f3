"""Imports the C extensions. Each is None if the project was installed without a C compiler."""

from importlib import import_module
from typing import Any


def _compiled(name: str) -> Any:
    try:
        return import_module(f"trainpipe.tables.{name}")
    except ImportError:
        return None


extension = _compiled("kernels._native")
probing = _compiled("store._probe")
