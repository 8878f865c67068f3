"""Draw docs/images/schedules.png from torch.profiler traces of one step of each schedule on four ranks.

The layers sleep instead of computing, so that the ranks run side by side on any number of cores.
"""

import re
import time
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from matplotlib.patches import Patch
from torch import nn

from trainpipe.stages import StagedModel, Topology, TrainPipelineStaged
from trainpipe.testing import run_ranks

RANKS = 4
MICRO_BATCHES = 8
LAYERS = 8
SECONDS = 0.03
# Each schedule is drawn with this many stages on each rank.
SCHEDULES = {"gpipe": 1, "1f1b": 1, "interleaved_1f1b": 2, "zero_bubble": 2}
COLOURS = {
    "forward": ("#9ecae1", "#4292c6"),
    "backward": ("#fdd0a2", "#f16913"),
    "weights": ("#c7e9c0", "#41ab5d"),
}


class Sleeper(nn.Linear):
    """A layer that takes equally long for its output, its input's gradient and its weight's gradient."""

    def __init__(self):
        super().__init__(4, 4)
        self.weight.register_hook(lambda _: time.sleep(SECONDS))

    def forward(self, x):
        time.sleep(SECONDS)
        x = x.clone().requires_grad_()
        x.register_hook(lambda _: time.sleep(SECONDS))
        return super().forward(x)


def trace(schedule, stages_per_rank):
    """Profile a step. Return this rank's (stage, action, micro-batch, start, end), in seconds."""
    layers = [Sleeper() for _ in range(LAYERS)]
    model = StagedModel(layers, Topology(pipe=RANKS), torch.mean, stages_per_rank=stages_per_rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batches = iter([torch.ones(MICRO_BATCHES, 4)] * 2)
    with TrainPipelineStaged(
        model, optimizer, "cpu", micro_batches=MICRO_BATCHES, schedule=schedule
    ) as pipeline:
        pipeline.progress(batches)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            pipeline.progress(batches)
    return [
        (int(found[1]), found[2], int(found[3]), event.start_ns() / 1e9, event.end_ns() / 1e9)
        for event in profile.profiler.kineto_results.events()
        if (found := re.fullmatch(r"trainpipe stage (\d+) (\w+) (\d+)", event.name()))
    ]


def draw(axes, schedule, spans):
    """Draw all ranks' spans of one schedule as bars, with a row for each rank."""
    zero = min(start for *_, start, _end in spans)
    finish = max(end for *_, end in spans)
    for stage, action, micro_batch, start, end in spans:
        if end - start > SECONDS / 2:
            turn, rank = divmod(stage, RANKS)
            axes.barh(rank, end - start, 0.85, start - zero, color=COLOURS[action][turn], edgecolor="white")
            axes.text((start + end) / 2 - zero, rank, micro_batch, ha="center", va="center", fontsize=7)
    busy = sum(end - start for *_, start, end in spans)
    idle = 1 - busy / (RANKS * (finish - zero))
    axes.set_title(f"{schedule}: {finish - zero:.2f} s, {idle:.0%} idle", loc="left", fontsize=10)
    axes.set_yticks(range(RANKS), [f"rank {rank}" for rank in range(RANKS)])
    axes.invert_yaxis()


def main():
    figure, rows = plt.subplots(len(SCHEDULES), figsize=(11, 7), sharex=True, layout="constrained")
    for axes, (schedule, stages_per_rank) in zip(rows, SCHEDULES.items(), strict=True):
        spans_by_rank = run_ranks(trace, RANKS, schedule, stages_per_rank)
        draw(axes, schedule, [span for spans in spans_by_rank for span in spans])
    rows[-1].set_xlabel("seconds; numbers are micro-batches, and the darker shades are a rank's second stage")
    legend = [Patch(color=shades[0], label=action) for action, shades in COLOURS.items()]
    figure.legend(handles=legend, loc="outside upper right", ncols=3, frameon=False)
    path = Path(__file__).resolve().parents[1] / "docs" / "images" / "schedules.png"
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main()
