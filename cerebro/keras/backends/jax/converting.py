"""A model on JAX as TensorFlow's operations, for a SavedModel."""

from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np
import tensorflow as tf
from jax.experimental import jax2tf

from cerebro.checks import listed
from cerebro.data.tensors.wiring import Wire
from cerebro.models.signature import Signature, fill


def in_tensorflow(model: Any, signature: Signature) -> Callable[[Any], Any]:
    wires = signature.input_wires
    order = keras.tree.flatten(signature.inputs)
    groups = model.trainable_variables, model.non_trainable_variables
    state = tuple([tf.Variable(np.asarray(each.value)) for each in group] for group in groups)

    def step(values: Any, tensors: list[Any]) -> Any:
        outputs, _ = model.predict_step(values, (fill(signature.inputs, tensors),))
        return keras.tree.flatten(outputs)

    shapes = [f"rows, length{n}, ..." if w.stretches else "rows, ..." for n, w in enumerate(wires)]
    converted = jax2tf.convert(
        step,
        polymorphic_shapes=[None, shapes],
        with_gradient=False,
        native_serialization_platforms=("cpu", "cuda"),
    )

    def call(inputs: Any) -> Any:
        by_wire = dict(zip(order, keras.tree.flatten(inputs), strict=True))
        return converted(state, [_narrow(by_wire[n], wire) for n, wire in enumerate(wires)])

    return call


def _narrow(values: Any, wire: Wire) -> Any:
    """Casts to the type that JAX computes in. An integer that would wrap around is an error."""
    narrow = tf.cast(values, jax.dtypes.canonicalize_dtype(values.dtype.as_numpy_dtype))
    if values.dtype.is_integer and narrow.dtype != values.dtype:
        tf.raw_ops.Assert(
            condition=tf.reduce_all(tf.cast(narrow, values.dtype) == values),
            data=[f"A value in {listed(wire.columns)} is too large for {narrow.dtype.name}."],
        )
    return narrow
