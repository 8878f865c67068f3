"""Bypasses a model's DDP wrappers while the pipeline runs it.

DDP would all-reduce after every batch, and cannot cope with ranks that take different branches. replicas.py
sums the gradients instead, once for each optimizer step.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from trainpipe.tables.patching import Patches

# These wrappers have their autograd hooks off. Each maps to the forward pre-hook that will restore them.
_without_hooks: weakref.WeakKeyDictionary[nn.Module, RemovableHandle] = weakref.WeakKeyDictionary()


class WithoutDDP(Patches):
    """A context in which each DDP wrapper in the model calls its module and does nothing else."""

    def __init__(self, model: nn.Module) -> None:
        self.wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
        super().__init__((wrapper, "forward", wrapper.module) for wrapper in self.wrappers)

    def __enter__(self) -> None:
        # With static_graph=True, DDP counts the gradients of its first step. Had it counted ours, it would
        # wait for too many ever after, and a plain loop on this model would silently stop summing over ranks.
        for wrapper in self.wrappers:
            if wrapper.static_graph and wrapper not in _without_hooks:
                wrapper._remove_autograd_hooks()
                _without_hooks[wrapper] = wrapper.register_forward_pre_hook(_restore_reducer)
        super().__enter__()

    def rank_local(self) -> set[nn.Parameter]:
        """Return the parameters that DDP was told to ignore."""
        return {
            parameter
            for wrapper in self.wrappers
            for name, parameter in wrapper.module.named_parameters()
            if name in wrapper.parameters_to_ignore and parameter.is_leaf
        }


def _restore_reducer(wrapper: Any, _: object) -> None:
    """Give the DDP wrapper a new reducer, as unpickling does, when the user trains through it again."""
    if wrapper in _without_hooks and torch.is_grad_enabled() and "forward" not in vars(wrapper):
        _without_hooks.pop(wrapper).remove()
        fresh = {"_static_graph_delay_allreduce_enqueued": False, "_has_rebuilt_buckets": False}
        wrapper.__setstate__(vars(wrapper) | fresh)
