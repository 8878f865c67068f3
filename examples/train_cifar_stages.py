"""Train a CIFAR-sized AlexNet in pipeline stages, with every layer checkpointed.

    torchrun --standalone --nproc-per-node 4 examples/train_cifar_stages.py IMAGES.tar.gz --pipe 2

The archive holds 32 x 32 images as `train/<class>/<name>`. Without --pipe, run it with plain python: it then
trains the same weights on the same global batches in an ordinary loop, for comparison.
"""

import argparse
import itertools
import statistics
import tarfile
from pathlib import PurePosixPath

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trainpipe
from trainpipe.stages import LayerSpec, StagedModel, Topology, TrainPipelineStaged, build_sequential

GLOBAL_BATCH = 16
MICRO_BATCH = 4
LEARNING_RATE = 1e-3


def alexnet(inplace=True):
    """Return the layers as specs, so that each rank builds only those of its own stage."""
    relu = LayerSpec(nn.ReLU, inplace=inplace)
    pool = LayerSpec(nn.MaxPool2d, 2)
    return [
        *(LayerSpec(nn.Conv2d, 3, 64, 11, stride=4, padding=5), relu, pool),
        *(LayerSpec(nn.Conv2d, 64, 192, 5, padding=2), relu, pool),
        *(LayerSpec(nn.Conv2d, 192, 384, 3, padding=1), relu),
        *(LayerSpec(nn.Conv2d, 384, 256, 3, padding=1), relu),
        *(LayerSpec(nn.Conv2d, 256, 256, 3, padding=1), relu, pool),
        lambda x: x.flatten(1),
        LayerSpec(nn.Linear, 256, 10),
    ]


def read_images(path, limit=None):
    """Return the archive's training images and their labels: all, or about `limit` from all classes."""
    with tarfile.open(path) as archive:
        files = [item for item in archive if item.isfile() and "train" in PurePosixPath(item.name).parts]
        if limit:
            files = files[:: len(files) // limit]
        pixels = [np.asarray(Image.open(archive.extractfile(item)).convert("RGB")) for item in files]
    if not files:
        raise SystemExit(f"{path} has no images under train/<class>/")
    class_names = [PurePosixPath(item.name).parent.name for item in files]
    _, labels = np.unique(class_names, return_inverse=True)
    images = torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2).contiguous() / 127.5 - 1
    return TensorDataset(images, torch.from_numpy(labels))


def endless_batches(dataset, topology):
    """Yield this replica's share of each global batch, epoch after epoch."""
    sampler = topology.sampler(dataset)
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from DataLoader(dataset, GLOBAL_BATCH // topology.data, sampler=sampler)


def train_staged(dataset, layers, topology, device, steps):
    """Train the layers in stages, and return the loss of each step."""
    model = StagedModel(layers, topology, nn.CrossEntropyLoss(), balance="parameters")
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE)
    micro_batches = max(1, GLOBAL_BATCH // topology.data // MICRO_BATCH)
    with TrainPipelineStaged(model, optimizer, device, micro_batches=micro_batches, checkpoint=1) as pipeline:
        batches = endless_batches(dataset, topology)
        return [pipeline.progress(batches).item() for _ in range(steps)]


def train_plain(dataset, steps):
    """Train the same network in an ordinary loop, and return the loss of each step."""
    model = build_sequential(alexnet())
    losses = []
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE)
    for images, labels in itertools.islice(endless_batches(dataset, Topology()), steps):
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images")
    parser.add_argument("--pipe", type=int, help="stages; the remaining ranks are replicas")
    parser.add_argument("--modules", action="store_true", help="build every layer on every rank, not specs")
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args()
    device = trainpipe.init_distributed()
    topology = Topology(pipe=options.pipe)
    dataset = read_images(options.images)
    if options.pipe is None and topology.world_size > 1:
        parser.error("several ranks need --pipe")
    if options.pipe is None:
        losses = train_plain(dataset, options.steps)
    else:
        layers = build_sequential(alexnet()) if options.modules else alexnet()
        losses = train_staged(dataset, layers, topology, device, options.steps)
    if topology.rank == 0:
        first = statistics.mean(losses[:100])
        last = statistics.mean(losses[-100:])
        print(f"mean loss: {first:.4f} over the first 100 steps, {last:.4f} over the last 100")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
