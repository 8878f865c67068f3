"""Replaces methods of the model's modules for one batch, so that the pipeline does their lookups."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any


class Patches:
    """Inside the block, `module.name` is the given function. Outside it the modules are untouched."""

    def __init__(self, patches: Iterable[tuple[object, str, Callable[..., Any]]]) -> None:
        self._patches = [(vars(module), name, function) for module, name, function in patches]

    def __enter__(self) -> None:
        if not self._patches:  # This is the usual case for DDP's patches, and it runs twice a batch.
            return
        self._before = [attributes.get(name) for attributes, name, _ in self._patches]
        for attributes, name, function in self._patches:
            attributes[name] = function

    def __exit__(self, *error: object) -> None:
        if not self._patches:
            return
        for (attributes, name, _), before in zip(self._patches, self._before, strict=True):
            if before is None:
                del attributes[name]
            else:
                attributes[name] = before
