"""The parameters and buffers of a trial's modules: its model's and its loss's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.torch import internals
from cerebro.torch.estimator import Estimator, list_optimizers
from cerebro.torch.frozen.module import Frozen
from cerebro.torch.state import placing
from cerebro.torch.tensors import device, from_array

_OTHER_SHAPES = "The builder now makes a model whose weights have other shapes."


class Weights:
    """Parameters and buffers by position, so tied and non-persistent ones need no special care.

    Those that the builder made come first, and keep their positions whatever becomes of the model.
    Making it moves the modules to the device.

    Attributes:
        modules: As they were built.
        parameters: Likewise.
        trained: The parameters that the modules or the optimizers had at the last `look_again`.
    """

    def __init__(self, estimator: Estimator) -> None:
        roots = [m for m in (estimator.model, estimator.loss) if isinstance(m, torch.nn.Module)]
        self._all, self._optimizers = torch.nn.ModuleList(roots), list_optimizers(estimator)
        placing.refuse_offloaded(self._all)
        if device().type != "cpu":
            placing.upload_frozen(self._all, device())
            placing.move_module(self._all, device())
            placing.move_parameters(self._optimizers, device())
        self.modules = list(self._all.modules())[1:]
        internals.forbid_repacking(self.modules)
        self.parameters = list(self._all.parameters())
        places = [
            (module, internals.get_buffer_table(module), name, buffer)
            for module in self.modules
            for name, buffer in module.named_buffers(recurse=False)
        ]
        # A tensor that the builder set as a plain attribute is a weight in all but name.
        places += [
            (module, vars(module), name, value)
            for module in self.modules
            for name, value in vars(module).items()
            if _is_strided(value)
        ]
        self._places = [place[1:] for place in places]
        inside = {m for part in self.modules if isinstance(part, Frozen) for m in part.modules()}
        numbered = enumerate(places, len(self.parameters))
        self._within_frozen = [position for position, place in numbered if place[0] in inside]
        self._flags = [parameter.requires_grad for parameter in self.parameters]
        self.look_again()

    def look_again(self) -> None:
        """Finds the weights that have been added since the build, such as a new layer's."""
        parameters, buffers = internals.list_weights(self._all)
        if not all(map(_is_strided, parameters + buffers)):
            raise ConfigError(
                "A sparse parameter or buffer cannot be stored. Make it dense, or keep it as a "
                "plain attribute of its module."
            )
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        self.trained = _drop_repeats(parameters + [p for group in groups for p in group["params"]])
        self._added: list[Any] = []
        known = set(map(id, self.tensors()))
        self._added = [
            each for each in _drop_repeats(parameters + buffers) if id(each) not in known
        ]

    def __len__(self) -> int:
        return len(self.parameters) + len(self._places) + len(self._added)

    def at(self, position: int) -> Any:
        """A module may assign a new tensor to a buffer, so those are looked up each time."""
        if position < len(self.parameters):
            return self.parameters[position]
        number = position - len(self.parameters)
        if number >= len(self._places):
            return self._added[number - len(self._places)]
        table, name, built = self._places[number]
        return table[name] if name in table and _is_strided(table[name]) else built

    def tensors(self) -> list[Any]:
        return [*self.parameters, *map(self.at, range(len(self.parameters), len(self)))]

    def frozen(self) -> list[int]:
        """The positions of the parameters that do not train, and of all else within a `Frozen`."""
        still = [n for n, parameter in enumerate(self.parameters) if not parameter.requires_grad]
        return still + self._within_frozen

    def describe(self) -> list[tuple[Any, ...]]:
        """Gives each weight's type and shape."""
        return [(tensor.dtype, tensor.shape) for tensor in self.tensors()]

    def has_other_flags(self) -> bool:
        """Whether a parameter has been frozen or thawed since it was built."""
        return self._flags != [parameter.requires_grad for parameter in self.parameters]

    @contextmanager
    def keeping_values(self) -> Iterator[None]:
        """Gives each weight its values back after the block, which may make it a new tensor."""
        before = [tensor.detach() for tensor in self.tensors()]
        yield
        self.look_again()
        for tensor, values in zip(self.tensors(), before, strict=True):
            if internals.storage_id(tensor) != internals.storage_id(values):
                tensor.data.copy_(values)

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
            elif isinstance(tensor, torch.nn.Parameter):
                raise ConfigError(_OTHER_SHAPES)
            else:
                tensor.data = value.to(tensor.device)


def _is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def _drop_repeats(tensors: list[Any]) -> list[Any]:
    return list({id(tensor): tensor for tensor in tensors}.values())
