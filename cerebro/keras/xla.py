"""Where `jit_compile="auto"` uses XLA.

The rule comes from measurements, which docs/performance.md gives. It reads no clock, since XLA
rounds in its own way, and a resumed or replayed trial must round as it first did.
"""

from typing import Any

import keras
from keras import layers

from cerebro.keras import internals
from cerebro.layout import Layout

_LEAST_STEPS = 300  # in a partition; with fewer, compiling takes longer than it saves
_MOST_WEIGHTS = 500_000  # with more, a step's time is that of its matrix products
_GAINING = (
    *(keras.Model, layers.InputLayer, layers.Dense, layers.Dropout, layers.GaussianNoise),
    *(layers.Activation, layers.ReLU, layers.LeakyReLU, layers.PReLU, layers.ELU, layers.Softmax),
    *(layers.BatchNormalization, layers.LayerNormalization, layers.Normalization, layers.Rescaling),
    *(layers.Flatten, layers.Reshape, layers.Concatenate, layers.Add, layers.Multiply),
)


def xla_pays(model: Any, layout: Layout, batch_size: int) -> bool:
    """Whether a model of Keras's own parts takes many small steps, which XLA fuses."""
    steps = layout.train.batches(batch_size) / len(layout.train.partitions)
    dense = all(isinstance(layer, _GAINING) for layer in internals.all_layers(model))
    return dense and steps >= _LEAST_STEPS and model.count_params() <= _MOST_WEIGHTS
