"""The state that lies in a trial's modules: its model's and its loss's."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.torch.estimator import Estimator
from cerebro.torch.tensors import device, from_array, to_array

_SCALARS = (bool, int, float, str, type(None), np.generic)
_TORCHS_OWN = vars(torch.nn.Module()).keys() - {"training"}
_MODES = ("training", "stop_training")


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
        self._as_built = self._flags()
        self._scalars_as_built = self.attributes(_SCALARS)

    def tensors(self) -> list[Any]:
        """A module may assign a new tensor to a buffer, so those are looked up each time."""
        others = [getattr(module, name, None) for module, name in self._buffers + self._plain]
        if not all(isinstance(each, torch.Tensor) for each in others):
            raise ConfigError("A tensor that the model was built with must stay a tensor.")
        return [*self.parameters, *others]

    def read(self) -> list[Array]:
        return [to_array(tensor) for tensor in self.tensors()]

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def assign(self, arrays: Sequence[Array]) -> None:
        tensors, count = self.tensors(), len(self.parameters)
        shapes = [tuple(parameter.shape) for parameter in self.parameters]
        if len(arrays) != len(tensors) or shapes != [array.shape for array in arrays[:count]]:
            raise ConfigError("The builder now makes a model whose weights have other shapes.")
        for number, (tensor, array) in enumerate(zip(tensors, arrays, strict=True)):
            value = from_array(array, tensor.dtype)
            if tensor.shape == value.shape:
                tensor.copy_(value)
            else:
                module, name = (self._buffers + self._plain)[number - count]
                setattr(module, name, value.to(tensor.device))

    def require_as_built(self) -> None:
        """Refuses a model with other layers or parameters than another worker's build has."""
        same = list(map(id, self._all.parameters())) == list(map(id, self.parameters))
        same &= list(self._all.modules())[1:] == self.modules
        if not same or self._buffer_places() != self._buffers:
            raise ConfigError(
                "The model's layers, parameters or buffers were added to or replaced after it was "
                "built, and that cannot move to another worker. Make them all in the builder."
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
                and name not in _TORCHS_OWN
                and (module, name) not in among_tensors
            }
            for module in self.modules
        ]

    def changed_scalars(self) -> list[tuple[int, dict[str, Any]]]:
        """The plain attributes that training has set, each with its module's number."""
        found = []
        for number, now in enumerate(self.attributes(_SCALARS)):
            known = self._scalars_as_built[number].items()
            if own := {k: v for k, v in now.items() if (k, v) not in known and k not in _MODES}:
                found.append((number, {k: _plain_value(v) for k, v in own.items()}))
        return found

    def set_scalars(self, changed: Iterable[tuple[int, dict[str, Any]]]) -> None:
        for number, own in changed:
            vars(self.modules[number]).update(own)

    def set_attributes(self, attributes: list[dict[str, Any]]) -> None:
        for module, own in zip(self.modules, attributes, strict=True):
            vars(module).update(own)

    def _flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.parameters]

    def _buffer_places(self) -> list[tuple[Any, str]]:
        return [(m, name) for m in self.modules for name, _ in m.named_buffers(recurse=False)]


def _plain_value(value: Any) -> Any:
    """As JSON can hold it."""
    return value.item() if isinstance(value, np.generic) else value
