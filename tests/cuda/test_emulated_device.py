"""The emulated device notices what it is there to notice, and nothing else."""

import gc
from functools import partial

import pytest
import torch
from torch import nn

import trainpipe
from tests.emulated_cuda import is_active
from tests.emulated_cuda.plugin import Faults
from tests.hand_offs import hand_off_sites, without
from tests.oracle import Model, build, check, dense_optimizer, make_batch, make_data
from tests.trainpipe.stages.nets import Add, Stash
from tests.trainpipe.test_streams import DenseOnly
from trainpipe.stages import Pipe

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(torch.cuda.is_available() and not is_active(), reason="this GPU is a real one"),
]


def faults_of(scenario, *args):
    with Faults() as faults:
        scenario(*args)
        gc.collect()
    return faults


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_mixed_devices_are_refused(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2, device=other)
    assert (torch.ones(2, device="cuda") + torch.tensor(1.0)).tolist() == [2, 2]


def test_a_copy_from_unpinned_memory_fails_a_test():
    assert not faults_of(lambda: torch.ones(2).pin_memory().to("cuda", non_blocking=True)).found
    with pytest.raises(pytest.fail.Exception, match="unpinned memory"):
        faults_of(lambda: torch.ones(2).to("cuda", non_blocking=True)).require_none()


def test_a_host_wait_in_a_step_fails_a_test_that_has_not_planned_it():
    faults = faults_of(lambda: check(Model(), make_data([2]), device="cuda", skip_nonfinite=True))
    faults.require_none(planned_waits=["Updater._accept"])
    with pytest.raises(pytest.fail.Exception, match=r"host wait in Updater\._accept"):
        faults.require_none()


def on_two_streams(wait, record):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        made = torch.ones(2, device="cuda")
    wait(side)
    if record:
        made.record_stream(torch.cuda.current_stream())
    made + 1


@pytest.mark.parametrize(
    "wait",
    [
        lambda side: torch.cuda.current_stream().wait_stream(side),
        lambda side: torch.cuda.current_stream().wait_event(side.record_event()),
        lambda side: side.synchronize(),
        lambda side: side.record_event().synchronize(),
        lambda side: torch.cuda.synchronize(),
    ],
    ids=["stream", "event", "host for stream", "host for event", "host for device"],
)
def test_every_way_of_waiting_orders_the_streams(wait):
    assert faults_of(on_two_streams, wait, True).found == []
    assert "freed in use" in faults_of(on_two_streams, wait, False).found[0][2]


def test_a_race_fails_a_test():
    with pytest.raises(pytest.fail.Exception, match=r"add on stream 0 .* does not wait for fill_"):
        faults_of(on_two_streams, lambda side: None, True).require_none()


def noticed(sites, scenarios):
    found = set()
    for site in sorted(sites):
        for left_out, fault in (("wait", "race:"), ("record_stream", "freed in use")):
            for scenario in scenarios:
                with without(site, left_out):
                    if any(fault in text for _, _, text in faults_of(scenario).found):
                        found.add((site, left_out))
    return found


def through_three_gpus():
    pipe = Pipe([Stash(nn.Linear(4, 4)), nn.Linear(4, 4), Add()], [1, 1, 1], 3, devices=[0, 1, 2])
    with torch.no_grad():
        pipe(torch.randn(6, 4))


def test_every_hand_off_of_a_pipe_is_needed():
    sites = {site for site in hand_off_sites() if site[0].endswith("stages/pipe.py")}
    assert len(sites) == 2
    assert faults_of(through_three_gpus).found == []
    assert len(noticed(sites, [through_three_gpus])) == 4


def behind_a_cache():
    model = trainpipe.shard(Model(), "cuda", "sgd", cache=trainpipe.Cache(6 * 18 * 4 * 24))
    with trainpipe.TrainPipelineSparseDist(model, dense_optimizer(model), "cuda") as pipeline:
        list(pipeline.run([make_batch(0, rows=2)]))


def test_the_hand_off_of_a_cache_is_needed():
    (site,) = (site for site in hand_off_sites() if site[0].endswith("cache_memory.py"))
    assert len(noticed([site], [behind_a_cache])) == 2


def by_plan(plan):
    with build(Model(), plan=plan, device=trainpipe.init_distributed()) as pipeline:
        list(pipeline.run(make_data([2])[0]))


def without_tables():
    model = DenseOnly(3, 1).to(device := trainpipe.init_distributed())
    with trainpipe.TrainPipelineSparseDist(model, torch.optim.SGD(model.parameters()), device) as pipeline:
        list(pipeline.run(make_data([2])[0]))


def test_every_hand_off_of_the_engine_is_needed_on_nccl(on_ranks):
    sites = {site for site in hand_off_sites() if site[0].endswith(("batch.py", "lookup.py"))}
    assert len(sites) == 3
    # Where several streams are in use, one wait can stand in for another.
    scenarios = [without_tables, partial(by_plan, "data_parallel"), partial(by_plan, "table_wise")]
    assert len(on_ranks(2, noticed, sites, scenarios, backend="nccl")[0]) == 6


def test_nccl_takes_no_tensor_from_the_cpu(on_ranks):
    def on_the_cpu():
        with pytest.raises(RuntimeError, match="device type cpu"):
            torch.distributed.all_reduce(torch.ones(1))

    on_ranks(2, on_the_cpu, backend="nccl")
