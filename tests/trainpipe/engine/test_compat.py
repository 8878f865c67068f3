"""What scripts that were written for torchrec's pipeline pass to it, and ask of it."""

import inspect

import pytest
import torch

from tests.oracle import Model, Plain, assert_same_weights, build, make_data
from tests.trainpipe.simple import Line, numbers, simple
from trainpipe import TrainPipelineSparseDist


def test_every_argument_of_torchrecs_is_taken_in_its_order():
    theirs = pytest.importorskip("torchrec.distributed.train_pipeline").TrainPipelineSparseDist
    their_parameters = inspect.signature(theirs.__init__).parameters
    ours = list(inspect.signature(TrainPipelineSparseDist.__init__).parameters)
    assert ours[: len(their_parameters)] == list(their_parameters)
    defaults = [each.default for each in their_parameters.values() if each.default is not each.empty]
    model = Line()
    pipeline = TrainPipelineSparseDist(model, torch.optim.SGD(model.parameters()), "cpu", *defaults)
    assert list(pipeline.run(numbers(1, 2))) == numbers(1, 2)


def test_custom_model_fwd_runs_in_place_of_the_forward():
    class Doubled(Model):
        def forward(self, batch):
            return 2 * super().forward(batch)[0], None

    model, data = Model(), make_data([3])
    pipeline = build(model, custom_model_fwd=lambda batch: (2 * model(batch)[0], "mine"))
    assert list(pipeline.run(data[0])) == ["mine"] * 3
    assert "not overlapped" not in pipeline.explain()
    assert_same_weights(model, Plain(Doubled()).train(data))


def test_detach_attach_and_reset():
    pipeline, loader = simple(), numbers(0, 1, 2)
    pipeline.progress(loader)
    pipeline.attach(pipeline.detach()), pipeline.attach()
    assert pipeline.progress(loader) == 1
    pipeline.reset()
    assert list(pipeline.run(loader)) == loader
    with pytest.raises(NotImplementedError, match="stays with its model"):
        pipeline.attach(Line())


def test_a_generic_subclass():
    class Mine(TrainPipelineSparseDist[torch.Tensor, torch.Tensor]):
        pass

    assert Mine(Line().eval(), None, "cpu").progress(numbers(4)) == 4


@pytest.mark.parametrize(
    ("method", "remedy"),
    [("_backward", "loss"), ("_next_batch", "transform"), ("copy_batch_to_gpu", "transform")],
)
def test_an_override_that_would_never_run_is_refused(method, remedy):
    with pytest.raises(NotImplementedError, match=f"Mine overrides torchrec's {method}.*{remedy}"):
        type("Mine", (TrainPipelineSparseDist,), {method: lambda *_: None})(Line(), None, "cpu")


def test_a_context_of_ones_own_is_refused():
    with pytest.raises(NotImplementedError, match="context_type=dict"):
        simple(context_type=dict)


def test_the_loss_scale_saves_and_loads_as_a_grad_scalers():
    assert simple()._grad_scaler.state_dict() == {}
    pipeline = simple(amp_dtype=torch.float16)
    assert pipeline._grad_scaler.state_dict() == torch.amp.GradScaler("cpu").state_dict()
    pipeline._grad_scaler.load_state_dict(torch.amp.GradScaler("cpu", init_scale=8).state_dict())
    assert pipeline.loss_scale == pipeline._grad_scaler.get_scale() == 8


def test_a_loader_whose_state_dict_is_only_for_show():
    class Prepared(list):
        def state_dict(self):
            return self.absent

    assert list(simple().run(Prepared(numbers(1, 2)))) == numbers(1, 2)
