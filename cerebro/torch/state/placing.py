"""Moving a model to a device, with what `Module.to` would leave behind."""

from collections.abc import Hashable, Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch

from cerebro.errors import ConfigError
from cerebro.torch import internals
from cerebro.torch.frozen.snapshots import Snapshot

_UPLOADED = WeakValueDictionary[Hashable, Snapshot]()  # by the values and the layout
_USERS = WeakKeyDictionary[Any, list[Snapshot]]()


def move_module(root: Any, place: Any) -> Any:
    """Moves a module's weights, and the tensors among its plain attributes. Returns the module."""
    root.to(place)
    moved: dict[int, tuple[Any, Any]] = {}  # which holds each tensor, so that its id stays its own

    def move(leaf: Any) -> Any:
        if not _is_elsewhere(leaf, place):
            return leaf
        if leaf.is_leaf and leaf.requires_grad:  # an optimizer holds this very object
            leaf.data = leaf.data.to(place)
            return leaf
        if id(leaf) not in moved:
            moved[id(leaf)] = leaf, leaf.to(place)
        return moved[id(leaf)][1]

    for module in root.modules():
        for name, value in internals.list_plain_attributes(module):
            leaves, nesting = internals.flatten(value)
            if any(_is_elsewhere(leaf, place) for leaf in leaves):
                vars(module)[name] = internals.unflatten(list(map(move, leaves)), nesting)
    return root


def move_parameters(optimizers: Iterable[Any], place: Any) -> None:
    """Moves all that the optimizers train, such as a temperature that is in no module."""
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        for parameter in group["params"]:
            if _is_elsewhere(parameter, place):
                parameter.data = parameter.data.to(place)


def upload_frozen(root: Any, place: Any) -> None:
    """Gives frozen parameters the device's one copy of their values, by copy on write.

    They are known by their digests on the host, so a base is uploaded once and never read back.
    A copy lasts while a module that has got it does.
    """
    if place == torch.device("cpu"):
        return
    for parameter in root.parameters():
        is_plain = type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided
        if parameter.requires_grad or not (is_plain and parameter.is_cpu):
            continue
        digest = Snapshot.find_digest(parameter)
        key = digest, parameter.dtype, parameter.stride()
        copy = _UPLOADED.get(key)
        if copy is None:
            copy = _UPLOADED[key] = Snapshot.take(parameter.detach().to(place, copy=True))
            copy.digest = digest
        parameter.data = internals.lazy_copy(copy.copy)
        _USERS.setdefault(root, []).append(copy)


def refuse_offloaded(root: Any) -> None:
    for name, tensor in root.named_parameters():
        if tensor.is_meta:
            raise ConfigError(
                f'The weight "{name.partition(".")[2]}" has no values: it is on the meta device, '
                'as when device_map="auto" offloads what does not fit. A trial\'s model must be '
                "whole on its worker's device. Leave out device_map, and if the model then does "
                "not fit, load it in bfloat16 or with bitsandbytes."
            )


def _is_elsewhere(value: Any, place: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_meta and value.device.type != place.type
