"""Taking a trial's steps without their padding, for as long as its code reads none."""

import gc
import sys
from collections.abc import Callable, MutableMapping
from copy import copy
from typing import Any, TypeVar

import torch

from cerebro.data.tensors.wiring import PADDING
from cerebro.torch.estimator import Estimator
from cerebro.torch.internals import flatten, is_compiled, unflatten
from cerebro.torch.packing import internals
from cerebro.torch.packing.packed import Packed, packing
from cerebro.torch.packing.tokens import NeedsPadding, Tokens
from cerebro.torch.state.generators import Generators
from cerebro.torch.state.objects import TorchState
from cerebro.training.frozen.sharing import Sharing

Result = TypeVar("Result")

_LEAST_VOCABULARY = 2000


class Skipper:
    """Runs one trial's steps on packed tensors. A step that needs its padding is run again.

    Attributes:
        verdicts: For training and for validation, why the padding is computed, or "" once a step
            has done without it. They are part of the trial's state.
    """

    def __init__(self, estimator: Estimator, sharing: Sharing, keeps_outputs: bool) -> None:
        self._estimator, self._sharing = estimator, sharing
        self._is_possible = not keeps_outputs and _has_transformer(estimator)
        self.verdicts: dict[bool, str] = {}

    def is_skipping(self, training: bool) -> bool:
        return self._is_possible and self._sharing.settings.fuse and not self.verdicts.get(training)

    def run(self, step: Callable[[Any], Result], inputs: Any, training: bool) -> Result:
        """Call `step(inputs)`, which must return no packed tensor: see `unpack`.

        If the trial's first step must be run again, all that it has changed is first put back.
        """
        if not self.is_skipping(training):
            return step(inputs)
        from cerebro.torch.hugging_face.packing.backbones import packing_tokens

        generators, is_first = Generators.current(), training not in self.verdicts
        state = TorchState(self._estimator, None) if is_first else None
        self.verdicts[training] = ""
        try:
            with packing() as made, packing_tokens(self._estimator.model, is_first):
                result = step(_copy_mappings(inputs))
            if is_first and _are_any_alive(made):
                raise NeedsPadding("keeps a tensor with padded positions beyond its step")
            return result
        except NeedsPadding as reason:
            self.verdicts[training] = str(reason) or "reads padded positions"
        self._sharing.say(
            f"In {'training' if training else 'validation'}, padding is computed, because the "
            f"code {self.verdicts[training]}."
        )
        if state:
            state.revert()
        generators.install()
        return step(inputs)


def is_packed(outputs: Any) -> bool:
    return any(type(leaf) is Packed for leaf in flatten(outputs)[0])


def unpack(outputs: Any, labels: Any = None) -> Any:
    """Make plain tensors of a step's outputs, which may have padding only where `labels` are -100.

    They get zeros there. A vocabulary's logits get zeros wherever the label is -100.
    """
    if not is_packed(outputs):
        return outputs
    leaves, nesting = flatten(outputs)
    padded = [_pad(each.tokens, labels) if type(each) is Packed else each for each in leaves]
    return unflatten(padded, nesting)


def _pad(tokens: Tokens, labels: Any) -> Any:
    numbers = tokens.places.numbers
    counted = torch.ones_like(numbers, dtype=torch.bool)
    if isinstance(labels, torch.Tensor) and labels.shape == numbers.shape:
        counted = labels != PADDING
    if (numbers[counted] < 0).any():
        raise NeedsPadding("hands on its outputs for padded positions")
    if tokens.axis != 1 or tokens.shape[-1] < _LEAST_VOCABULARY or counted.all():
        return tokens.pad()
    logits = tokens.empty.new_zeros(tokens.shape)
    logits[counted] = tokens.pick(numbers[counted])
    return logits


def _has_transformer(estimator: Estimator) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None or estimator.compile or not internals.is_supported():
        return False
    modules = list(estimator.model.modules())
    return any(isinstance(m, base) for m in modules) and not any(map(is_compiled, modules))


def _copy_mappings(inputs: Any) -> Any:
    """Copy the dicts of a batch, since a step may take its labels out of one."""
    if not isinstance(inputs, MutableMapping):
        return inputs
    copied = copy(inputs)
    copied.update({key: _copy_mappings(each) for key, each in inputs.items()})
    return copied


def _are_any_alive(references: list[Any]) -> bool:
    if any(each() is not None for each in references):
        gc.collect()
    return any(each() is not None for each in references)
