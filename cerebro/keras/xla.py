"""Where TensorFlow's loops of steps are compiled by XLA without `jit_compile=True`.

The rules come from measurements, in docs/developing/benchmarks.md. They read no clock, no count of
workers and no limit that a later run may raise, since XLA rounds in its own way, and a resumed or
replayed trial must round as it first did.
"""

import math
from typing import Any

import keras
from keras import layers

from cerebro.keras import internals
from cerebro.keras.estimator import Estimator
from cerebro.keras.hooks.callbacks import hears_batches
from cerebro.layout import Layout

_LEAST_STEPS = 300  # in a partition; with fewer, compiling takes longer than it saves
_LEAST_SHAPE_STEPS = 7_500  # on a partition, over the search: 0.22 ms each repay 1.6 s of compiling
_LEAST_VALIDATION_STEPS = 30  # in a partition; that step compiles sooner
_MOST_WEIGHTS = 500_000  # with more, a step's time is that of its matrix products
_MOST_PRODUCTS = 32_000_000  # likewise, of weights and rows in a batch
_GAINING = (
    *(keras.Model, layers.InputLayer, layers.Dense, layers.Dropout, layers.GaussianNoise),
    *(layers.Activation, layers.ReLU, layers.LeakyReLU, layers.PReLU, layers.ELU, layers.Softmax),
    *(layers.BatchNormalization, layers.LayerNormalization, layers.Normalization, layers.Rescaling),
    *(layers.Flatten, layers.Reshape, layers.Concatenate, layers.Add, layers.Multiply),
)
_ALSO_GAINING = (
    *(layers.Lambda, layers.Identity, layers.Subtract, layers.Average, layers.Maximum, layers.Dot),
    *(layers.RMSNormalization, layers.UnitNormalization, layers.ActivityRegularization),
)


def xla_pays(model: Any, layout: Layout, batch_size: int) -> bool:
    """Whether a model of Keras's own parts takes many small steps: the rule of "auto"."""
    is_long = is_dense(model) and _count_steps(layout, batch_size) >= _LEAST_STEPS
    return is_long and model.count_params() <= _MOST_WEIGHTS


def is_dense(model: Any) -> bool:
    """Whether a model has only Keras's own dense layers, and the simple ones that go between."""
    kinds = map(type, internals.all_layers(model))
    return all(issubclass(kind, _GAINING) and internals.is_keras_own(kind) for kind in kinds)


def may_gain(estimator: Estimator, layout: Layout, epochs: float, is_cut: bool) -> bool:
    """Whether a trial's steps are small, and enough to repay each partition's worker for compiling.

    `epochs` are those of all models of its shape. If it `is_cut`, its frozen layers do not count.
    """
    model, size = estimator.model, estimator.batch_size
    weights = sum(math.prod(w.shape) for w in model.weights if w.trainable or not is_cut)
    is_small = weights <= min(_MOST_WEIGHTS, _MOST_PRODUCTS / size)
    steps = _count_steps(layout, size)
    is_long = steps >= _LEAST_STEPS and steps * epochs >= _LEAST_SHAPE_STEPS
    return is_small and is_long and not estimator.data_parallel


def validates_long(layout: Layout, batch_size: int) -> bool:
    """Whether a trial that trains with XLA gains by validating with it too."""
    return (
        layout.val.batches(batch_size) >= _LEAST_VALIDATION_STEPS * len(layout.val.partitions) > 0
    )


def find_obstacle(estimator: Estimator, batch: Any, is_cut: bool) -> str | None:
    """Says what keeps a trial from XLA, as far as that is known before its step is traced."""
    if estimator.transformation_fn or estimator.augment_fn:
        return "XLA cannot compile its loop over a tf.data.Dataset"
    if hears_batches(estimator):
        return "a callback runs between its batches, so XLA cannot compile its loop"
    if any(None in tuple(spec.shape[1:]) for spec in keras.tree.flatten(batch) if spec):
        return "its batches differ in shape, and XLA would compile each anew"
    for layer in internals.all_layers(estimator.model):
        if is_cut and not layer.trainable:
            continue
        is_known = internals.is_keras_own(type(layer))
        if is_known and not isinstance(layer, _GAINING + _ALSO_GAINING):
            return f"XLA does not suit its {type(layer).__name__} layer"
        if layer.compute_dtype in ("float16", "bfloat16"):
            return f"XLA does not suit {layer.compute_dtype} on a CPU"
    return None


def _count_steps(layout: Layout, batch_size: int) -> float:
    """Counts an epoch's steps in the average partition."""
    return layout.train.batches(batch_size) / len(layout.train.partitions)
