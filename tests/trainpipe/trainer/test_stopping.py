"""When EarlyStopping stops, on curves given by their normalised entropy."""

from types import SimpleNamespace

import pytest

from trainpipe.trainer import EarlyStopping, State

FLAT = [1.0, 1.001, 1.002, 1.003, 1.004, 1.005, 1.006]


def evaluations_until_it_stops(curve, **options):
    trainer = SimpleNamespace(state=State())
    stopping = EarlyStopping(**options)
    for count, entropy in enumerate(curve, 1):
        interval = [0.48, 0.52] if entropy > 0.99 else [0.6, 0.64]
        results = {
            "step": count,
            "loss": entropy * 0.69,
            "normalized_entropy": entropy,
            "auc_interval": interval,
        }
        stopping.on_evaluate(trainer, results)
        if trainer.state.stop:
            return count
        saved, stopping = stopping.state_dict(), EarlyStopping(**options)  # as if resumed every time
        stopping.load_state_dict(saved)
    return None


@pytest.fixture(autouse=True)
def no_weights(monkeypatch):
    monkeypatch.setattr(EarlyStopping, "_keep", lambda self, trainer: None)


@pytest.mark.parametrize(
    ("curve", "options", "stops_at"),
    [
        ([0.9, 0.8, 0.81, 0.82, 0.83, 0.7], {}, 5),
        ([*FLAT, 0.9], {}, None),
        ([*FLAT, 0.9], {"plateau_patience": 0}, 4),
        ([*FLAT, 0.94, 0.95, 0.95, 0.95, 0.95, 0.8], {}, None),
        ([1.0, 1.0, 1.0, 0.9, *[0.95] * 9], {}, 10),
        ([1.0] * 30, {}, 21),
    ],
    ids=["overfits", "plateau", "not waiting", "a second plateau", "twice as long", "never learns"],
)
def test_it_waits_out_a_plateau_and_no_longer(curve, options, stops_at):
    assert evaluations_until_it_stops(curve, **options) == stops_at
