"""Regression, mixtures, histories and next-item models: their losses, and sharded against the plain loop."""

import copy
import math

import numpy as np
import pytest
import torch
from sklearn import metrics as reference

import trainpipe
from batches import ClickLoader, HeldOutLoader, SequenceLoader, infer_schema, join, read_events
from batches.eventlog.evaluation import histories
from batches.loading.readers import Readers
from tests import oracle, shop
from trainpipe.job.inputs.event_data import read_event_data
from trainpipe.job.planning.settings import Settings
from trainpipe.metrics import TaskMetrics
from trainpipe.models import DLRM, DeepFM, MMoE, SASRec, TwoTower

LOG = shop.log(300).append_column("share", [np.linspace(0, 1, 300)]).append_column("w", [np.arange(300) % 3])
EVENTS = read_events(shop.events(), "user_id", "item_id")


def same_as_plain(model, whole, own, k, **options):
    """`whole` are the global batches of all that a window holds, and `own` this rank's batches."""
    plain = oracle.Plain(model)
    for batch in whole:
        plain.model.zero_grad()
        loss = plain.model(batch)[0]
        (sum(loss.values()) if isinstance(loss, dict) else loss).backward()
        for optimizer in plain.optimizers:
            optimizer.step()
    with oracle.build(model, plan="row_wise", grad_accum=k, **options) as pipeline:
        list(pipeline.run(own))
    assert pipeline.last_step.step == len(whole) > 2
    oracle.assert_same_weights(pipeline.model, plain, tolerance=1e-4)


def rows_on_ranks(kind, labels):
    schema = infer_schema(LOG, labels, histories={"seen": "item_id"}, history_length=4, kinds={"w": "weight"})
    torch.manual_seed(0)
    model = kind.from_schema(schema, 8, hidden=(8, 4), l2=0.01)
    whole = list(ClickLoader(LOG, schema, 64, rank=0, world_size=1))
    same_as_plain(model, whole, ClickLoader(LOG, schema, 16), 2, loss_weight=model.loss_weight)


@pytest.mark.parametrize(
    ("kind", "labels"),
    [(MMoE, ["clicked", "bought", "rating", "share"]), (DeepFM, "rating"), (DLRM, "clicked")],
)
def test_labels_and_histories_train_sharded_as_one_large_batch(on_ranks, kind, labels):
    on_ranks(2, rows_on_ranks, kind, labels)


def two_towers():
    source = join(join(shop.events(), shop.users()), shop.items())
    settings = Settings(user="user_id", item="item_id", model="two-tower")
    schema, data = read_event_data(settings, source, Readers(), None)
    sides = {column.name: column.side for column in schema.inputs}
    assert sides == {"age": "user", "town": "user", "shelf": "item", "tags": "item"}
    events = data.events
    return TwoTower(shop.ITEMS, 8, events.user_columns.schema, events.item_columns.schema, dropout=0), events


def baskets():
    """A model with repeats, and users who take baskets of a few items from a small catalogue."""
    draw = np.random.default_rng(0)
    log = {name: draw.integers(most, size=600) for name, most in (("u", 40), ("i", 25), ("time", 6))}
    return SASRec(25, 8, dropout=0, repeats=True), read_events(log, "u", "i")


def events_on_ranks(towers, negatives, rows):
    torch.manual_seed(0)
    model, events = two_towers() if towers else (SASRec(shop.ITEMS, 8, dropout=0), EVENTS)
    if rows == 1:
        model, events = baskets()
    options = {"batch_size": 70 * rows, "length": 70, "negatives": negatives, "repeats": rows == 1}
    whole = list(SequenceLoader(events, rank=0, world_size=1, **options))[:4]
    same_as_plain(model, whole, list(SequenceLoader(events, **options))[:4], 1)


@pytest.mark.parametrize(("towers", "negatives", "rows"), [(False, 0, 3), (False, 9, 1), (True, 9, 3)])
def test_next_item_models_train_sharded_as_one_process(on_ranks, towers, negatives, rows):
    on_ranks(2, events_on_ranks, towers, negatives, rows)


