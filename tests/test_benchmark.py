"""The benchmark runs, and notices a contender that does not train. Nothing here is about speed."""

import argparse
import dataclasses

import pytest
import torch

from trainpipe.testing import RanksFailed


@pytest.fixture
def benchmarks():
    from benchmarks.pipeline import __main__, cases

    def measure(name, torchrec=True, rows=None):
        case = next(case for case in cases.all_cases(torch.device("cpu"), torchrec) if case.name == name)
        tiny = dataclasses.replace(case.workload, table_rows=50, batch=64)
        options = argparse.Namespace(device="cpu", rounds=2, seconds=0.01, no_memory=False)
        result = __main__.measure(dataclasses.replace(case, workload=tiny, rows=rows or case.rows), options)
        __main__.show(name, result)
        return result

    return measure


def test_over_the_simulated_link(benchmarks):
    result = benchmarks("link/k4")
    assert list(result["rows"]) == ["torchrec", "plain loop", "ours"]
    assert result["rows"]["torchrec"]["speed"] == 1
    assert result["tiny all-to-all ms"] > 5


def test_real_ids_over_the_limited_link(benchmarks, real_data):
    real_data("ml-1m/events.parquet")
    result = benchmarks("2gbit/histories")
    ratios = {name: row["bytes ratio"] for name, row in result["rows"].items()}
    assert ratios["torchrec"] == 1 and max(ratios["ours"], ratios["torchrec, index dedup"]) < 0.2
    assert result["link Gbit/s"] <= 2


def test_real_criteo_ids_repeat(real_data):
    real_data("criteo/train-10k.txt")
    from benchmarks.pipeline import real_ids, workloads

    ids = real_ids.make_batches(workloads.REAL_IDS["criteo"], 0, 1)[0].sparse.values().view(26, 1024)
    assert 0.27 < sum(len(feature.unique()) for feature in ids) / ids.numel() < 0.33


def test_with_torch_alone(benchmarks):
    rows = benchmarks("local/small", torchrec=False)["rows"]
    assert list(rows) == ["plain loop", "ours", "floor"]
    assert rows["ours"]["peak MB"] > 0


def test_the_hosts_work_is_counted(benchmarks):
    result = benchmarks("host/2")
    assert list(result["rows"]) == ["torchrec", "ours", "floor"]
    assert 100 < result["Python calls"] < 1150


def idle(setup):
    from benchmarks.pipeline.contenders import Contender

    return Contender(lambda: torch.ones(99).sum())


def test_a_contender_that_does_not_train_is_caught(benchmarks):
    with pytest.raises(RanksFailed, match='"idle" did not train'):
        benchmarks("engine", rows={"idle": idle})
