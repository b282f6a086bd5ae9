"""An object's state, in a form that is equal in every process that makes the object alike.

In general that is what pickling it would carry. The special cases leave out what differs by chance,
such as padding, automatic names and the layout of memory.
"""

import hashlib
import inspect
import json
import random
import re
import threading
import weakref
from collections.abc import Collection, Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np

from cerebro.usercode.arrow_datasets import is_arrow_dataset, read_dataset_state

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_SHARED_GENERATORS = (random.random.__self__, np.random.random.__self__)  # type: ignore[attr-defined]


def read_settled_state(value: Any, own_attributes: Collection[str] | None) -> Any:
    """`_read_state`, less what merely calling the object, or making it elsewhere, changes."""
    if type(value).__module__ == "tokenizers" and hasattr(value, "to_str"):
        return json.dumps(json.loads(value.to_str()) | {"padding": None, "truncation": None})
    if is_arrow_dataset(value):
        return read_dataset_state(value)
    state = _read_state(value, own_attributes)
    if isinstance(getattr(value, "__dict__", {}).get("deprecation_warnings"), dict):
        del state[2]["deprecation_warnings"]  # those that a tokenizer has given
    if "_original_object_hash" in getattr(value, "__dict__", ()):
        del state[2]["_original_object_hash"]  # a GenerationConfig's, which each process salts
    return state


def _read_state(value: Any, own_attributes: Collection[str] | None) -> Any:
    """What tells an object from others of its type.

    `own_attributes` is None unless the user's code defines the class, or derives it.
    """
    kind = type(value)
    libraries = {base.__module__.partition(".")[0] for base in kind.__mro__}
    # Workers seed the shared generators, which `from random import shuffle` brings along.
    if isinstance(value, _LOCKS) or any(value is shared for shared in _SHARED_GENERATORS):
        return None
    if kind.__module__.startswith("cerebro.storage."):  # its credentials may be renewed
        return repr(value)
    if isinstance(value, weakref.ref):
        return value()
    if own_attributes is None and inspect.getattr_static(value, "__wrapped__", None) is not None:
        return value.__wrapped__  # staticmethod, functools.cache, tf.function, jax.jit
    if isinstance(value, np.ndarray | np.generic):
        return _read_array(value)
    if "pandas" in libraries and kind.__name__ == "DataFrame":
        return [value.columns, value.index, [column.array for _, column in value.items()]]
    if "pyarrow" in libraries and kind.__name__ == "Expression" and "..." not in str(value):
        return str(value)
    if hasattr(kind, "__array__") and (hasattr(kind, "__dlpack__") or hasattr(kind, "numpy")):
        with suppress(Exception):  # a tensor that NumPy cannot hold
            return _read_array(np.asarray(value))
    if "keras" in libraries and hasattr(kind, "get_config"):
        return _read_keras_object(value, own_attributes or ())
    return _read_pickled_state(value)


def _read_pickled_state(value: Any) -> Any:
    reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # the name of something that its library defines
        return reduced
    rebuild, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    if type(state) is dict and all(type(key) is str for key in state):
        stamps = ["_sklearn_version", "transformers_version", "peft_version", "_stop_words_id"]
        stamps += ["discovered_names"]  # from_keras_tuner's, which follow from the model's code
        state = {key: state[key] for key in sorted(state) if key not in stamps}
    return [rebuild, arguments, state, list(items or ()), list(pairs or ())]


def _read_array(array: Any) -> Any:
    if isinstance(array, np.ma.MaskedArray):
        return [array.filled(), np.ma.getmaskarray(array)]
    if array.dtype.names:  # between its fields lie bytes that nothing has set
        return {name: array[name] for name in array.dtype.names}
    if array.dtype.hasobject:
        return [array.shape, array.tolist()]
    return [array.shape, str(array.dtype), hashlib.sha256(array.tobytes()).digest()]


def _read_keras_object(value: Any, own_attributes: Collection[str]) -> Any:
    """The state of a layer, a model or another of Keras's objects.

    Its config names functions and classes, so the objects that hold their code go with it.
    """
    config = None
    with suppress(NotImplementedError):  # a subclass need not have one
        config = value.get_config()
    attributes = {
        name: each
        for name, each in getattr(value, "__dict__", {}).items()
        if (name in own_attributes and name != "name")
        or (isinstance(each, FunctionType) and name in ("activation", "fn", "function", "_fn"))
    }
    compiled = None
    if getattr(value, "compiled", False):
        compiled = [_renumber_names(value.get_compile_config()), value.optimizer, value.loss]
    variables = getattr(value, "weights", None if compiled else getattr(value, "variables", None))
    words = value.get_vocabulary() if hasattr(value, "get_vocabulary") else None  # once adapted
    return [
        _renumber_names(config),
        attributes,
        compiled,
        variables,
        getattr(value, "layers", None),
        words,
    ]


def _renumber_names(config: Any) -> Any:
    """`config` with "dense_7" as, say, "dense 2": automatic names depend on what came before."""
    names = dict.fromkeys(_find_names(config))
    numbered = {name: re.sub(r"(_\d+)?$", "", name) + f" {n}" for n, name in enumerate(names)}

    def renumber(part: Any) -> Any:
        if isinstance(part, dict):
            if part.get("class_name") == "__lambda__":  # its code, with a file and line numbers
                return None
            skipped = ("shared_object_id", "module")
            return {key: renumber(each) for key, each in part.items() if key not in skipped}
        if isinstance(part, list | tuple):
            return [renumber(each) for each in part]
        return numbered.get(part, part) if isinstance(part, str) else part

    return renumber(config)


def _find_names(config: Any) -> Iterator[str]:
    if isinstance(config, dict):
        if isinstance(name := config.get("name"), str):
            yield name
        config = list(config.values())
    for part in config if isinstance(config, list | tuple) else ():
        yield from _find_names(part)
