"""fbgemm's kernel on a real GPU, where its CUDA build is installed."""

import warnings

import pytest
import torch

from tests.oracle import KINDS, Model, check, make_data
from trainpipe.tables.kernels import gpu


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
def test_it_passes_its_check_and_trains_as_the_plain_loop_does(kind):
    if not gpu._fbgemm_runs_on(torch.device("cuda")):
        pytest.skip("needs fbgemm's CUDA build, and a real GPU")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*failed their check")
        pipeline = check(Model(), make_data([6]), 2, kind, device="cuda", clip_norm=0.1)
    assert "fbgemm" in pipeline.explain()
