"""Keras on TensorFlow, whose variables live outside its graphs and are updated in place."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.wiring import Wire
from cerebro.keras.backends.base import KerasBackend
from cerebro.keras.backends.loops import Loop, ModelStep
from cerebro.keras.backends.tensorflow import graphs, internals
from cerebro.keras.backends.tensorflow.loop import GraphLoop
from cerebro.keras.backends.tensorflow.transformation import Transformation
from cerebro.models.signature import Signature
from cerebro.usercode.surroundings import Setting


class TensorFlowBackend(KerasBackend):
    """The `KerasBackend` for TensorFlow."""

    name = "tensorflow"
    python_call = "tf.py_function"
    variable_types = (tf.Variable,)
    shared_types = (tf.data.Dataset, tf.types.experimental.PolymorphicFunction)

    def contained(self) -> AbstractContextManager[None]:
        return internals.keeping_seed()

    def global_settings(self) -> dict[str, Setting]:
        config = tf.config.experimental
        tf32 = config.tensor_float_32_execution_enabled, config.enable_tensor_float_32_execution
        return {"tf32": Setting(*tf32)}

    def jit_compile(self, asked: bool) -> bool | str:
        return asked

    def find_gpu_fault(self) -> str | None:
        if tf.config.list_physical_devices("GPU"):
            return None
        return 'TensorFlow finds no GPU. Install CUDA for it: pip install "tensorflow[and-cuda]".'

    def may_choose_xla(self) -> bool:
        return not tf.config.get_visible_devices("GPU")

    def transformation(
        self, function: Callable[[Any], Any], signature: Signature
    ) -> Transformation:
        return Transformation(function, signature)

    def read(self, variables: Sequence[Any]) -> list[Array]:
        """Reads by the operation itself, since a variable's methods take several times as long."""
        read = tf.raw_ops.ReadVariableOp
        return [np.asarray(read(resource=v.handle, dtype=v.dtype).numpy()) for v in variables]

    def assign(self, variable: Any, value: Array) -> None:
        bfloat = variable.dtype.name == "bfloat16"
        value = value.view(variable.dtype.as_numpy_dtype) if bfloat else value
        tensor = tf.constant(value, variable.dtype)
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tensor)

    def get_tensor(self, variable: Any) -> Any:
        return variable.value()

    def use_tensor(self, variable: Any, tensor: Any) -> None:
        variable.assign(tensor, read_value=False)

    def peek(self, tensor: Any) -> Array:
        return np.asarray(internals.view_tensor(tensor))

    def same_values(self, one: Any, other: Any) -> bool:
        if "CPU" not in one.device:
            return bool(tf.reduce_all(one == other))
        arrays = self.peek(one), self.peek(other)
        return arrays[0].ctypes.data == arrays[1].ctypes.data

    def digest_program(
        self, function: Callable[[Any, Any], Any], weights: Sequence[Any], wires: Sequence[Wire]
    ) -> bytes | None:
        specs = [tf.TensorSpec(w.shape, w.dtype) for w in weights], [*map(self.batch_spec, wires)]
        traced = tf.function(function).get_concrete_function(*specs)
        stateful = any(each.op_def.is_stateful for each in traced.graph.get_operations())
        if stateful or not all(map(internals.is_eager_tensor, traced.captured_inputs)):
            return None
        program = hashlib.sha256(traced.graph.as_graph_def().SerializeToString(deterministic=True))
        for tensor in traced.captured_inputs:
            program.update(tf.io.serialize_tensor(tensor).numpy())
        return program.digest()

    def item_size(self, variable: Any) -> int:
        return int(variable.dtype.size)

    def words_for(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, tf.TensorShape | tf.DType | tf.TensorSpec):
            return (value,)
        if isinstance(value, tf.Variable):
            return "variable", value.shape, value.dtype, value.trainable, value.device
        if isinstance(value, tf.distribute.Strategy) and value is tf.distribute.get_strategy():
            return ("strategy",)
        return None

    def is_tensor(self, value: Any) -> bool:
        return internals.is_eager_tensor(value)

    def batch_spec(self, wire: Wire) -> Any:
        return tf.TensorSpec((None, *wire.shape), wire.dtype)

    def tensors(self, arrays: Sequence[Array], wires: Sequence[Wire]) -> list[Any]:
        return graphs.tensors(arrays, wires)

    def take(self, rows: Any, indices: Array) -> Any:
        return graphs.take(rows, indices)

    def builds_before_tracing(self, model: Any) -> bool:
        """True for Keras's own step, which `tf.function` would otherwise trace twice.

        A user's step may never use `call`.
        """
        return type(model).train_step is keras.Model.train_step

    def loop(self, step: ModelStep) -> Loop:
        return GraphLoop(step)

    def traced(self, function: Callable[..., Any]) -> Callable[..., Any]:
        graph: Callable[..., Any] = tf.function(function, reduce_retracing=True)
        return graph

    def respond(self, model: Any, inputs: Any) -> Any:
        return model.predict_step((keras.tree.map_structure(tf.convert_to_tensor, inputs),))

    def predicting(self, model: Any) -> Callable[[Any], list[Array]]:
        step = tf.function(lambda x: model.predict_step((x,)), reduce_retracing=True)

        def predict(inputs: Any) -> list[Array]:
            outputs = step(keras.tree.map_structure(tf.constant, inputs))
            return [output.numpy() for output in keras.tree.flatten(outputs)]

        return predict

    def in_tensorflow(self, model: Any, signature: Signature) -> Callable[[Any], Any]:
        step: Callable[[Any], Any] = tf.function(lambda x: model.predict_step((x,)))
        return step


BACKEND = TensorFlowBackend()
