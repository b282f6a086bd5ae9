"""A Sequential or Functional model as one list of calls, with its nested models laid open."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras

from cerebro.keras import internals
from cerebro.models.signature import Signature, fill


@dataclass(frozen=True)
class Ref:
    """One of the flattened outputs of the call that has this number."""

    call: int
    output: int = 0


@dataclass(frozen=True)
class LayerCall:
    """One call of a layer or an operation, whose arguments hold a `Ref` for each tensor.

    With no `operation`, it stands for one of the model's input wires.
    """

    operation: Any = None
    args: tuple[Any, ...] = ()
    kwargs: Any = None

    @cached_property
    def sources(self) -> list[Ref]:
        return [x for x in keras.tree.flatten((self.args, self.kwargs)) if isinstance(x, Ref)]

    @property
    def weights(self) -> list[Any]:
        return list(getattr(self.operation, "weights", ()))

    def arguments(self, look_up: Callable[[Ref], Any]) -> Any:
        def filled(leaf: Any) -> Any:
            return look_up(leaf) if isinstance(leaf, Ref) else leaf

        return keras.tree.map_structure(filled, (self.args, self.kwargs))

    def run(self, look_up: Callable[[Ref], Any]) -> list[Any]:
        args, kwargs = self.arguments(look_up)
        return list(keras.tree.flatten(self.operation(*args, **kwargs)))


@dataclass(frozen=True)
class Conversion:
    """What a model does to one of its inputs before its layers get it.

    `autocast` is the type to which it first casts real numbers, if it does.
    """

    dtype: str
    autocast: str | None

    def __call__(self, tensor: Any) -> Any:
        mask, converted = internals.get_mask(tensor), keras.ops.convert_to_tensor(tensor)
        if self.autocast and keras.backend.is_float_dtype(converted.dtype):
            converted = keras.ops.cast(converted, self.autocast)
        return internals.attach_mask(keras.ops.convert_to_tensor(converted, self.dtype), mask)


class Graph:
    """The model's calls, in the order in which Keras makes them. The first are its input wires.

    Attributes:
        outputs: The model's, nested as it returns them.
    """

    def __init__(self, model: Any, signature: Signature) -> None:
        self.model, self.wires = model, signature.input_wires
        self.calls = [LayerCall() for _ in self.wires]
        inputs = fill(signature.inputs, [Ref(number) for number in range(len(self.wires))])
        self.outputs = self._open(model, keras.tree.flatten(inputs), {})

    def list_needed(self, targets: Iterable[int], at_hand: Callable[[int], bool]) -> list[int]:
        """The targets and the calls that they need, in order, but for what is `at_hand`."""
        needed, found = set(targets), []
        for number in reversed(range(len(self.calls))):
            if number in needed and not at_hand(number):
                found.append(number)
                needed.update(source.call for source in self.calls[number].sources)
        return found[::-1]

    def _open(self, model: Any, inputs: list[Ref], options: dict[str, Any]) -> Any:
        """Adds a model's calls, and returns its outputs. Its layers are given the `options`."""
        functional, refs = internals.get_graph(model), dict[int, Ref]()
        for declared, source in zip(functional.inputs, inputs, strict=True):
            refs[id(declared)] = Ref(len(self.calls))
            conversion = Conversion(declared.dtype, internals.autocast_dtype(model))
            self.calls.append(LayerCall(conversion, (source,), {}))
        for node in internals.list_nodes(functional):
            operation, (args, kwargs) = node.operation, node.arguments.fill_in(refs)
            kwargs = options | kwargs if isinstance(operation, keras.Layer) else kwargs
            if self._can_open(node):
                given = {name: value for name, value in kwargs.items() if name == "training"}
                outputs = keras.tree.flatten(self._open(operation, keras.tree.flatten(args), given))
            else:
                outputs = [Ref(len(self.calls), n) for n in range(len(node.outputs))]
                self.calls.append(LayerCall(operation, tuple(args), kwargs))
            refs.update(zip(map(id, node.outputs), outputs, strict=True))
        return internals.nest_outputs(functional, [refs[id(x)] for x in functional.outputs])

    def _can_open(self, node: Any) -> bool:
        """Whether a node calls a model that does nothing but convert its inputs and call layers."""
        model, args, kwargs = node.operation, node.arguments.args, node.arguments.kwargs
        if not has_graph(model) or len(args) != 1 or kwargs.keys() - {"training"}:
            return False
        if model.activity_regularizer or model.dtype_policy.name != self.model.dtype_policy.name:
            return False
        functional = internals.get_graph(model)
        if kwargs and any(
            "training" in n.arguments.kwargs for n in internals.list_nodes(functional)
        ):
            return False
        return _ranks(args[0]) == _ranks(functional.input)


def has_graph(model: Any) -> bool:
    """Whether the model is a graph of layers, which it calls in Keras's own way."""
    return internals.get_graph(model) is not None and internals.has_own(model, "call", "__call__")


def _ranks(tensors: Any) -> list[tuple[list[str], int | None]]:
    """Each tensor's keys, if it is in a dict, and its rank."""
    return [
        ([key for key in path if isinstance(key, str)], getattr(tensor, "ndim", None))
        for path, tensor in keras.tree.flatten_with_path(tensors)
    ]
