"""Taking a trial's steps without their padding, for as long as its code reads none."""

import gc
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from cerebro.torch.estimator import Estimator
from cerebro.torch.internals import flatten, is_compiled, unflatten
from cerebro.torch.packing import internals
from cerebro.torch.packing.packed import Packed, packing
from cerebro.torch.packing.tokens import NeedsPadding
from cerebro.torch.state.generators import Generators
from cerebro.torch.state.objects import TorchState
from cerebro.torch.tensors import device
from cerebro.training.frozen.sharing import Sharing

Result = TypeVar("Result")


class Skipper:
    """Runs one trial's steps on packed tensors. A step that needs its padding is run again.

    Attributes:
        reasons: For training and for validation, why the padding is computed, once it is. They are
            part of the trial's state.
    """

    def __init__(self, estimator: Estimator, sharing: Sharing, keeps_outputs: bool) -> None:
        self._estimator, self._sharing = estimator, sharing
        self._is_possible = not keeps_outputs and _can_pack(estimator)
        self._is_pure = {True: False, False: False}  # whether a step was seen to change nothing
        self.reasons: dict[bool, str] = {}

    @property
    def is_packing(self) -> bool:
        """Whether a step may meet packed tensors."""
        return self._is_possible and bool(self._sharing.settings.fuse)

    def run(self, step: Callable[[Any], Result], batch: Any, training: bool) -> Result:
        """Call `step(batch)`, which runs the model."""
        if not self.is_packing or training in self.reasons:
            return step(batch)
        from cerebro.torch.hugging_face.packing import backbones, savings

        modules = [each for model in self._estimator._list_models() for each in model.modules()]
        if not savings.repays_packing(modules, batch):
            return step(batch)
        spare, generators = _copy_tensors(batch), Generators.current()
        state = None if self._is_pure[training] else TorchState(self._estimator, None)
        with packing() as made:
            try:
                with backbones.packing_tokens(modules):
                    result: Result = _unpack(step(batch))
                if _are_any_alive(made):
                    raise NeedsPadding("keeps a tensor with padded positions beyond its step")
                self._is_pure[training] = state is None or not state.has_changed()
                return result
            except NeedsPadding as error:
                reason = str(error) or "reads padded positions"
            except Exception as error:  # if the fault is the code's own, the plain step shows it
                if not made:
                    raise
                reason = f"raises {type(error).__name__} without it"
        if state:
            state.revert()
        generators.install()
        result = step(spare)
        self.reasons[training] = reason
        work = "training" if training else "validation"
        self._sharing.say(f"In {work}, padding is computed, because the code {reason}.")
        return result


def is_packed(outputs: Any) -> bool:
    return any(type(leaf) is Packed for leaf in flatten(outputs)[0])


def fill_uncounted(outputs: Any, counted: Any) -> Any:
    """Put zeros for the padding of packed outputs, unless any of it is `counted`."""
    real = outputs.tokens.places.real if type(outputs) is Packed else None
    if real is None or real.shape != counted.shape or (counted & ~real).any():
        return outputs
    return outputs.tokens.pad()


def _unpack(result: Any) -> Any:
    """Make plain tensors of a step's packed results, which must have no padding."""
    if not is_packed(result):
        return result
    leaves, nesting = flatten(result)
    if not all(each.tokens.places.is_full for each in leaves if type(each) is Packed):
        raise NeedsPadding("hands on its outputs for padded positions")
    return unflatten([x.tokens.pad() if type(x) is Packed else x for x in leaves], nesting)


def _can_pack(estimator: Estimator) -> bool:
    """Whether it has an uncompiled transformer, on a CPU. A GPU's kernels draw other masks."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None or estimator.compile or device().type != "cpu" or not internals.is_supported():
        return False
    modules = list(estimator.model.modules())
    return any(isinstance(m, base) for m in modules) and not any(map(is_compiled, modules))


def _copy_tensors(batch: Any) -> Any:
    """Copy a batch, since a step may take its labels out of it, or write to them."""
    leaves, nesting = flatten(batch)
    return unflatten([x.clone() if isinstance(x, torch.Tensor) else x for x in leaves], nesting)


def _are_any_alive(references: list[Any]) -> bool:
    for generation in (1, 2):  # the second takes as long as a step
        if all(each() is None for each in references):
            return False
        gc.collect(generation)
    return any(each() is not None for each in references)
