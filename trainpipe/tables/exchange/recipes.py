"""Learns how a model computes its ids from a batch, so that the loader thread can compute them ahead.

Many models pass `x[:, 3].long()` or `x + offsets` to a table. For one forward, a `Recorder` notes the torch
functions that lead from the batch's tensors to such ids. The resulting `Recipe` is only a guess, because the
next forward may do something else. plain.py therefore compares its result with the ids that the model passes.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from trainpipe.streams import Streams

# A recipe runs only these functions. None draws random numbers, and each is cheap beside a lookup.
_REPEATABLE = frozenset(
    """
    getitem setitem select narrow index_select gather take unbind split chunk
    view view_as reshape reshape_as flatten squeeze unsqueeze expand expand_as repeat t T transpose permute
    long int float double bool to type type_as contiguous clone detach data new_tensor
    add radd sub rsub mul rmul div truediv floordiv floor_divide mod remainder fmod neg abs round floor ceil
    and or xor invert lshift rshift bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_not
    eq ne lt le gt ge where clamp clip clamp_min clamp_max minimum maximum masked_fill bucketize
    cat concat stack pad flip roll cumsum sum zeros_like ones_like full_like
    """.split()  # noqa: SIM905
)
_LARGEST_CONSTANT = 1 << 20  # A recipe keeps a copy of each tensor that does not come from the batch.


class Recipe:
    """One step of computing a tensor from a batch. Its arguments may be the results of other steps."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.function = function
        self.args = args
        self.kwargs = kwargs
        # Only the arguments at these positions differ from batch to batch.
        self._computed_args = [position for position, each in enumerate(args) if _has_recipe(each)]

    def compute(self, tensors: Sequence[Tensor], known: dict[Recipe, Any]) -> Any:
        """Return the result for a batch with these tensors. `known` collects the results of all steps."""
        if self not in known:
            args = list(self.args)
            for position in self._computed_args:
                args[position] = _result_of(args[position], tensors, known)
            kwargs = {name: _result_of(each, tensors, known) for name, each in self.kwargs.items()}
            known[self] = self.function(*args, **kwargs)
        return known[self]


class _BatchTensor(Recipe):
    """The first step of a recipe, which takes the batch's tensor of this number."""

    def __init__(self, number: int) -> None:
        self.number = number

    def compute(self, tensors: Sequence[Tensor], known: dict[Recipe, Any]) -> Any:
        return tensors[self.number]


class _Constant(Recipe):
    """A tensor that does not come from the batch, such as a buffer of offsets.

    Its copy stays on the host, so that a recipe can run on any stream.
    """

    def __init__(self, value: Tensor, streams: Streams) -> None:
        self._streams = streams
        self._on_host = streams.download(value.clone())()

    def compute(self, tensors: Sequence[Tensor], known: dict[Recipe, Any]) -> Any:
        return self._streams.put(self._on_host)


def _has_recipe(argument: Any) -> bool:
    if type(argument) in (list, tuple):
        return any(map(_has_recipe, argument))
    return isinstance(argument, Recipe)


def _result_of(argument: Any, tensors: Sequence[Tensor], known: dict[Recipe, Any]) -> Any:
    if isinstance(argument, Recipe):
        return argument.compute(tensors, known)
    if type(argument) in (list, tuple):
        return type(argument)([_result_of(each, tensors, known) for each in argument])
    return argument


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif type(value) in (list, tuple):
        for each in value:
            yield from _tensors_in(each)


def _item(results: Sequence[Tensor], number: int) -> Tensor:
    return results[number]


def _on_a_copy(function: Callable[..., Any], target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Repeat an in-place function without changing the batch, or the result of an earlier step."""
    target = target.clone()
    function(target, *args, **kwargs)
    return target


def _name_of(function: Any) -> tuple[str, bool]:
    """Return the function's name as `_REPEATABLE` has it, and whether it changes its first argument."""
    name = getattr(function, "__name__", "")
    if name == "__get__":  # It belongs to a property.
        return function.__self__.__name__, False
    if not name.startswith("__"):
        return name.removesuffix("_"), name.endswith("_")
    name = name.strip("_")
    if name.startswith("i") and name[1:] in _REPEATABLE:
        return name[1:], True
    return name, name == "setitem"


class Recorder(TorchFunctionMode):
    """While it is recording, this notes a recipe for each tensor that is computed from the batch's."""

    def __init__(self, tensors: Sequence[Tensor], streams: Streams) -> None:
        super().__init__()
        self._streams = streams
        # The value is None for a tensor that depends on the batch in a way that cannot be repeated.
        self._recipes = WeakIdKeyDictionary({each: _BatchTensor(n) for n, each in enumerate(tensors)})
        self._steps: dict[str, Recipe] = {}  # Equal steps are shared, so that a column is cast only once.

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Return the context for the forward. torch.compile can give wrong results under a function mode."""
        has_compiler = "torch._dynamo" in sys.modules
        with torch.compiler.set_stance("force_eager") if has_compiler else nullcontext(), self:
            yield

    def recipe_of(self, tensor: Tensor) -> Recipe | None:
        """Return how to compute the tensor, if that is known. One that ignores the batch is a constant."""
        if tensor in self._recipes:
            return self._recipes[tensor]
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.requires_grad
        if not is_plain or tensor.numel() > _LARGEST_CONSTANT:
            return None
        with torch._C.DisableTorchFunction():
            return _Constant(tensor, self._streams)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        self._note(function, args, kwargs, result)
        return result

    def _note(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name, is_in_place = _name_of(function)
        outputs = list(_tensors_in(args[:1] if is_in_place else result))
        inputs = list(_tensors_in([*args, *kwargs.values()]))
        if not outputs or not any(each in self._recipes for each in inputs):
            return
        step = None
        if name in _REPEATABLE and "out" not in kwargs and not outputs[0].requires_grad:
            step = self._step(function, args, kwargs, is_in_place)
        if is_in_place:
            self._recipes[outputs[0]] = step
            return
        for number, output in enumerate(outputs):
            if output in self._recipes:  # The function has returned its argument as it was.
                continue
            is_one_of_several = step is not None and output is not result
            if is_one_of_several:
                self._recipes[output] = Recipe(_item, [step, number], {})
            else:
                self._recipes[output] = step

    def _step(self, function: Any, args: Any, kwargs: dict[str, Any], is_in_place: bool) -> Recipe | None:
        recipes = {id(each): self.recipe_of(each) for each in _tensors_in([*args, *kwargs.values()])}
        if None in recipes.values():
            return None

        def with_recipes(argument: Any) -> Any:
            if type(argument) in (list, tuple):
                return type(argument)(map(with_recipes, argument))
            if isinstance(argument, Tensor):
                return recipes[id(argument)]
            return argument

        its_args = with_recipes(list(args))
        its_kwargs = {name: with_recipes(each) for name, each in kwargs.items()}
        if is_in_place:
            its_args = [function, *its_args]
            function = _on_a_copy
        description = repr((function, its_args, its_kwargs))
        return self._steps.setdefault(description, Recipe(function, its_args, its_kwargs))
