"""Giving a PyTorch trial the state that formats 1 and 2 stored, as a list of its kinds."""

import random
from typing import Any

import numpy as np
import torch

from cerebro.models.arrays import Values
from cerebro.storage.migrations.shared_objects import SharedObjects
from cerebro.torch.tensors import device, from_array

_FUNCTIONS = ("on_epoch_end", "loss", "step_fn", "augment_fn")
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def restore(model: Any, extras: dict[str, Any], values: Values) -> None:
    """Puts a checkpoint's state into a `TorchTrialModel` that has just been built."""
    estimator, weights = model.estimator, model.module_weights
    shared = _TorchObjects(estimator, weights)
    shared.frozen = model.frozen
    model.generators.states = extras["generators"]
    for number, flag in extras["flags"].items():
        weights.parameters[number].requires_grad = flag
    for module, own in zip(weights.modules, shared.loads(extras["attributes"]), strict=True):
        _set_attributes(module, own)
    model.frozen.assign(values)
    _restore_optimization(model, shared.loads(extras["optimization"]), values.get("optimizer", []))
    model.metrics.objects.update(shared.loads(extras["metrics"]))
    attributes, functions, cells = shared.loads(extras["hooks"])
    for callback, own in zip(estimator.callbacks, attributes, strict=True):
        vars(callback).clear()
        vars(callback).update(own)
    vars(estimator).update(functions)
    shared.fill_cells(cells)
    weights.look_again()
    if model.keeper:
        model.keeper.given_up = dict(extras.get("not kept", {}))


def apply_card_attributes(modules: list[Any], attributes: Any) -> None:
    """Sets the numbers and texts that training changed, which a model's card held."""
    for number, own in attributes:
        _set_attributes(modules[number], own)


def _set_attributes(module: Any, attributes: dict[str, Any]) -> None:
    """Leaves out transformers' flag for hooks of its own, since those hooks were not stored."""
    vars(module).update({k: v for k, v in attributes.items() if "capturing_hooks" not in k})


def _restore_optimization(model: Any, outline: dict[str, Any], arrays: list[Any]) -> None:
    optimizer, scheduler = model.estimator.optimizer, model.estimator.lr_scheduler
    parameters, groups, stored = (
        model.module_weights.parameters,
        optimizer.param_groups,
        iter(arrays),
    )
    del groups[len(outline["groups"]) :]
    groups += [{} for _ in outline["groups"][len(groups) :]]
    for group, own in zip(groups, outline["groups"], strict=True):
        group.update(own, params=[parameters[number] for number in own["params"]])
    optimizer.state.clear()
    for number, key, is_dense, value in outline["entries"]:
        parameter = parameters[number]
        if is_dense:
            dtype, on_cpu = value
            value = from_array(next(stored), dtype)
            if value.shape == parameter.shape and value.ndim:  # as channels_last may be
                value = torch.empty_like(parameter, dtype=dtype).copy_(value)
            elif not on_cpu:
                value = value.to(device())
        if key == "cerebro.gradient":
            parameter.grad = value
        else:
            optimizer.state[parameter][key] = value
    if scheduler is not None:
        scheduler.load_state_dict(outline["scheduler"])
    vars(optimizer).update(outline["attributes"])
    if outline["scaler"]:
        model.optimization.scaler.load_state_dict(outline["scaler"])
    pending, scheduled = outline["counts"]  # the latter by step or by epoch, as it steps
    gathered = pending, 0.0, pending / model.optimization.every or None, 0.0
    position = {"position": (scheduled, scheduled, None)}
    model.optimization.restore({"steps": (0, False), "gathered": gathered, "rates": position})


class _TorchObjects(SharedObjects):
    mutable = (*SharedObjects.mutable, *_GENERATORS, torch.Tensor)

    def __init__(self, estimator: Any, weights: Any) -> None:
        self._tensors = weights.tensors()
        optimizer, callbacks = estimator.optimizer, estimator.callbacks
        known = [*weights.modules, *self._tensors, estimator, optimizer, optimizer.state]
        known += [optimizer.param_groups, *optimizer.param_groups, *callbacks]
        known += filter(None, [estimator.lr_scheduler])
        roots = [getattr(estimator, name) for name in _FUNCTIONS]
        super().__init__(known, [*roots, *map(type, callbacks), *map(vars, callbacks)])

    def _find(self, key: tuple[str, Any]) -> Any:
        if key[0] == "copy" and self.frozen:
            digest, dtype, on_cpu = key[1]
            return from_array(self.frozen.fetch_copy(digest), dtype).to(
                "cpu" if on_cpu else device()
            )
        return self._tensors[key[1]].detach() if key[0] == "alias" else super()._find(key)
