"""A backward pass in two halves, for zero-bubble schedules: the inputs' gradients now, the weights' later.

The stage before is waiting for the inputs' gradients, whereas the weights' can fill time that would be idle.
torch.distributed.pipelining has such a split too, but it drops the gradient of a weight whose path does not
meet the input's, as after a frozen stage. This one postpones only what it can prove separable, and otherwise
does all the work in the first half.

In the autograd graph, the *input path* is the nodes between the outputs and the inputs. A *fork* is a node of
that path from which a branch leads to weights, as a Linear layer's matrix product does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge


def _do_nothing() -> None:
    """Stand in for the second half of a backward pass that is already complete."""


def backward_inputs(
    outputs: Sequence[Tensor], grads: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Callable[[], None]:
    """Compute the `grad` of `inputs`, which are leaves. Return a function that computes the weights'."""
    backward = partial(torch.autograd.backward, list(outputs), list(grads))
    if not inputs:
        return backward
    roots = [get_gradient_edge(output).node for output in outputs]
    input_nodes = [get_gradient_edge(tensor).node for tensor in inputs]
    input_path = _nodes_between(roots, input_nodes)
    forks = _forks(input_path) if input_path.issuperset(roots) else None
    if forks is None:
        backward()
        return _do_nothing

    # The first half notes the gradients that arrive at each fork, and the second starts from there.
    arrived: dict[Node, Any] = {}
    hooks = [fork.register_prehook(partial(arrived.__setitem__, fork)) for fork in forks]
    backward(inputs=list(inputs), retain_graph=True)
    for hook in hooks:
        hook.remove()
    return partial(_backward_weights, arrived, forks, outputs)


def _backward_weights(arrived: dict[Node, Any], forks: dict[Node, list[Tensor]], _outputs: Any) -> None:
    """Run the backward from each fork to its weights. The outputs are passed only to keep the graph alive."""
    for fork, grads in arrived.items():
        edges = [GradientEdge(fork, slot) for slot, grad in enumerate(grads) if grad is not None]
        if edges:
            present_grads = [grad for grad in grads if grad is not None]
            torch.autograd.backward(edges, present_grads, inputs=forks[fork])


def _children(node: Node) -> list[Node]:
    """Return the nodes to which this one passes gradients."""
    return [child for child, _ in node.next_functions if child is not None]


def _nodes_between(roots: list[Node], ends: list[Node]) -> set[Node]:
    """Return the nodes that lie on a path from a root to an end."""
    # Walk down from the roots to learn each node's parents, and then up from the ends.
    parents: dict[Node, list[Node]] = {root: [] for root in roots}
    queue = list(parents)
    for node in queue:
        for child in _children(node):
            if child not in parents:
                queue.append(child)
            parents.setdefault(child, []).append(node)
    between = set()
    queue = [end for end in ends if end in parents]
    for node in queue:
        if node not in between:
            between.add(node)
            queue += parents[node]
    return between


def _forks(input_path: set[Node]) -> dict[Node, list[Tensor]] | None:
    """Return each fork with its weights, or None if the branches cannot be run one by one."""
    fork_of: dict[Node, Node] = {}
    forks: dict[Node, list[Tensor]] = {}
    for fork in input_path:
        # A Function written in Python computes all its gradients on each call, and may not expect two calls.
        if isinstance(fork, torch.autograd.function.BackwardCFunction):
            return None
        branch = [child for child in _children(fork) if child not in input_path]
        for node in branch:
            if node in fork_of:
                if fork_of[node] is not fork:
                    return None  # Two branches meet, as they do at a weight that is used twice.
                continue
            fork_of[node] = fork
            branch += _children(node)
            if hasattr(node, "variable"):  # This node accumulates a weight's gradient.
                forks.setdefault(fork, []).append(node.variable)
    return forks
