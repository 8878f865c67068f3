"""What a model may return, and how its forward is run."""

import copy

import pytest
import torch
from torch import nn

from tests.oracle import Model, Plain, assert_same_weights, build, check, make_batch, make_data
from tests.trainpipe.simple import Line, numbers, simple
from trainpipe import TrainPipelineSparseDist


def test_a_vector_of_losses_is_summed_and_loss_weight_replaces_the_rows():
    class TwoTasks(Model):
        def forward(self, batch):
            logits = self.logits(batch)
            return torch.stack(
                [logits[batch.label > 0].mean(), logits[batch.label > 0].square().mean()]
            ), logits

    data = make_data([9])
    data[0][4].label.zero_()  # its masked mean is NaN, and its weight 0
    check(TwoTasks(), data, 3, loss_weight=lambda batch: batch.label.sum())


def test_predictions_in_place_of_a_loss_draw_one_warning():
    class Predicts(Model):
        def forward(self, batch):
            logits = self.logits(batch)
            return logits.sigmoid(), logits.square().mean()

    with pytest.warns(UserWarning, match=r"taken for its loss, but has the shape \[3\] for 3 rows") as said:
        list(build(Predicts()).run(make_data([3])[0]))
    assert len(said) == 1


@pytest.mark.parametrize("scaling", [False, True])
def test_amp_is_bfloat16_and_weights_stay_float32(scaling):
    data = make_data([4])
    pipeline = build(Model(), "sgd", enable_amp=True, enable_grad_scaling=scaling, grad_accum=2)
    assert {output.dtype for output in pipeline.run(data[0])} == {torch.bfloat16}
    assert {parameter.dtype for parameter in pipeline.model.parameters()} == {torch.float32}
    plain = Plain(Model(), "sgd")
    plain.model.forward = torch.autocast("cpu", torch.bfloat16)(plain.model.forward)
    assert_same_weights(pipeline.model, plain.train(data, 2))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda loss: loss, r"must return \(loss, output\).*not a Tensor"),
        (lambda loss: (loss.item(), None), "not a float as its loss"),
        (lambda loss: (loss.detach(), None), "the loss needs no gradient"),
    ],
)
def test_a_wrong_result_is_explained(result, message):
    model = Line()
    model.forward = lambda x: result(model.layer(x).sum())
    with pytest.raises((TypeError, RuntimeError), match=message):
        simple(model).progress(numbers(1))


@pytest.mark.parametrize("prefetch", [0, 1])
def test_predicting_needs_no_optimizer_and_no_labels(prefetch):
    class Predicts(Model):
        def forward(self, batch):
            return None, self.logits(batch)

    batch = make_data([1])[0][0]
    batch.label = None
    pipeline = TrainPipelineSparseDist(
        model := Predicts(), None, "cpu", prefetch=prefetch, loss_weight=lambda b: b.label.sum()
    )
    with pytest.raises(ValueError, match="training needs an optimizer"):
        pipeline.progress([batch])
    model.eval()
    with torch.inference_mode():
        torch.testing.assert_close(pipeline.progress([batch]), model(batch)[1])
    assert pipeline.last_step.loss is None
    assert all(parameter.grad is None for parameter in model.parameters())


def test_the_model_is_untouched_outside_progress():
    data = make_data([3])
    pipeline = check(Model(), data, 2)
    assert not [module for module in pipeline.model.modules() if "forward" in vars(module)]
    duplicate = copy.deepcopy(pipeline.model)
    duplicate(data[0][0])[0].backward()
    assert all(parameter.grad is not None for parameter in duplicate.parameters())


def test_compile_is_exact_and_does_not_recompile():
    """The batches differ in their numbers of rows and of ids."""
    data, plain = (
        [[make_batch(seed, rows) for seed, rows in enumerate([13, 11, 17, 11, 20, 9])]],
        Plain(Model()),
    )
    pipeline = build(Model(), compile=True, grad_accum=2)
    pipeline.progress(data[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert len(list(pipeline.run(data[0]))) == 5
    assert "not overlapped" not in pipeline.explain()
    assert_same_weights(pipeline.model, plain.train(data, 2))


def test_lazy_layers():
    model = Line()
    model.layer = nn.LazyLinear(1)
    assert list(simple(model).run(numbers(1, 2))) == numbers(1, 2)
