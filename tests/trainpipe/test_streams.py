"""The engine's use of streams, on the simulated device."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import trainpipe
from tests.hand_offs import hand_off_sites, source_files, without
from tests.oracle import Model, Plain, assert_same_weights, build, check, make_data, rank, world
from trainpipe.testing import SimulatedDevice, StreamRace, run_ranks


class DenseOnly(nn.Linear):
    def forward(self, batch):
        output = super().forward(batch.dense)
        return output.square().mean(), output


class Rebuilds(Model):
    def embed(self, batch):
        return super().embed(type(batch)(batch.dense, batch.ids.to("cpu"), batch.label))


def dense_only():
    with SimulatedDevice() as device:
        model = DenseOnly(3, 1)
        with trainpipe.TrainPipelineSparseDist(
            model, torch.optim.SGD(model.parameters(), 0.1), device
        ) as pipeline:
            assert len(list(pipeline.run(make_data([3])[0]))) == 3


def tables(model=Model, plan=None, **options):
    with SimulatedDevice() as device:
        check(model(), make_data([3] * world()), 2, plan=plan, device=device, **options)
    return device


def rates_differ():
    with SimulatedDevice() as device, build(Model(), device=device) as pipeline:
        trainpipe.table_optimizer(pipeline.model).param_groups[0]["lr"] = 0.5
        assert len(list(pipeline.run(make_data([2])[0]))) == 2


def already_on_the_device():
    """And computing on a stream other than the one that the loader's tensors come from."""
    data = make_data([3])
    with SimulatedDevice() as device, device.checker.stream(device.checker.Stream()):
        with build(Model(), device=device) as pipeline:
            list(pipeline.run(device.place(batch) for batch in data[0]))
        assert_same_weights(pipeline.model, Plain(Model()).train(data))


def sharded():
    tables(plan="table_wise")


def test_one_process_has_no_race_and_never_waits_for_the_device():
    for scenario in (dense_only, rates_differ, already_on_the_device):
        scenario()
    tables(Rebuilds)
    with SimulatedDevice() as device, build(Model(), device=device, clip_norm=0.1, grad_accum=2) as pipeline:
        list(pipeline.run(make_data([4])[0]))
    assert device.host_waits == []
    assert set(tables(skip_nonfinite=True).host_waits) == {"_local_scalar_dense"}


def on_two_ranks():
    for plan in ("table_wise", "row_wise", "column_wise", "data_parallel"):
        tables(plan=plan, clip_norm=0.1)
    tables(Rebuilds, "row_wise")
    with SimulatedDevice() as device, build(Model(), plan="row_wise", device=device, staleness=1) as pipeline:
        list(pipeline.run(make_data([4, 2])[rank()]))


def test_two_ranks_have_no_race():
    run_ranks(on_two_ranks, 2)


def caught(sites, scenarios):
    found = set()
    for site in sorted(sites):
        for left_out, fault in (("wait", "race"), ("record_stream", "freed in use")):
            for scenario in scenarios:
                try:
                    with without(site, left_out):
                        scenario()
                except StreamRace as error:
                    if fault in str(error):
                        found.add((site, left_out))
                    if world() == 1:  # ranks must all run the same scenarios
                        break
    return found


def test_the_checker_misses_no_wait_and_no_record_stream():
    # Those of Pipe take several devices, and a cache a real one: see tests/cuda/test_emulated_device.py.
    sites = {site for site in hand_off_sites() if not site[0].endswith(("stages/pipe.py", "cache_memory.py"))}
    assert len(sites) >= 5
    found = caught(sites, [dense_only, rates_differ, already_on_the_device])
    left = {site for site in sites for each in ("wait", "record_stream") if (site, each) not in found}
    found |= run_ranks(caught, 2, left, [sharded])[0]
    assert found == {(site, left_out) for site in sites for left_out in ("wait", "record_stream")}


def test_only_the_seam_touches_streams():
    touching = [
        file.relative_to(Path(trainpipe.__file__).parent).as_posix()
        for file in source_files()
        if re.search(r"wait_event|wait_stream|record_stream|cuda\.Stream", file.read_text())
    ]
    # `testing` implements the streams that the seam uses.
    assert [name for name in touching if not name.startswith("testing/")] == ["streams.py"]


def test_an_absent_device_is_named():
    with pytest.raises(ValueError, match="device cuda:99 is absent"):
        trainpipe.TrainPipelineSparseDist(nn.Linear(1, 1), None, "cuda:99")
