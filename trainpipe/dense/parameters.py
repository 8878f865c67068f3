"""The parameters that take whole gradients: which they are, and stepping each by its optimizer."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from trainpipe.comm.peers import Peers
from trainpipe.dense.replicas import Replicas
from trainpipe.dense.step import DenseStep
from trainpipe.streams import Streams
from trainpipe.tables.optim.declarations import declared
from trainpipe.tables.spec import PlacedTable

_USERS_FRAME = 5  # from a warning here up to the line that builds the pipeline


class DenseParameters:
    """The dense layers' parameters, and those of the tables that take no sparse update."""

    def __init__(
        self,
        step: DenseStep[Any],
        optimizer: Any,
        tables: Sequence[PlacedTable],
        peers: Peers,
        streams: Streams,
    ) -> None:
        self._optimizer = optimizer
        names = {parameter: name for name, parameter in step.model.named_parameters()}
        held = _held_by(optimizer)
        unreplicated = {placed.parameter for placed in tables if not placed.replicated}
        # An optimizer may hold parameters from outside the model, such as those of a loss.
        shared = [parameter for parameter in dict.fromkeys([*names, *held]) if parameter not in unreplicated]
        self.replicas = Replicas(
            step.replica_groups(shared), _with_sparse_gradients(step.model), peers, streams
        )
        # Tables, or their shards, that live on this rank alone and train by an ordinary optimizer.
        owned = [p.parameter for p in tables if p.sparse is None and not p.replicated and p.shards]
        self._stepped = self.replicas.parameters + owned
        self._counted = self.replicas.counted + owned
        self._everything = list({*self._stepped, *unreplicated})
        self._declared = [parameter for parameter in self._stepped if declared(parameter)]
        self._rates = {placed.parameter: placed.rate for placed in tables if placed.rate is not None}
        self.held_back = HeldBack(p for p in self._everything if declared(p) and p.is_leaf)

        trained = {*held, *self._declared}
        self.untrained = [p for p in self._stepped if p.requires_grad and p not in trained]
        if optimizer is not None:
            _warn(
                [names[p] for p in self.untrained],
                [p for p in tables if p.by_default and p.parameter in held],
            )
        self.replicas.broadcast()

    def clear_gradients(self) -> None:
        self.held_back.clear()
        for parameter in self._everything:
            parameter.grad = None

    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._stepped if parameter.grad is not None]

    def counted_gradients(self) -> list[Tensor]:
        """Over all ranks, these hold each gradient once."""
        found = [parameter.grad for parameter in self._counted if parameter.grad is not None]
        return [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in found]

    def step(self) -> None:
        """A parameter with a declared optimizer is stepped by that alone."""
        for parameter in self._declared:
            if parameter.grad is None:
                continue
            if (rate := self._rates.get(parameter)) is not None:
                declared(parameter)[0].param_groups[0]["lr"] = lr = rate()
                rate.settle(lr)  # or it would take that for a change
            for optimizer in declared(parameter):
                optimizer.step()
            parameter.grad = None  # the pipeline's optimizer may hold it too
        if self._optimizer is not None:
            self._optimizer.step()


class HeldBack:
    """Keeps gradients from the hook of `apply_optimizer_in_backward`, which would step after every batch.

    Inside a `with` block, each is taken out of `.grad` as it arrives. Outside, the hook works as it did.
    """

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._holding = False
        self._gradients: dict[Tensor, Tensor] = {}
        self._handles = []
        for parameter in parameters:
            trains = parameter.requires_grad  # a frozen one takes no hook, but may thaw later
            self._handles.append(parameter.requires_grad_().register_post_accumulate_grad_hook(self._take))
            parameter.requires_grad_(trains)

    def __enter__(self) -> None:
        self._holding = True

    def __exit__(self, *error: object) -> None:
        self._holding = False

    def _take(self, parameter: Tensor) -> None:
        if self._holding and parameter.grad is not None:
            earlier = self._gradients.get(parameter)
            self._gradients[parameter] = parameter.grad if earlier is None else earlier + parameter.grad
            parameter.grad = None

    def give_back(self) -> None:
        """Put the window's sums into `.grad`."""
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient
        self.clear()

    def clear(self) -> None:
        self._gradients.clear()

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()


def _held_by(optimizer: Any) -> dict[Any, None]:
    """An ordered set. torchrec's optimizers also list sharded tensors, which are not parameters."""
    groups = [] if optimizer is None else optimizer.param_groups
    listed = (parameter for group in groups for parameter in group["params"])
    return dict.fromkeys(p for p in listed if isinstance(p, nn.Parameter) or type(p) is Tensor)


def _with_sparse_gradients(model: nn.Module) -> set[Any]:
    return {m.weight for m in model.modules() if getattr(m, "sparse", None) is True and hasattr(m, "weight")}


def _warn(untrained: list[str], held_in_vain: list[PlacedTable]) -> None:
    if untrained:
        named = ", ".join(untrained[:8]) + (" and more" if len(untrained) > 8 else "")
        warnings.warn(
            f"no optimizer trains {named}; "
            "give them to the optimizer, or freeze them with requires_grad_(False)",
            stacklevel=_USERS_FRAME,
        )
    if names := [placed.table.name for placed in held_in_vain]:
        warnings.warn(
            f"the tables {names} train by the default, SGD at 0.01, and not by the optimizer that holds "
            "them; choose theirs with trainpipe.shard(table_optimizer=...)",
            stacklevel=_USERS_FRAME,
        )
