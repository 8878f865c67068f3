"""A program written against a release keeps working if it uses what the user docs show."""

import json
from pathlib import Path

import pytest

import trainpipe
from tests.oracle import Model, build, make_data
from tests.release.surface import surface

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())


@pytest.fixture(scope="module")
def today():
    return surface()


def breaks(released, current):
    """Why a call that fitted the released parameters might not fit the current ones."""
    old, new = ([line.split(" ", 2) for line in each] for each in (released, current))
    found = {name: (position, kind, default) for position, (name, kind, *default) in enumerate(new)}
    reasons = []
    for position, (name, kind, *default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in [each[1] for each in new]:
                reasons.append(f"*{name} is gone")
        elif name not in found:
            reasons.append(f"{name} is gone")
        elif kind != "KEYWORD_ONLY" and found[name][:2] != (position, kind):
            reasons.append(f"{name} has moved")
        elif default and found[name][2] != default:
            reasons.append(f"{name} has another default")
    added = [each for each in new if each[0] not in [name for name, *_ in old]]
    return reasons + [f"{n} is required" for n, kind, *default in added if not default and "VAR_" not in kind]


def test_every_name_keeps_its_parameters(today):
    assert [name for name in RELEASED["names"] if name not in today["names"]] == []
    broken = {
        name: reasons
        for name, released in RELEASED["names"].items()
        if released is not None and (reasons := breaks(released, today["names"][name] or []))
    }
    assert broken == {}


@pytest.mark.parametrize(
    ("current", "reason"),
    [
        (["a POSITIONAL_OR_KEYWORD"], "b is gone"),
        (["b POSITIONAL_OR_KEYWORD 1", "a POSITIONAL_OR_KEYWORD 0"], "a has moved"),
        (["a POSITIONAL_OR_KEYWORD", "b KEYWORD_ONLY 2"], "b has another default"),
        (["a POSITIONAL_OR_KEYWORD", "b KEYWORD_ONLY 1", "c KEYWORD_ONLY"], "c is required"),
    ],
)
def test_a_break_is_noticed(current, reason):
    assert breaks(["a POSITIONAL_OR_KEYWORD", "b KEYWORD_ONLY 1"], current) == [reason]


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_flag_is_still_there(today, command):
    def arguments(lines):
        return [line for line in lines if not line.startswith("-")]

    released, current = RELEASED["flags"][command], today["flags"][command]
    assert arguments(current) == arguments(released)
    # A flag that may now be repeated still takes one value.
    assert [line for line in released if not {line, line.replace(" one", " many")} & set(current)] == []


def test_every_setting_of_a_config_file_is_still_there(today):
    assert set(RELEASED["settings"]) <= set(today["settings"])


def test_the_attributes_that_the_manual_names(tmp_path):
    with build(Model()) as pipeline:
        pipeline.stats.record_spans()
        list(pipeline.run(make_data([2])[0]))
    for name in ("model", "optimizer", "device", "_model", "_optimizer", "_device"):
        assert getattr(pipeline, name) is not None
    assert (pipeline.rank, pipeline.world_size, pipeline.batches_left) == (0, 1, 0)
    step, stats = pipeline.last_step, pipeline.stats
    assert (step.rows, step.step, step.stepped, step.skipped, step.grad_norm) == (5, 2, True, False, None)
    assert (
        list(stats.seconds) == list(stats.hidden) == ["data", "copy", "exchange", "lookup", "dense", "update"]
    )
    span = next(span for span in stats.spans if span.phase == "update")
    assert tuple(span) == ("update", span.batch, span.start, span.end, span.hidden)

    trainpipe.timeline.write_trace(tmp_path / "trace.json", stats.spans)
    assert json.loads((tmp_path / "trace.json").read_text())["otherData"] == {"version": 1}
    assert {"data (hidden)", "dense", "update"} <= trainpipe.timeline.lanes(stats.spans).keys()
