"""Where fbgemm's kernel is chosen, and that it trains exactly. Its CPU build stands in for the CUDA one."""

from unittest import mock

import pytest
import torch

from tests.oracle import KINDS, Model, check, make_data
from trainpipe.streams import Streams
from trainpipe.tables.kernels import gpu
from trainpipe.tables.kernels.base import BagGradients, Bags, ShardStep
from trainpipe.tables.kernels.gpu import fbgemm_kernel
from trainpipe.tables.kernels.native import NativeKernel
from trainpipe.tables.kernels.reference import TorchKernel
from trainpipe.tables.optim.base import Factors
from trainpipe.tables.optim.rules import AdagradRule, AdamWRule, RowWiseAdagradRule, SGDRule
from trainpipe.tables.store.row_store import Slots

pytest.importorskip("fbgemm_gpu")
CPU = Streams(torch.device("cpu"))


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(gpu, "_faults", {})
    monkeypatch.setattr(gpu, "_fbgemm_runs_on", lambda device: True)


@pytest.mark.parametrize(
    ("width", "dtype", "optimizer", "is_chosen"),
    [
        (8, torch.float32, None, True),
        (128, torch.float32, AdagradRule(lr_decay=0.1), True),
        (20, torch.float32, RowWiseAdagradRule(), True),
        (6, torch.float32, SGDRule(), False),
        (8, torch.bfloat16, SGDRule(), False),
        (8, torch.float32, SGDRule(weight_decay=0.1), False),
        (8, torch.float32, AdagradRule(eps=0.0), False),
        (8, torch.float32, AdamWRule(), False),
    ],
)
def test_it_is_chosen_only_where_it_is_exact(width, dtype, optimizer, is_chosen):
    assert (gpu.kernel_for_a_gpu(width, dtype, optimizer, CPU).name == "fbgemm") == is_chosen


def test_a_build_that_gives_other_results_gives_way_with_a_warning(monkeypatch):
    scaled = fbgemm_kernel._scaled
    monkeypatch.setattr(fbgemm_kernel, "_scaled", lambda *arguments: 2 * scaled(*arguments))
    with pytest.warns(UserWarning, match="the fbgemm kernels failed their check .* the rows differ"):
        assert isinstance(gpu.kernel_for_a_gpu(8, torch.float32, SGDRule(), CPU), TorchKernel)


@pytest.mark.parametrize("kind", KINDS)
def test_a_pipeline_trains_on_it_as_the_plain_loop_does(kind):
    model = Model()
    model.bags.embedding_bags["user"].requires_grad_(False)
    kernel = fbgemm_kernel.FbgemmKernel(CPU, TorchKernel(CPU))
    methods = {
        name: staticmethod(getattr(kernel, name)) for name in ("pool", "prepare", "squared_norms", "update")
    }
    spy = mock.patch.object(fbgemm_kernel, "_operator", wraps=fbgemm_kernel._operator)
    with mock.patch.multiple(NativeKernel, **methods), spy as operators:
        check(model, make_data([6]), 2, kind, clip_norm=0.3)
    assert any(f"backward_codegen_{kind}_" in call.args[0] for call in operators.call_args_list)


def test_a_scale_of_nan_spares_the_rows_that_the_backward_did_not_reach():
    kernel = fbgemm_kernel.FbgemmKernel(CPU, TorchKernel(CPU))
    slots = Slots(torch.ones(2, 4), {}, [2])
    runs = kernel.prepare(Bags(torch.tensor([0, 1]), torch.tensor([1, 1])), 2)
    gradients = [BagGradients(torch.zeros(2, 4), torch.tensor([0.0, 1.0]))]
    kernel.update(runs, gradients, slots, SGDRule(), [ShardStep(Factors(0.1))], torch.tensor(torch.nan))
    assert slots.weight.isnan().all(1).tolist() == [False, True]
