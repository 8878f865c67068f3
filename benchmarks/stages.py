"""Time a step of the CIFAR AlexNet on two stages: bare torch.distributed.pipelining, DeepSpeed and trainpipe.

    .venv/bin/python -m benchmarks.stages

All three get the same layers, weights, cut, batches and optimizer, run 1F1B with every layer checkpointed,
and take turns in the same two processes. DeepSpeed takes part if it is installed: pip install ".[benchmark]".
"""

import argparse
import contextlib
import importlib.util
import itertools
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.utils.checkpoint import checkpoint

from examples.train_cifar_stages import GLOBAL_BATCH, LEARNING_RATE, MICRO_BATCH, alexnet
from trainpipe.stages import (
    StagedModel,
    Topology,
    TrainPipelineStaged,
    build_sequential,
)
from trainpipe.testing import run_ranks

MICRO_BATCHES = GLOBAL_BATCH // MICRO_BATCH
BALANCE = [8, 7]  # where DeepSpeed cuts, by parameters
CPU = torch.device("cpu")


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=False)
        return x


def peer_layers():
    return list(build_sequential(alexnet(inplace=False)))  # neither peer can checkpoint an in-place ReLU


def bare(batches, recompute):
    rank, layers = dist.get_rank(), peer_layers()
    module = (Checkpointed if recompute else nn.Sequential)(
        *(layers[BALANCE[0] :] if rank else layers[: BALANCE[0]])
    )
    schedule = Schedule1F1B(PipelineStage(module, rank, 2, CPU), MICRO_BATCHES, nn.CrossEntropyLoss())
    optimizer, batches = torch.optim.Adam(module.parameters(), lr=LEARNING_RATE), itertools.cycle(batches)

    def step():
        (images, labels), losses = next(batches), []
        schedule.step(*([] if rank else [images]), target=labels if rank else None, losses=losses)
        optimizer.step()
        optimizer.zero_grad()
        return sum(losses).detach() / MICRO_BATCHES if rank else None

    return step


def deepspeed(batches, recompute):
    os.environ.update(DS_ACCELERATOR="cpu", DS_LOG_LEVEL="error")
    import deepspeed

    # Its shared-memory all-reduce is compiled on first use, and a pipe of one replica has nothing to reduce.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo", verbose=False)
    with contextlib.redirect_stdout(None):  # it lists every layer
        module = deepspeed.PipelineModule(
            peer_layers(),
            num_stages=2,
            loss_fn=nn.CrossEntropyLoss(),
            activation_checkpoint_interval=int(recompute),
        )
    assert module.parts == [0, BALANCE[0], sum(BALANCE)], f"DeepSpeed cut the layers at {module.parts}"
    config = {
        "train_batch_size": GLOBAL_BATCH,
        "train_micro_batch_size_per_gpu": MICRO_BATCH,
        "optimizer": {
            "type": "Adam",
            "params": {"lr": LEARNING_RATE, "torch_adam": True, "adam_w_mode": False},
        },
        "gradient_clipping": 0.0,
        "steps_per_print": 10**9,
    }
    engine, *_ = deepspeed.initialize(model=module, model_parameters=list(module.parameters()), config=config)
    parts = [zip(x.split(MICRO_BATCH), y.split(MICRO_BATCH), strict=True) for x, y in batches]
    micro_batches = itertools.cycle(itertools.chain(*parts))
    return lambda: engine.train_batch(micro_batches)


def trainpipe(batches, recompute):
    model = StagedModel(alexnet(), Topology(pipe=2), nn.CrossEntropyLoss(), BALANCE)
    optimizer, batches = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE), itertools.cycle(batches)
    pipeline = TrainPipelineStaged(
        model, optimizer, CPU, MICRO_BATCHES, checkpoint=1 if recompute else "never"
    )
    return lambda: pipeline.progress(batches)


def measure(contenders, recompute, rounds, steps):
    """For each contender: its loss after warming up, and its milliseconds a step in each round."""
    torch.manual_seed(0)
    # Enough batches that none is learnt by heart: a loss near zero makes gradients denormal, and slow.
    batches = [(torch.randn(GLOBAL_BATCH, 3, 32, 32), torch.randint(10, [GLOBAL_BATCH])) for _ in range(500)]
    runs = {contender.__name__: contender(batches, recompute) for contender in contenders}
    losses = {name: [step() for _ in range(5)][-1] for name, step in runs.items()}
    times = {name: [] for name in runs}
    for order in itertools.islice(itertools.cycle(itertools.permutations(runs)), rounds):
        for name in order:
            dist.barrier()
            start = time.perf_counter()
            for _ in range(steps):
                runs[name]()
            dist.barrier()
            times[name].append((time.perf_counter() - start) / steps * 1000)
    return losses, times


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=18)
    parser.add_argument("--steps", type=int, default=10, help="in each round")
    parser.add_argument("--no-checkpoint", action="store_true", help="keep all activations, in all three")
    options = parser.parse_args()
    contenders = [bare, *([deepspeed] if importlib.util.find_spec("deepspeed") else []), trainpipe]
    settings = not options.no_checkpoint, options.rounds, options.steps
    losses, times = run_ranks(measure, 2, contenders, *settings, timeout=3600)[-1]
    print(f"{'':<12}{'ms a step':>10}{'fastest':>10}{'slowest':>10}{'x bare':>9}{'5th loss':>11}")
    for name, own in times.items():
        ratio = statistics.median(a / b for a, b in zip(own, times["bare"], strict=True))
        spread = f"{statistics.median(own):>10.1f}{min(own):>10.1f}{max(own):>10.1f}"
        print(f"{name:<12}{spread}{ratio:>9.3f}{float(losses[name]):>11.5f}")
    if deepspeed not in contenders:
        print("DeepSpeed is not installed, and was left out.")


if __name__ == "__main__":
    main()
