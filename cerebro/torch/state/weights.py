"""The state that lies in a trial's modules: its model's and its loss's."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.torch import internals
from cerebro.torch.estimator import Estimator
from cerebro.torch.frozen.module import Frozen
from cerebro.torch.tensors import device, from_array

_SCALARS = (bool, int, float, str, type(None), np.generic)
_STAYING = vars(torch.nn.Module()).keys() - {"training"} | {internals.CAPTURING_FLAG}
_OTHER_SHAPES = "The builder now makes a model whose weights have other shapes."
_MODES = ("training", "stop_training")
_LAYERS = "_modules"  # among a module's settings: the name and the number of each of its layers

Changes = list[tuple[int, dict[str, Any]]]
"""The settings that differ from the builder's, each with its module's number, as plain data."""


class Weights:
    """Parameters and buffers by position, so tied and non-persistent ones need no special care.

    Making it moves the modules to the device.
    """

    def __init__(self, estimator: Estimator) -> None:
        roots = [m for m in (estimator.model, estimator.loss) if isinstance(m, torch.nn.Module)]
        self._all = torch.nn.ModuleList(roots).to(device())
        self.modules = list(self._all.modules())[1:]
        self.parameters = list(self._all.parameters())
        if any(t.layout != torch.strided for t in (*self.parameters, *self._all.buffers())):
            raise ConfigError(
                "A sparse parameter or buffer cannot be stored. Make it dense, or keep it as a "
                "plain attribute of its module."
            )
        self._buffers = self._buffer_places()
        # A tensor that the builder set as a plain attribute is a weight in all but name.
        self._plain = [
            (module, name)
            for module in self.modules
            for name, value in vars(module).items()
            if isinstance(value, torch.Tensor) and value.layout == torch.strided
        ]
        self._places = self._buffers + self._plain
        inside = {m for part in self.modules if isinstance(part, Frozen) for m in part.modules()}
        places = enumerate(self._places, len(self.parameters))
        self._within_frozen = [position for position, (module, _) in places if module in inside]
        self._as_built = self._flags()
        self._numbers = {module: number for number, module in enumerate(self.modules)}
        self._parameters_as_built = self._describe_parameters()
        self._settings_as_built = list(map(self._settings, self.modules))

    def __len__(self) -> int:
        return len(self.parameters) + len(self._places)

    def at(self, position: int) -> Any:
        """A module may assign a new tensor to a buffer, so those are looked up each time."""
        if position < len(self.parameters):
            return self.parameters[position]
        module, name = self._places[position - len(self.parameters)]
        if not isinstance(tensor := getattr(module, name, None), torch.Tensor):
            raise ConfigError("A tensor that the model was built with must stay a tensor.")
        return tensor

    def tensors(self) -> list[Any]:
        return list(map(self.at, range(len(self))))

    def frozen(self) -> list[int]:
        """The positions of the parameters that do not train, and of all else within a `Frozen`."""
        return [n for n, flag in enumerate(self._flags()) if not flag] + self._within_frozen

    def assign(self, arrays: Sequence[Array]) -> None:
        if len(arrays) != len(self):
            raise ConfigError(_OTHER_SHAPES)
        self.assign_some(dict(enumerate(arrays)))

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def assign_some(self, arrays: dict[int, Array]) -> None:
        for position, array in arrays.items():
            tensor = self.at(position)
            value = from_array(array, tensor.dtype)
            if tensor.shape == value.shape:
                tensor.copy_(value)
            elif position < len(self.parameters):
                raise ConfigError(_OTHER_SHAPES)
            else:
                module, name = self._places[position - len(self.parameters)]
                setattr(module, name, value.to(tensor.device))

    def require_as_built(self) -> None:
        """Refuses a model with a layer or a weight that another worker's build lacks.

        Layers may be moved or taken out, as when an adapter is merged and unloaded.
        """
        same = all(module in self._numbers for module in list(self._all.modules())[1:])
        same &= self._describe_parameters() == self._parameters_as_built
        if not same or self._buffer_places() != self._buffers:
            raise ConfigError(
                "The model's layers, parameters or buffers were added to or replaced, or given "
                "another type, after it was built, and that cannot move to another worker. Make "
                "them all in the builder."
            )

    def changed_flags(self) -> dict[int, bool]:
        """`requires_grad` of each parameter that has been frozen or thawed since it was built."""
        return {n: flag for n, flag in enumerate(self._flags()) if flag != self._as_built[n]}

    def set_flags(self, changed: dict[int, bool]) -> None:
        for number, parameter in enumerate(self.parameters):
            parameter.requires_grad = changed.get(number, self._as_built[number])

    def attributes(
        self, kinds: tuple[type, ...] = (*_SCALARS, torch.Tensor)
    ) -> list[dict[str, Any]]:
        """Each module's plain attributes, such as `training`, a dropout's `p` or a counter."""
        among_tensors = set(self._plain)
        return [
            {
                name: value.detach() if isinstance(value, torch.Tensor) else value
                for name, value in vars(module).items()
                if isinstance(value, kinds)
                and name not in _STAYING
                and (module, name) not in among_tensors
            }
            for module in self.modules
        ]

    def changes(self) -> Changes:
        found = []
        for number, module in enumerate(self.modules):
            known = self._settings_as_built[number].items()
            if own := {k: v for k, v in self._settings(module).items() if (k, v) not in known}:
                found.append((number, own))
        return found

    def apply(self, changes: Changes) -> None:
        """Makes these changes. Any other list, and any other layer, is as it was built."""
        changed = dict(changes)
        for number, module in enumerate(self.modules):
            built, now = self._settings_as_built[number], self._settings(module)
            settings = {k: v for k, v in built.items() if k in now and isinstance(v, list)}
            settings |= changed.get(number, {})
            settings.pop(internals.CAPTURING_FLAG, None)  # which formats 1 and 2 stored
            layers = {name: self.modules[n] for name, n in settings.pop(_LAYERS)}
            internals.set_layers(module, layers)
            for name, value in settings.items():
                own = vars(module).get(name)
                if isinstance(own, list) and isinstance(value, list):
                    own[:] = value  # other objects may hold it too
                else:
                    vars(module)[name] = copy.copy(value)

    def set_attributes(self, attributes: list[dict[str, Any]]) -> None:
        for module, own in zip(self.modules, attributes, strict=True):
            vars(module).update({k: v for k, v in own.items() if k not in _STAYING})

    def late_tensors(self) -> dict[str, Any]:
        """The tensors that became attributes after the build, as "<module's number>.<name>"."""
        return {
            f"{number}.{name}": tensor
            for number, own in enumerate(self.attributes((torch.Tensor,)))
            for name, tensor in own.items()
            if tensor.layout == torch.strided
        }

    def set_late_tensors(self, tensors: dict[str, Any]) -> None:
        for key, tensor in tensors.items():
            number, _, name = key.partition(".")
            vars(self.modules[int(number)])[name] = tensor.to(device())

    def _settings(self, module: Any) -> dict[str, Any]:
        """A copy of the module's scalars and lists of scalars, and the numbers of its layers."""
        layers = internals.layers_of(module).items()
        found: dict[str, Any] = {_LAYERS: [[name, self._numbers[each]] for name, each in layers]}
        for name, value in vars(module).items():
            if name in _STAYING or name in _MODES:
                continue
            if isinstance(value, _SCALARS):
                found[name] = _plain_value(value)
            elif type(value) is list and all(type(item) in _SCALARS for item in value):
                found[name] = value.copy()
        return found

    def _describe_parameters(self) -> list[list[tuple[Any, ...]]]:
        return [
            [(id(each), each.dtype) for each in module.parameters(recurse=False)]
            for module in self.modules
        ]

    def _flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.parameters]

    def _buffer_places(self) -> list[tuple[Any, str]]:
        return [(m, name) for m in self.modules for name, _ in m.named_buffers(recurse=False)]


def _plain_value(value: Any) -> Any:
    """As JSON can hold it."""
    return value.item() if isinstance(value, np.generic) else value
