"""Dense gradients that are summed in buckets during the backward give the plain loop's weights."""

from unittest import mock

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.oracle import Model, Plain, assert_same_weights, build, check, make_data, rank
from trainpipe.dense import early


class Deep(Model):
    """With small enough buckets, each of its layers is one."""

    def __init__(self):
        super().__init__()
        self.middle = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def through_the_middle(self, hidden, batch):
        for layer in self.middle:
            hidden = layer(hidden).tanh()
        return hidden

    def logits(self, batch):
        hidden = self.hidden(torch.cat([batch.dense, self.embed(batch)], 1))
        return self.head(self.through_the_middle(hidden, batch))[:, 0]


class SkipsLayers(Deep):
    """By the batch's size, which differs between the ranks; and it never uses the last one."""

    def through_the_middle(self, hidden, batch):
        return self.middle[batch.batch_size % 2](hidden)


class RecomputesOneLayerTwice(Deep):
    def through_the_middle(self, hidden, batch):
        for _ in range(1 + batch.batch_size % 2):
            hidden = checkpoint(self.middle[2], hidden, use_reentrant=True)
        return hidden


def small_buckets():
    return mock.patch.object(early, "BUCKET_BYTES", 4 * 8 * 9)


def every_model():
    with small_buckets():
        for model in (Deep, SkipsLayers, RecomputesOneLayerTwice):
            for k in (1, 2):
                pipeline = check(model(), make_data([5, 3]), k, plan="row_wise", clip_norm=0.1)
                assert pipeline.engine._binding.updater.sums_early
        frozen = Deep()
        frozen.middle[1].requires_grad_(False)
        check(frozen, make_data([2, 2]), plan="table_wise")

        data = make_data([3, 3])
        with build(Deep(), plan="table_wise", grad_accum=2) as pipeline:
            batches = iter(data[rank()])
            pipeline.progress(batches)
            pipeline.flush()  # no backward knew that it was the last
            list(pipeline.run(batches))
        plain = Plain(Deep()).train([own[:1] for own in data]).train([own[1:] for own in data], 2)
        assert_same_weights(pipeline.model, plain)


def test_ranks_that_branch_recompute_freeze_and_flush(on_ranks):
    on_ranks(2, every_model)
