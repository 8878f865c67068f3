"""The batches of one optimizer step, from the first one's forward to the update."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from trainpipe.tables.exchange.lookup import Lookup


@dataclass
class Window:
    """Each loss is scaled by its batch's weight over `expected`, the weight that the ranks announced.

    A window that ends early, as by flush(), corrects its gradient by `expected / weight`.
    """

    source: Any
    expected: float = 0.0
    weight: float = 0.0
    turns: int = 0
    lookups: list[Lookup] = field(default_factory=list)
    losses: list[Tensor] = field(default_factory=list)
