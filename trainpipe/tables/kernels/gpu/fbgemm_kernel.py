"""The kernel that calls fbgemm's table-batched embedding on the pipeline's own memory.

To fbgemm a fused table is one table, and a window's bags are one batch. Its module would allocate the table
and tie the update to autograd, so this file calls the operators that the module's forward and backward call.

On CUDA, fbgemm sums a row that has over 1,024 ids in a window with atomics. The last bits of such a row can
differ from run to run, unless `torch.use_deterministic_algorithms` is on.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainpipe.comm.flat import concat
from trainpipe.streams import Streams
from trainpipe.tables.kernels.base import BagGradients, Bags, Kernel, ShardStep, reached_bags, side_by_side
from trainpipe.tables.optim.base import RowOptimizer
from trainpipe.tables.optim.rules import AdagradRule, RowWiseAdagradRule, SGDRule
from trainpipe.tables.store.row_store import Slots

_FLOAT32 = 0  # This is fbgemm's number for the dtype of the pooled vectors.
_BAG_BITS = 31  # fbgemm packs a table's number and a bag's into 32 bits, and there is one table.
# These are the values that fbgemm's own backward passes on CUDA.
_BAGS_A_BLOCK = 32
_MOST_IDS_A_WARP = 32
_WIDEST = 1024
_SMALLEST_EPS = 1e-30  # A smaller one may be zero in float32.


def is_exact_for(width: int, dtype: torch.dtype, optimizer: RowOptimizer) -> bool:
    """Return whether fbgemm gives the weights that the other kernels give for such a table.

    It cannot skip a bag that the backward did not reach, so a gradient of zeros must leave a row as it is.
    That rules out Adam, weight decay, and an Adagrad that would divide zero by zero. It also rounds half
    precision with draws of its own, and reads rows four columns at a time.
    """
    if type(optimizer) not in (SGDRule, AdagradRule, RowWiseAdagradRule) or optimizer.moves_on_zero_gradient:
        return False
    if optimizer.state and optimizer.eps < _SMALLEST_EPS:
        return False
    return dtype is torch.float32 and width % 4 == 0 and width <= _WIDEST


class _Runs:
    """A window's bags. fbgemm sorts them inside its update, so they are sorted here only when needed."""

    def __init__(self, bags: Bags, slots: int, general: Kernel) -> None:
        self.bags = bags
        self._sort = functools.partial(general.prepare, bags, slots)

    @functools.cached_property
    def sorted(self) -> Any:
        return self._sort()