@pytest.mark.parametrize("negatives", [0, 12])
@pytest.mark.parametrize("towers", [False, True])
def test_the_loss_is_a_softmax_over_what_the_user_has_not_seen(towers, negatives):
    """Written out for each target by itself, from its user's history alone, with autograd's gradients."""
    torch.manual_seed(0)
    model, events = two_towers() if towers else (SASRec(shop.ITEMS, 8, dropout=0), EVENTS)
    plain = copy.deepcopy(model)
    (batch,) = SequenceLoader(events, 2000, length=2000, negatives=negatives)  # one row: no history is cut
    items, vectors = batch.items.values().tolist(), plain.item_vectors(batch)
    users = np.repeat(np.arange(len(events.users)), (events.lengths - 3).clip(0))
    known = np.concatenate([np.arange(1, length - 2) for length in events.lengths])
    queries, losses = plain(histories(events, users, known, 100))[1].vectors, []
    for query, user, count in zip(queries, users, known, strict=True):
        *seen, target = events.sequence[events.starts[user] :][: count + 1].tolist()
        others = [at for at in range(len(batch.log_q)) if items[at] not in (*seen, target)]
        logits = torch.cat(
            [vectors[[items.index(target)]] @ query, vectors[others] @ query - batch.log_q[others]]
        )
        losses.append(-logits.log_softmax(0)[0])
    expected, found = torch.stack(losses).mean(), model(batch)[0]
    (expected + found).backward()
    assert found.item() == pytest.approx(expected.item(), abs=1e-5)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-4)


def test_the_loss_of_a_basket_is_a_softmax_over_the_scores_that_are_recommended_by():
    """Each user has one event and then a basket, so the history has one order."""
    torch.manual_seed(0)
    log = {"u": list("aaaabbb"), "i": [0, 0, 1, 2, 3, 1, 4], "time": [1, 2, 2, 2, 1, 2, 2]}
    events = read_events(log, "u", "i")
    model = SASRec(5, 8, dropout=0, repeats=True)
    (batch,) = SequenceLoader(events, 10, length=10, held_out=0, repeats=True)
    batch.target_weights *= batch.target_weights == 1  # Those within a basket weigh less.

    first_events = events.only(events.positions == 0)
    # Item 0 has two events. Its user's later one must not count for its popularity.
    first_events.popularity = np.array([1, 2, 1, 1, 2])
    output = model(histories(first_events, np.arange(2), np.ones(2, int), 10, repeats=True))[1]
    scores = output.vectors @ model.items.embeddings["item"].weight.T
    scores[output.repeats[0], output.repeats[1]] = output.repeat_scores
    expected = -scores.log_softmax(1)[[0, 0, 0, 1, 1], [0, 1, 2, 1, 4]].sum() / 5
    assert model(batch)[0].item() == pytest.approx(expected.item(), abs=1e-5)


def test_dropout_keeps_its_share_and_the_mean():
    from trainpipe.models.sasrec import _dropped

    values = _dropped(torch.ones(301, 333), 0.3, training=True)
    assert ((values == 0).float().mean(), values.mean()) == pytest.approx((0.3, 1), abs=0.01)
    assert SASRec(shop.ITEMS).eval()(next(iter(HeldOutLoader(EVENTS))))[1].vectors.isfinite().all()


def test_task_metrics_are_scikit_learns_on_the_rows_that_have_the_label():
    schema = infer_schema(LOG, ["bought", "rating", "share"], kinds={"w": "weight"})
    torch.manual_seed(0)
    model = MMoE.from_schema(schema, 4).eval()
    with trainpipe.TrainPipelineSparseDist(model, None, "cpu") as pipeline:
        trainer = trainpipe.Trainer(pipeline, metrics=lambda: TaskMetrics(schema.targets))
        found = trainer.evaluate(ClickLoader(LOG, schema, 64))["tasks"]
    frame = LOG.to_pandas()
    scores, known = (
        model(next(iter(ClickLoader(LOG, schema, 300))))[1].scores.numpy(),
        frame["bought"].notna(),
    )
    auc = reference.roc_auc_score(frame["bought"][known], scores[known, 0], sample_weight=frame["w"][known])
    assert (found["bought"]["rows"], found["bought"]["auc"]) == (known.sum(), pytest.approx(auc, abs=2e-3))
    for index, name in ((1, "rating"), (2, "share")):
        pair = frame[name], scores[:, index]
        rmse = math.sqrt(reference.mean_squared_error(*pair, sample_weight=frame["w"]))
        mae = reference.mean_absolute_error(*pair, sample_weight=frame["w"])
        assert (found[name]["rmse"], found[name]["mae"]) == pytest.approx((rmse, mae), abs=1e-5)
    with pytest.raises(ValueError, match="DeepFM predicts one label; for 3, use MMoE"):
        DeepFM.from_schema(schema)
