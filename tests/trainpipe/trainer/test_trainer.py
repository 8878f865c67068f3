import copy
import io
import logging
import sys

import pytest
import torch
from torch import nn

import trainpipe
from batches import ClickLoader, infer_schema, synthetic_clicks
from trainpipe import checkpoint
from trainpipe.models import DeepFM
from trainpipe.testing import run_ranks
from trainpipe.trainer import Callback, Checkpoints, EarlyStopping, State, TensorBoard, Trainer


class Classifier(nn.Module):
    """A small model that is no click model."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3))

    def forward(self, batch):
        logits = self.net(batch[0])
        return nn.functional.cross_entropy(logits, batch[1]), (logits.argmax(1), batch[1])


def images(*sizes):
    draw = torch.Generator().manual_seed(1)
    return [(torch.randn(n, 1, 4, 4, generator=draw), torch.randint(3, (n,), generator=draw)) for n in sizes]


def classifier(*callbacks, grad_accum=None, **options):
    model = Classifier()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    pipeline = trainpipe.TrainPipelineSparseDist(model, optimizer, "cpu", grad_accum=grad_accum)
    return Trainer(pipeline, callbacks, **options)


class Events(Callback):
    """Records the hooks as they run."""

    def __init__(self):
        self.seen = []

    def on_step(self, trainer):
        self.seen.append(trainer.state.step)

    def on_evaluate(self, trainer, results):
        self.seen.append("evaluate")

    def on_epoch_end(self, trainer):
        self.seen.append("epoch")

    def close(self):
        self.seen.append("close")


def test_max_steps_runs_on_through_epochs_like_a_plain_loop():
    trainer, model, data = classifier(), Classifier(), images(4, 6)
    state = trainer.fit(data, images(5), max_steps=3, eval_every=1, progress=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in [*data, data[0]]:
        optimizer.zero_grad()
        model(batch)[0].backward()
        optimizer.step()
    torch.testing.assert_close(trainer.pipeline.model.state_dict(), model.state_dict())
    assert (state.step, state.epoch, state.rows, len(state.losses)) == (3, 1, 14, 3)
    assert state.seconds.keys() == {"train", "evaluate"} and state.samples_per_second > 0


def test_hooks_follow_optimizer_steps():
    events = Events()
    classifier(events, grad_accum=2).fit(
        images(4, 4, 4, 4, 4), images(4), epochs=2, eval_every=2, progress=False
    )
    first, second = [1, "evaluate", 2, 3, "evaluate", "epoch"], ["evaluate", 4, 5, "evaluate", 6, "epoch"]
    assert events.seen == [*first, *second, "close"]


class Accuracy:
    """A user's own metric."""

    right = rows = 0

    def update(self, output):
        self.right, self.rows = self.right + int((output[0] == output[1]).sum()), self.rows + len(output[0])

    def compute(self):
        return {"accuracy": self.right / self.rows}


