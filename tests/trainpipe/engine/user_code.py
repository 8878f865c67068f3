"""What training scripts do between windows. Each does the same to a pipeline and to the plain loop.

None changes the names or the shapes in a checkpoint, so that a random run can resume after any of them.
"""

import copy

import torch
from torch import nn

from tests.oracle import dense_optimizer, world
from trainpipe import checkpoint
from trainpipe.tables.adapters.wrappers import unwrap

USER_CODE = []


def user_code(function):
    USER_CODE.append(function)
    return function


@user_code
def evaluate_on_swapped_weights(pipeline, plain, batches):
    parameters = [*pipeline.model.parameters(), *plain.model.parameters()]
    trained = [parameter.data for parameter in parameters]
    for parameter in parameters:
        parameter.data = parameter.data * 0.5
    pipeline.model.eval()
    torch.testing.assert_close(list(pipeline.run(batches)), [plain.predict(batch) for batch in batches])
    pipeline.model.train()
    for parameter, data in zip(parameters, trained, strict=True):
        parameter.data = data


@user_code
def shrink_into_new_memory(pipeline, plain, batches):
    for parameter in (*pipeline.model.parameters(), *plain.model.parameters()):
        parameter.data = parameter.data * 0.9


@user_code
def clamp_in_place(pipeline, plain, batches):
    for parameter in (*pipeline.model.parameters(), *plain.model.parameters()):
        parameter.detach().clamp_(-0.2, 0.2)


@user_code
def start_a_new_optimizer(pipeline, plain, batches):
    pipeline.optimizer, plain.optimizers[0] = dense_optimizer(pipeline.model), dense_optimizer(plain.model)


@user_code
def replace_the_head(pipeline, plain, batches):
    """From another seed on each rank: the first rank's values count."""
    for model, seed in ((pipeline.model, pipeline.rank), (plain.model, 0)):
        torch.manual_seed(seed)
        unwrap(model).head = nn.Linear(8, 1)
    start_a_new_optimizer(pipeline, plain, batches)
    pipeline.state_dict()  # or the next `user_code` would start from each rank's own values


@user_code
def reload_the_optimizer(pipeline, plain, batches):
    pipeline.optimizer.load_state_dict(copy.deepcopy(pipeline.optimizer.state_dict()))


@user_code
def reload_the_weights(pipeline, plain, batches):
    checkpoint.scatter(pipeline.model, checkpoint.gather(pipeline.model))


@user_code
def clear_the_gradients(pipeline, plain, batches):
    pipeline.optimizer.zero_grad()


@user_code
def watch_the_tables(pipeline, plain, batches):
    """Hooks that change nothing, and that put unsharded tables on the slow path."""
    unwrap(pipeline.model).bags.register_forward_hook(lambda *_: None)
    if world() == 1:
        pipeline.model.bags.embedding_bags["item"].weight.register_hook(lambda gradient: None)
