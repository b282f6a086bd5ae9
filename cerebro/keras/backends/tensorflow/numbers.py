"""A `Number` as TensorFlow sees it: a float, which converts to an element of a variable."""

from typing import Any

import tensorflow as tf

from cerebro.keras.backends.numbers import Number
from cerebro.keras.backends.tensorflow import internals


class Inputs:
    """Reads a step's inputs from `variable`, for the trace that is under way."""

    def __init__(self, variable: Any) -> None:
        self._variable, self._graph = variable, tf.compat.v1.get_default_graph()
        self._tensors: dict[tuple[int, Any], Any] = {}

    def read(self, number: Number, dtype: Any) -> Any:
        """Makes a number's tensor. In a user's `tf.function`, which is cached, it is a constant."""
        graph = tf.compat.v1.get_default_graph()
        is_within = not tf.executing_eagerly() and internals.leave_branches(graph) is self._graph
        place = number.claim_input() if is_within and dtype.is_floating else None
        if place is None:
            return tf.convert_to_tensor(number.reveal(), dtype)
        tensors = self._tensors if graph is self._graph else {}
        if (place, dtype) not in tensors:
            tensors[place, dtype] = tf.cast(self._variable.value()[place], dtype)
        return tensors[place, dtype]


class GraphNumber(Number):
    """Passes `isinstance(x, float)`, by which Keras chooses the type of a result."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    @property
    def dtype(self) -> Any:
        return float if self.kind is float else self.kind().dtype

    def meet(self, tensor: Any) -> Any:
        if isinstance(tensor, tf.Tensor | tf.Variable):
            return self.source.read(self, tensor.dtype)
        return self.reveal()


def _convert(number: GraphNumber, dtype: Any = None, name: Any = None, as_ref: Any = None) -> Any:
    own = tf.float32 if number.kind is float else number.kind
    return number.source.read(number, tf.as_dtype(dtype or own))


tf.register_tensor_conversion_function(GraphNumber, _convert)