def test_evaluate_and_predict_change_nothing():
    trainer, data = classifier(metrics=Accuracy), images(3, 9)
    model = trainer.pipeline.model
    model.net[0].eval()
    before = copy.deepcopy(model.state_dict())
    loss, (guesses, targets) = Classifier().eval()([torch.cat(part) for part in zip(*data, strict=True)])
    expected = {"loss": loss.item(), "rows": 12, "accuracy": (guesses == targets).float().mean().item()}
    assert trainer.evaluate(data) == pytest.approx(expected)
    assert torch.cat([output[0] for output in trainer.predict(data)]).equal(guesses)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert model.training and not model.net[0].training


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train": [], "max_steps": 3}, "the data is empty"),
        ({"train": iter(images(4)), "epochs": 2}, "epoch 2 has no batch: an iterator runs once"),
        ({"train": images(4), "validation": iter(images(4))}, "not an iterator"),
        ({"train": images(4), "epochs": 0}, "epochs must be at least 1"),
        ({"train": images(4), "validation": images(4)}, "cannot stop on 'auc'"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(ValueError, match=message):
        classifier(EarlyStopping("auc")).fit(**arguments, progress=False)


def test_plain_lines_and_log_records(capsys, caplog):
    with caplog.at_level(logging.INFO, "trainpipe"):
        classifier().fit(images(4, 4), images(4), epochs=2)
    out, err = capsys.readouterr()
    assert not out and "\x1b" not in err
    assert [line.split("  ")[:2] for line in err.splitlines()] == [
        ["epoch 1", "step 2"],
        ["epoch 2", "step 4"],
    ]
    assert "epoch 2, step 4: validation loss" in caplog.text


def test_a_terminal_gets_a_bar(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    classifier().fit(images(4, 4))
    assert "100%" in terminal.getvalue() and terminal.getvalue().count("\x1b[?25h") == 1  # the cursor is back


def test_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    state = classifier(TensorBoard(tmp_path)).fit(images(4, 4), images(4), epochs=2, progress=False)
    curves = EventAccumulator(str(tmp_path)).Reload()
    assert [point.step for point in curves.Scalars("train/loss")] == [2, 4]
    expected = [found["loss"] for found in state.evaluations]
    assert [point.value for point in curves.Scalars("validation/loss")] == pytest.approx(expected)


def test_the_loss_curve_stays_short():
    state = State()
    for state.step in range(10_000):
        state.add_loss(1.0)
    assert len(state.losses) <= 2000 and state.losses[-1] == [9999, 1.0]


def clicks(*callbacks):
    """A model that overfits within a few epochs, with dropout, on ranks with unequal numbers of batches."""
    table = synthetic_clicks(385)
    schema = infer_schema(table)
    torch.manual_seed(0)
    model = DeepFM.from_schema(schema, 8, dropout=0.2)
    optimizer = torch.optim.Adam(model.layers.parameters(), 0.002)
    model = trainpipe.shard(model, "cpu", trainpipe.TableOptimizer("adagrad", 0.02))
    trainer = Trainer(trainpipe.TrainPipelineSparseDist(model, optimizer, "cpu", grad_accum=2), callbacks)
    loaders = (
        ClickLoader(table, schema, 32, shuffle=True),
        ClickLoader(synthetic_clicks(257, seed=1), schema, 64),
    )
    return trainer, *loaders


def test_early_stopping_ends_on_the_best_weights():
    stopping = EarlyStopping(patience=2)
    trainer, train, validation = clicks(stopping)
    losses = [
        found["logloss"] for found in trainer.fit(train, validation, epochs=30, progress=False).evaluations
    ]
    assert losses.index(min(losses)) == len(losses) - 3 < 27
    assert trainer.evaluate(validation)["logloss"] == stopping.best["logloss"] == min(losses)


class Killed(Exception):
    """Stands in for a kill."""


class KillAt(Callback):
    """Ends a fit at a set step."""

    def __init__(self, step):
        self.step = step

    def on_step(self, trainer):
        if trainer.state.step == self.step:
            raise Killed


def fit_with_kills(folder, *steps):
    for step in (*steps, None):
        saving = Checkpoints(folder, every=3, resume=True)
        trainer, train, validation = clicks(saving, EarlyStopping(patience=4), KillAt(step))
        with trainer.pipeline:
            try:
                state = trainer.fit(train, validation, epochs=30, eval_every=2, progress=False)
            except Killed:
                continue
            assert step is None
            return state.evaluations, state.rows, dict(checkpoint.gather(trainer.pipeline.model))


def killed_and_whole(folder):
    whole = fit_with_kills(folder / "whole")
    last = whole[0][-1]["step"]
    resumed = fit_with_kills(folder / "killed", 2, 5, 8, last)
    finished = fit_with_kills(folder / "killed")
    assert whole[:2] == resumed[:2] == finished[:2]
    torch.testing.assert_close([resumed[2], finished[2]], [whole[2]] * 2, atol=0, rtol=0)
    return whole[0]


def test_a_killed_fit_resumes_exactly(tmp_path):
    assert killed_and_whole(tmp_path)[0]["rows"] == 257
    assert len(list((tmp_path / "killed").glob("best-*"))) == 1
    with pytest.raises(FileExistsError, match="resume=True"):
        classifier(Checkpoints(tmp_path / "whole")).fit(images(4), progress=False)


class RankOneStops(Callback):
    """Asks to stop on one rank alone."""

    def on_step(self, trainer):
        trainer.state.stop = trainer.state.stop or (trainer.pipeline.rank == 1 and trainer.state.step == 2)


def on_two_ranks(folder):
    records = []
    handler = logging.Handler()
    handler.emit = lambda record: records.append(record.getMessage())
    logging.getLogger("trainpipe").addHandler(handler)
    logging.getLogger("trainpipe").setLevel(logging.INFO)
    evaluations = killed_and_whole(folder)
    trainer, train, _ = clicks(RankOneStops())
    return evaluations, trainer.fit(train, epochs=5, progress=False).step, bool(records)


def test_two_ranks_resume_evaluate_and_stop_together(tmp_path):
    pytest.importorskip("torchrec")
    first, second = run_ranks(on_two_ranks, 2, tmp_path)
    assert first[:2] == second[:2] and (first[0][0]["rows"], first[1]) == (257, 4)
    assert (first[2], second[2]) == (True, False)
