"""Train a DLRM on synthetic clicks: torchrun --standalone --nproc-per-node 2 examples/train_sharded.py"""

from statistics import fmean

import torch

import trainpipe
from batches import ClickLoader, synthetic_clicks
from trainpipe.models import DLRM

device = trainpipe.init_distributed()
loader = ClickLoader(synthetic_clicks(), batch_size=256, shuffle=True)  # Each rank gets its share.
tables = trainpipe.TableOptimizer("rowwise_adagrad", lr=0.05)
model = trainpipe.shard(DLRM.from_schema(loader.schema), device, table_optimizer=tables)
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)

with trainpipe.TrainPipelineSparseDist(model, optimizer, device, grad_accum=4) as pipeline:
    epoch_losses = []
    for _ in range(3):
        batch_losses = [pipeline.last_step.loss for _output in pipeline.run(loader)]
        epoch_losses.append(fmean(batch_losses))

print(f"rank {pipeline.rank}: loss {epoch_losses[0]:.3f} -> {epoch_losses[-1]:.3f}")
if pipeline.rank == 0:
    print(pipeline.explain())
