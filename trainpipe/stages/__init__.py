"""Pipeline parallelism: a dense network that has outgrown one device, cut into stages of consecutive layers.

Each batch is split into micro-batches, so that the stages work on different ones at once. The `progress()`
loop and its contract stay the same. docs/stages.md is the manual. The files, from the user's side down:

    topology.py  layers.py  balance.py   which rank runs what; the list of layers; where to cut it
    model.py  inventory.py               this rank's layers, and the weights and skip connections it shares
    pipeline.py  step.py                 the pipeline, and how it runs one batch through all stages
    schedules.py  runner.py              the order of the work; one stage's work on one micro-batch
    wire.py  groups.py                   messages between stages, and the process groups
    pipe.py                              stages on the devices of one process, as an ordinary module

The others are helpers for losses, skip connections, recomputation, split backward passes and pytrees.
"""

from trainpipe.stages.balance import (
    balance_by_cost,
    balance_by_layers,
    balance_by_parameters,
    balance_by_time,
)
from trainpipe.stages.layers import LayerSpec, TiedLayerSpec, build_sequential
from trainpipe.stages.model import StagedModel
from trainpipe.stages.pipe import Pipe
from trainpipe.stages.pipeline import TrainPipelineStaged
from trainpipe.stages.skips import Namespace, pop, skippable, stash
from trainpipe.stages.topology import Topology

__all__ = [
    "LayerSpec",
    "Namespace",
    "Pipe",
    "StagedModel",
    "TiedLayerSpec",
    "Topology",
    "TrainPipelineStaged",
    "balance_by_cost",
    "balance_by_layers",
    "balance_by_parameters",
    "balance_by_time",
    "build_sequential",
    "pop",
    "skippable",
    "stash",
]
