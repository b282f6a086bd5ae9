"""Having each transformer in a model embed its batch as packed tokens, while one step runs.

Nothing here knows an architecture. A wrong guess at which positions are needed costs only time.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from cerebro.data.tensors.wiring import PADDING
from cerebro.torch.hugging_face.packing import internals
from cerebro.torch.internals import flatten, unflatten
from cerebro.torch.packing.internals import leaving_custom_function
from cerebro.torch.packing.packed import Packed, wrap
from cerebro.torch.packing.tokens import Places, Tokens


class _Call(NamedTuple):
    """A call of a transformer, or of a model with a head, that has not returned yet."""

    model: Any
    mask: Any
    labels: Any


@contextmanager
def packing_tokens(modules: list[Any]) -> Iterator[None]:
    """Have the transformers among these pack their tokens. They are left as they were found."""
    calls: list[_Call] = []
    embeddings = set()
    with ExitStack() as stack:
        for module in modules:
            if isinstance(module, PreTrainedModel):
                _stand_in(stack, module, "forward", partial(_note_call, calls, module))
                with suppress(NotImplementedError):
                    embeddings.add(module.get_input_embeddings())
            if internals.CHECKPOINT in vars(module):
                _stand_in(stack, module, internals.CHECKPOINT, _checkpoint)
        for embedding in embeddings - {None}:
            _stand_in(stack, embedding, "forward", partial(_embed, calls))
        library, name = internals.SCORES_ONLY_LABELS
        if hasattr(sys.modules.get(library), name):
            _stand_in(stack, sys.modules[library], name, lambda *_: True)
        stack.enter_context(_multiplying_packed_tokens())
        yield


def _stand_in(stack: ExitStack, owner: Any, name: str, function: Callable[..., Any]) -> None:
    """Until the stack closes, have `function(original, ...)` stand in for a function."""
    original, table = getattr(owner, name), vars(owner)
    if name in table:
        stack.callback(table.__setitem__, name, original)
    else:
        stack.callback(table.pop, name)
    table[name] = update_wrapper(_StandIn(function, original), original, updated=())


class _StandIn(partial[Any]):
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy that a step makes of its model gets the original function."""
        return deepcopy(self.args[0], memo)


def _note_call(calls: list[_Call], model: Any, forward: Any, /, *args: Any, **options: Any) -> Any:
    named = options
    if len(args) > 1:
        named = dict(zip(inspect.signature(forward).parameters, args, strict=False)) | options
    calls.append(_Call(model, named.get("attention_mask"), named.get("labels")))
    try:
        return forward(*args, **options)
    finally:
        calls.pop()


def _embed(calls: list[_Call], forward: Any, /, *args: Any, **options: Any) -> Any:
    vectors = forward(*args, **options)
    if not calls or type(vectors) is not torch.Tensor or vectors.ndim != 3 or vectors.shape[1] < 2:
        return vectors
    shape = vectors.shape[:2]
    labels = next((c.labels for c in calls if getattr(c.labels, "shape", 0) == shape), None)
    if labels is None and calls[-1].mask is None:
        return vectors
    return wrap(Tokens.pack(Places(_find_needed(calls[-1], labels, shape)), 1, vectors))


def _find_needed(call: _Call, labels: Any, shape: Any) -> Any:
    """Mark the real tokens, and the one place in padding on the left that heads do read."""
    is_causal = any(getattr(module, "is_causal", False) for module in call.model.modules())
    if getattr(call.mask, "shape", None) == shape:
        real = call.mask != 0
    elif is_causal and labels is not None:  # as in a decoder, whose last label ends its row
        real = (labels != PADDING).flip(1).cumsum(1).flip(1) > 0
    else:
        real = torch.ones(shape, dtype=torch.bool)
    if is_causal:
        real[:, :-1] |= real[:, 1:].clone()  # which predicts the first token
    real[:, 0] |= ~real.any(1) if is_causal else True
    return real


def _checkpoint(checkpoint: Any, layer: Any, /, *args: Any, **options: Any) -> Any:
    """Checkpoint a layer as a function of plain tensors, which puts nothing off beyond its end."""
    keywords = layer.keywords if isinstance(layer, partial) else {}
    if not any(type(each) is Packed for each in (*args, *keywords.values())):
        return checkpoint(layer, *args, **options)
    function = partial(layer.func, *layer.args) if keywords else layer
    values, forms = _take_apart([*args, *keywords.values()])
    count, names = len(args), list(keywords)
    returned: list[Any] = []

    def run(*values: Any) -> Any:
        given = _put_together(values, forms)
        with leaving_custom_function(), _multiplying_packed_tokens():
            outputs = function(*given[:count], **dict(zip(names, given[count:], strict=True)))
        leaves, nesting = flatten(outputs)
        leaves, output_forms = _take_apart(leaves)
        returned[:] = output_forms, nesting
        return tuple(leaves)

    leaves = checkpoint(run, *values, **options)
    return unflatten(_put_together(leaves, returned[0]), returned[1])


def _take_apart(leaves: list[Any]) -> tuple[list[Any], list[Any]]:
    forms = [(x.tokens.places, x.tokens.axis) if type(x) is Packed else None for x in leaves]
    return [x.tokens.compute() if type(x) is Packed else x for x in leaves], forms


def _put_together(values: Any, forms: list[Any]) -> list[Any]:
    pairs = zip(values, forms, strict=True)
    return [wrap(Tokens.hold(form[0], form[1], each)) if form else each for each, form in pairs]


@contextmanager
def _multiplying_packed_tokens() -> Iterator[None]:
    """Hand bitsandbytes' 4-bit product the tokens' values, since it treats each by itself."""

    def multiply(original: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        if type(inputs) is not Packed:
            return original(inputs, *args, **options)
        tokens = inputs.tokens
        product = original(tokens.compute(), *args, **options)
        return wrap(Tokens.hold(tokens.places, tokens.axis, product))

    with ExitStack() as stack:
        if "bitsandbytes" in sys.modules:
            _stand_in(stack, sys.modules["bitsandbytes"], "matmul_4bit", multiply)
        yield
