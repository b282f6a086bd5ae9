"""The state that lies in a trial's modules: its model's and its loss's."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.torch.estimator import Estimator
from cerebro.torch.frozen.module import Frozen
from cerebro.torch.tensors import device, from_array

_SCALARS = (bool, int, float, str, type(None), np.generic)
_TORCHS_OWN = vars(torch.nn.Module()).keys() - {"training"}
_OTHER_SHAPES = "The builder now makes a model whose weights have other shapes."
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
        self._places = self._buffers + self._plain
        inside = {m for part in self.modules if isinstance(part, Frozen) for m in part.modules()}
        places = enumerate(self._places, len(self.parameters))
        self._within_frozen = [position for position, (module, _) in places if module in inside]
        self._as_built = self._flags()
        self._scalars_as_built = self.attributes(_SCALARS)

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

    @contextmanager
    def dropping_new_tensors(self) -> Iterator[None]:
        """Afterwards deletes each tensor that a module has set as a new attribute."""
        before = [set(vars(module)) for module in self.modules]
        yield
        for module, names in zip(self.modules, before, strict=True):
            own = vars(module)
            for name in [n for n in own.keys() - names if isinstance(own[n], torch.Tensor)]:
                del own[name]

    def _flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.parameters]

    def _buffer_places(self) -> list[tuple[Any, str]]:
        return [(m, name) for m in self.modules for name, _ in m.named_buffers(recurse=False)]


def _plain_value(value: Any) -> Any:
    """As JSON can hold it."""
    return value.item() if isinstance(value, np.generic) else value
