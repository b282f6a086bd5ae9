"""Pickling Keras's objects as they are in memory, which takes their private parts.

Keras's own way goes through `get_config`, which leaves out settings, and a `Lambda`'s globals.
"""

import sys
from typing import Any

import keras
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.utils import backend_utils, tracking

from cerebro.models.pickling import ModelPickler

_EMPTIED = ("_inbound_nodes", "_outbound_nodes", "_losses")  # they lead to other models and rows
_DROPPED = ("build", "quantize", "token_counts", "token_document_counts")
_CLEARED = (
    *("_initializer", "_regularizer", "_constraint", "_auto_config"),
    *("_compile_config", "_compile_loss", "_compile_metrics"),
)
_CONTAINERS = ("ListWrapper", "_DictWrapper", "_TupleWrapper")  # TensorFlow's


class KerasPickler(ModelPickler):
    """Leaves out all that only builds, compiles or trains a model."""

    needs_source = True  # for TensorFlow's AutoGraph
    never_called = frozenset(
        {"build", "compile", "train_step", "test_step", "compute_loss", "compute_metrics"}
        | {"fit", "get_config", "from_config"}
    )

    def reducer_override(self, value: Any) -> Any:
        kind, tf = type(value), sys.modules.get("tensorflow")
        if isinstance(value, keras.optimizers.Optimizer):
            return type(None), ()
        if isinstance(value, KerasSaveable | keras.Variable):
            return object.__new__, (kind,), self.trim_attributes(value, _strip_state(value))
        if isinstance(value, backend_utils.DynamicBackend):
            return kind, ()
        if isinstance(value, tracking.Tracker):
            ids: dict[str, set[int]] = {name: set() for name in value.stored_ids}
            return object.__new__, (kind,), vars(value) | {"stored_ids": ids}
        if kind.__module__ == tracking.__name__ or kind.__name__ in _CONTAINERS:
            plain = next(each for each in (list, dict, set, tuple) if isinstance(value, each))
            return plain, (plain(value),)
        if tf and isinstance(value, tf.lookup.StaticHashTable):
            keys, values = (each.numpy() for each in value.export())
            order = keys.argsort()  # a table's own differs from one to the next
            return load_table, (keys[order], values[order], value.key_dtype, value._default_value)
        return super().reducer_override(value)


def load_table(keys: Any, values: Any, key_dtype: Any, default: Any) -> Any:
    """Saved pipelines and MLflow's models name this function."""
    import tensorflow as tf

    entries = tf.lookup.KeyValueTensorInitializer(keys, values, key_dtype, default.dtype)
    return tf.lookup.StaticHashTable(entries, default)


def _strip_state(holder: Any) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for name, value in vars(holder).items():
        if name in _EMPTIED:
            state[name] = []
        elif name.endswith(_CLEARED) or (name == "loss" and isinstance(holder, keras.Model)):
            state[name] = None
        elif name not in _DROPPED and not name.startswith("_self_"):  # TensorFlow's checkpoints
            state[name] = value
    return state
