"""A model's own `predict_step`, with the state that it takes and gives on JAX."""

from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.keras.backends.jax import internals
from cerebro.keras.internals import is_fully_built


def respond(model: Any, inputs: Any) -> Any:
    inputs = jax.device_put(inputs)
    with internals.hiding_tensorflow():
        if not is_fully_built(model):
            model(inputs)
        return _stateful(model, model.predict_step)(inputs)


def predicting(model: Any) -> Callable[[Any], list[Array]]:
    """A compiled function from a batch of inputs to the flat outputs.

    A batch is filled up to a power of two with its last row, so few lengths are compiled.
    """
    step = _stateful(model, jax.jit(lambda state, data: model.predict_step(state, data)))
    longest = 0

    def predict(inputs: Any) -> list[Array]:
        nonlocal longest
        rows = len(jax.tree.leaves(inputs)[0])
        longest = max(longest, rows)
        indices = np.arange(min(longest, 1 << (rows - 1).bit_length())).clip(max=rows - 1)
        with internals.hiding_tensorflow():
            outputs = step(jax.tree.map(lambda array: array.take(indices, axis=0), inputs))
        return [np.asarray(output)[:rows] for output in keras.tree.flatten(outputs)]

    return predict


def _stateful(model: Any, step: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
    """`step` as a function of the inputs. It keeps any seed or recurrent state that it moves."""
    groups = model.trainable_variables, model.non_trainable_variables

    def run(inputs: Any) -> Any:
        state = tuple([variable.value for variable in group] for group in groups)
        outputs, moved = step(state, (inputs,))
        for variable, value in zip(groups[1], moved, strict=True):
            internals.set_array(variable, value)
        return outputs

    return run