class FbgemmKernel:
    """A kernel that pools and updates by fbgemm, and leaves to `general` what fbgemm cannot do.

    That is the norm of a gradient, a step in which the shards of a fused table have different rates, and any
    table for which fbgemm is not exact.
    """

    name = "fbgemm"

    def __init__(self, streams: Streams, general: Kernel) -> None:
        # Importing fbgemm registers its operators, and takes seconds.
        from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode

        self._streams = streams
        self._general = general
        self._location = int(EmbeddingLocation.HOST if streams.on_host else EmbeddingLocation.DEVICE)
        self._pooling_mode = int(PoolingMode.SUM)

    def pool(self, weight: Tensor, bags: Bags, features: int = 1) -> Tensor:
        rows, width = weight.shape
        if not (len(bags.ids) and rows and is_exact_for(width, weight.dtype, SGDRule())):
            return self._general.pool(weight, bags, features)
        forward = _operator(f"split_embedding_codegen_forward_{_weighting(bags)}")
        pooled: Tensor = forward(
            **self._arguments(weight, bags),
            total_D=width,
            uvm_cache_stats=weight.new_empty(0, dtype=torch.int32),
            is_experimental=False,
        )
        return side_by_side(pooled, features)

    def prepare(self, bags: Bags, slots: int) -> _Runs:
        return _Runs(bags, slots, self._general)

    def squared_norms(self, runs: _Runs, gradients: Sequence[BagGradients], ends: list[int]) -> Tensor:
        return self._general.squared_norms(runs.sorted, gradients, ends)

    def update(
        self,
        runs: _Runs,
        gradients: Sequence[BagGradients],
        slots: Slots,
        optimizer: RowOptimizer,
        steps: Sequence[ShardStep],
        scale: Tensor | float = 1.0,
    ) -> None:
        rates = {step.factors.rate for step in steps}
        is_exact = is_exact_for(slots.weight.shape[1], slots.weight.dtype, optimizer)
        if not (is_exact and len(rates) == 1 and len(runs.bags.ids)):
            self._general.update(runs.sorted, gradients, slots, optimizer, steps, scale)
            return
        arguments = self._arguments(slots.weight, runs.bags)
        for state in optimizer.state:
            arguments |= self._state_arguments(slots.state[state.name], arguments)
            arguments["eps"] = optimizer.eps
        backward = _operator(f"split_embedding_backward_codegen_{optimizer.kind}_{_weighting(runs.bags)}")
        backward(
            **arguments,
            grad_output=_scaled(gradients, scale),
            learning_rate_tensor=torch.tensor(rates.pop(), dtype=torch.float32, device="cpu"),
            total_hash_size_bits=len(slots.weight).bit_length(),
            BT_block_size=_BAGS_A_BLOCK,
            max_segment_length_per_warp=_MOST_IDS_A_WARP,
            info_B_num_bits=_BAG_BITS,
            info_B_mask_int64=(1 << _BAG_BITS) - 1,
            mixed_D=False,
            stochastic_rounding=False,
            use_uniq_cache_locations=False,
            use_homogeneous_placements=True,
        )

    def _arguments(self, weight: Tensor, bags: Bags) -> dict[str, Any]:
        """Return the description of the table and of the bags, which both directions take."""
        rows, width = weight.shape
        row_bounds = self._streams.constant([0, rows], torch.int64)
        small_numbers = self._streams.constant([0, width, self._location], torch.int32)
        host_weights, dev_weights = _on_host_and_device(weight)
        nothing = weight.new_empty(0)
        return {
            "host_weights": host_weights,
            "dev_weights": dev_weights,
            "uvm_weights": nothing,
            "lxu_cache_weights": nothing.view(0, 0),
            "lxu_cache_locations": nothing.int(),
            "weights_placements": small_numbers[2:],
            "weights_offsets": row_bounds[:1],
            "D_offsets": small_numbers[:2],
            "max_D": width,
            "hash_size_cumsum": row_bounds,
            "indices": bags.ids.clamp(0, rows - 1),  # An id that nobody has checked must not leave the table.
            "offsets": torch.nn.functional.pad(bags.lengths.cumsum(0), (1, 0)),
            "indice_weights": None if bags.weights is None else bags.weights.contiguous(),
            "pooling_mode": self._pooling_mode,
            "output_dtype": _FLOAT32,
        }

    @staticmethod
    def _state_arguments(state: Tensor, table: dict[str, Any]) -> dict[str, Any]:
        on_host, on_device = _on_host_and_device(state)
        return {
            "momentum1_host": on_host,
            "momentum1_dev": on_device,
            "momentum1_uvm": table["uvm_weights"],
            "momentum1_placements": table["weights_placements"],
            "momentum1_offsets": table["weights_offsets"],
        }


def _scaled(gradients: Sequence[BagGradients], scale: Tensor | float) -> Tensor:
    """Return the gradients as one matrix. A bag that was not reached stays zero, even if `scale` is NaN."""
    values = concat([each.values for each in gradients]).float().contiguous()
    if not isinstance(scale, Tensor) and scale == 1:
        return values
    if (reached := reached_bags(gradients)) is None:
        return values * scale
    return values * torch.where(reached != 0, scale, 0.0)[:, None]


def _on_host_and_device(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the tensor, flattened, in the one of fbgemm's two places where it is. The other is empty."""
    flat = tensor.view(-1)
    if tensor.is_cpu:
        return flat, flat[:0]
    return flat[:0], flat


def _weighting(bags: Bags) -> str:
    if bags.weights is None:
        return "unweighted"
    return "weighted"


def _operator(name: str) -> Any:
    return getattr(torch.ops.fbgemm, f"{name}_pt2_wrapper")
