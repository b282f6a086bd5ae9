"""Calling a trial's callbacks, and carrying the state of its functions from hop to hop."""

import pickle
import random
from typing import Any

import numpy as np
import torch

from cerebro.errors import ConfigError
from cerebro.torch.estimator import Estimator
from cerebro.torch.internals import count_hooks, storage_id
from cerebro.torch.state.weights import Weights
from cerebro.torch.tensors import device, from_array, to_array
from cerebro.training.frozen.weights import LEAST_BYTES
from cerebro.training.shared_objects import SharedObjects, contents

_PARTS = ("model", "optimizer", "lr_scheduler")
_FUNCTIONS = ("on_epoch_end", "loss", "step_fn", "augment_fn")
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


class TorchObjects(SharedObjects):
    """A PyTorch trial's shared objects. An alias of a weight, as in a `state_dict`, stays one."""

    mutable = (*SharedObjects.mutable, *_GENERATORS, torch.Tensor)

    def __init__(self, estimator: Estimator, weights: Weights, by_name: bool) -> None:
        self._tensors = weights.tensors()
        self._by_memory = self._memories()
        optimizer, callbacks = estimator.optimizer, estimator.callbacks or ()
        known = [*weights.modules, *self._tensors, estimator, optimizer, optimizer.state]
        known += [optimizer.param_groups, *optimizer.param_groups, *callbacks]
        known += filter(None, [estimator.lr_scheduler])
        roots = [getattr(estimator, name) for name in _FUNCTIONS]
        super().__init__(known, [*roots, *map(type, callbacks), *map(vars, callbacks)], by_name)

    def dumps(self, value: Any) -> bytes:
        self._by_memory = self._memories()  # a frozen weight may have moved to shared memory
        return super().dumps(value)

    def _memories(self) -> dict[int | None, int]:
        return {_memory(each): n for n, each in enumerate(self._tensors)}

    def _identify(self, value: Any) -> Any:
        key = super()._identify(value)
        if key is None and isinstance(value, torch.Tensor) and _memory(value) in self._by_memory:
            number = self._by_memory[_memory(value)]
            weight = self._tensors[number]
            if (value.shape, value.stride()) != (weight.shape, weight.stride()):
                raise pickle.PicklingError("it is a view of one of the model's weights")
            return "alias", number
        if key is None and self.frozen and _is_plain(value):
            digest = self.frozen.reference_to(to_array(value))
            return digest and ("copy", (digest, value.dtype, value.is_cpu))
        return key

    def _find(self, key: tuple[str, Any]) -> Any:
        if key[0] == "copy" and self.frozen:
            digest, dtype, on_cpu = key[1]
            return from_array(self.frozen.copy_of(digest), dtype).to("cpu" if on_cpu else device())
        return self._tensors[key[1]].detach() if key[0] == "alias" else super()._find(key)


class Hooks:
    """The callbacks and `on_epoch_end`. It also carries the state of the Estimator's functions."""

    def __init__(self, estimator: Estimator, weights: Weights, by_name: bool) -> None:
        self._estimator, self._weights = estimator, weights
        self._callbacks = list(estimator.callbacks or ())
        self._parts = {name: getattr(estimator, name) for name in _PARTS}
        for callback in self._callbacks:
            vars(callback).update(self._parts)
        self.shared = TorchObjects(estimator, weights, by_name)

    def __bool__(self) -> bool:
        return bool(self._callbacks or self._estimator.on_epoch_end)

    def call(self, hook: str, *arguments: Any) -> bool:
        """Returns whether one of them has asked to stop."""
        model, registered = self._estimator.model, self._registered()
        model.stop_training = False
        for callback in self._callbacks:
            getattr(callback, hook)(*arguments)
            if swapped := [n for n in _PARTS if getattr(callback, n) is not self._parts[n]]:
                raise ConfigError(f"A callback may change the {swapped[0]}, but not replace it.")
        if hook == "on_epoch_end" and self._estimator.on_epoch_end:
            self._estimator.on_epoch_end(model, *arguments)
        if self._registered() != registered:
            raise ConfigError(
                "A callback registered or removed a hook of a module or a parameter, and that "
                "cannot move to another worker. Register it in the builder."
            )
        return bool(model.stop_training)

    def pack(self) -> bytes:
        """All in one pickle, so that what they share stays shared."""
        functions = {name: getattr(self._estimator, name) for name in _FUNCTIONS}
        cells = [contents(cell) for _, cell in self.shared.cells]
        try:
            return self.shared.dumps(([vars(each) for each in self._callbacks], functions, cells))
        except Exception as error:
            raise ConfigError(
                "A trial moves between workers with the state of its callbacks and functions, but "
                f"{self.shared.culprit(self._callbacks)} cannot be pickled: {error}. Create such "
                "an object where it is used, and do not keep it."
            ) from error

    def unpack(self, content: bytes) -> None:
        attributes, functions, cells = self.shared.loads(content)
        for callback, state in zip(self._callbacks, attributes, strict=True):
            vars(callback).clear()
            vars(callback).update(state)
        vars(self._estimator).update(functions)
        self.shared.fill_cells(cells)

    def _registered(self) -> int:
        return sum(map(count_hooks, (*self._weights.modules, *self._weights.parameters)))


def _is_plain(value: Any) -> bool:
    """Whether it is a tensor that is large, and is no more than its values."""
    dense = type(value) is torch.Tensor and value.layout == torch.strided
    return bool(
        dense
        and value.nbytes >= LEAST_BYTES
        and value.is_floating_point()
        and not value.requires_grad
    )


def _memory(tensor: Any) -> int | None:
    return storage_id(tensor) if tensor.layout == torch.strided else None
