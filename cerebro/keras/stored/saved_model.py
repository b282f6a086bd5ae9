"""An export as a TensorFlow SavedModel."""

import keyword
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from cerebro.checks import listed
from cerebro.data.tensors.decoding import Array
from cerebro.errors import CerebroError
from cerebro.keras import backends
from cerebro.keras.backends.tensorflow.internals import list_resources
from cerebro.keras.stored.loading import LoadedKeras
from cerebro.models.signature import fill
from cerebro.training.export.graph import Network, predict
from cerebro.training.export.interface import Interface, LoadedExport, gist, refusal
from cerebro.training.export.placing import describe_folder

_PYTHON_CALLS = {"EagerPyFunc", "PyFunc", "PyFuncStateless"}


def write(members: Sequence[LoadedKeras], interface: Interface, folder: Path) -> LoadedExport:
    """Writes the SavedModel, and loads it again."""
    networks, arguments = [*map(_make_network, members)], _name_arguments(interface)
    specs = [
        tf.TensorSpec((None, *f.shape), "string" if f.column.is_text else f.dtype, argument)
        for f, argument in zip(interface.features, arguments.values(), strict=True)
    ]

    def serve(*columns: Any) -> dict[str, Any]:
        return predict(
            _TensorFlowOps(), interface, networks, dict(zip(arguments, columns, strict=True))
        )

    culprit = "it or its transformation_fn" if members[0].signature.transformed else "it"
    try:
        function = tf.function(serve, autograph=False).get_concrete_function(*specs)
        if _calls_python(function):
            raise refusal(
                interface.trial,
                f"{culprit} calls Python, as tf.py_function and tf.numpy_function do, which a "
                "SavedModel cannot hold. Do that work with TensorFlow's operations.",
            )
        root = tf.Module()
        root.resources = list_resources(function)
        tf.saved_model.save(root, str(folder), {"serving_default": function})
        loaded = tf.saved_model.load(str(folder))
    except (CerebroError, OSError):
        raise
    except Exception as error:  # a user's layer may raise anything
        hint = " Try with KERAS_BACKEND=tensorflow." if backends.current().name == "jax" else ""
        raise refusal(
            interface.trial, f"TensorFlow cannot trace and save {culprit} ({gist(error)}).{hint}"
        ) from error
    description = interface.description()
    for name, argument in arguments.items():
        description["inputs"][name]["argument"] = argument
    describe_folder(folder, description)

    def call(columns: dict[str, Array]) -> dict[str, Array]:
        pairs = zip(arguments, specs, strict=True)
        given = {spec.name: tf.constant(columns[name], spec.dtype) for name, spec in pairs}
        found = loaded.signatures["serving_default"](**given)
        return {name: values.numpy() for name, values in found.items()}

    return call


def _make_network(member: LoadedKeras) -> Network:
    signature, transformation = member.signature, member.make_transformation()
    step = backends.current().in_tensorflow(member.native, signature)
    inputs = transformation.inputs_in_graph if transformation else partial(fill, signature.inputs)
    return lambda tensors: list(keras.tree.flatten(step(inputs(tensors))))


def _name_arguments(interface: Interface) -> dict[str, str]:
    """Gives each column a name in the signature, which suits both a tensor and a parameter.

    The names follow TensorFlow's own rule, so a call in Python may say "a b" for "a_b".
    """
    arguments = {}
    for name in (feature.name for feature in interface.features):
        argument = re.sub("[^A-Za-z0-9]", "_", name)
        argument = argument if argument[:1].isalpha() else f"arg_{argument}"
        reserved = keyword.iskeyword(argument) or argument == "self"
        arguments[name] = f"{argument}_" if reserved else argument
    counts = Counter(arguments.values())
    if alike := [name for name, argument in arguments.items() if counts[argument] > 1]:
        raise refusal(
            interface.trial,
            f"a signature's names have only ASCII letters, digits and _, so the columns "
            f"{listed(alike)} could not be told apart. Rename them before the search.",
        )
    if renamed := {name: argument for name, argument in arguments.items() if name != argument}:
        warnings.warn(
            f"A SavedModel's signature cannot spell {listed(renamed, 5)}, so it has "
            f"{listed(renamed.values(), 5)}.",
            stacklevel=1,
        )
    return arguments


def _calls_python(function: Any) -> bool:
    """Such a SavedModel would pass its check here, and fail in every other process."""
    graph = function.graph.as_graph_def()
    bodies = graph.node, *(inner.node_def for inner in graph.library.function)
    return any(node.op in _PYTHON_CALLS for body in bodies for node in body)


class _TensorFlowOps:
    """The `Ops` of TensorFlow."""

    cast = staticmethod(tf.cast)
    is_finite = staticmethod(tf.math.is_finite)
    reshape = staticmethod(tf.reshape)
    take = staticmethod(tf.gather)
    where = staticmethod(tf.where)

    def constant(self, values: Array) -> Any:
        return tf.constant(values, tf.string if values.dtype == object else None)

    def size(self, values: Any, axis: int) -> Any:
        return tf.shape(values)[axis]

    def side_by_side(self, parts: list[Any]) -> Any:
        return tf.concat(parts, 1)

    def stack(self, columns: list[Any]) -> Any:
        return tf.stack(columns, 1)

    def pad(self, values: Any, axis: int, length: int, cut: bool) -> Any:
        if cut:
            values = values[*[slice(None)] * axis, :length]
        lacking = tf.maximum(length - self.size(values, axis), 0)
        margins = [[0, lacking if n == axis else 0] for n in range(values.shape.rank)]
        return tf.pad(values, margins, constant_values=tf.zeros((), values.dtype))

    def after(self, values: Any, axis: int, length: int) -> Any:
        rest = values[*[slice(None)] * axis, length:]
        return rest if rest.dtype != tf.bool else tf.cast(rest, "int32")

    def hash_texts(self, values: Any) -> Any:
        return tf.strings.to_hash_bucket_fast(values, 2**63 - 1)

    def hash_constants(self, texts: Array) -> Any:
        with tf.init_scope():
            return self.hash_texts(self.constant(texts)).numpy()

    def search_sorted(self, ordered: Any, values: Any) -> Any:
        return tf.searchsorted(ordered, values)

    def name_classes(self, name: str, classes: Array, numbers: Any) -> dict[str, Any]:
        return {name: tf.gather(self.constant(classes), numbers)}

    def first_steps(self, values: Any, most: Any) -> Any:
        return values[:, :most]

    def argmax(self, values: Any) -> Any:
        return tf.argmax(values, -1)

    def any_in_row(self, marks: Any) -> Any:
        return tf.reduce_any(marks, list(range(1, marks.shape.rank)))

    def forbid(self, marks: Any, message: str) -> None:
        self.forbid_by_column(tf.reshape(marks, (-1, 1)), [message])

    def forbid_by_column(self, marks: Any, messages: list[str]) -> None:
        unescaped = [each.replace('"', "`") for each in messages]  # TensorFlow would print \"
        faulty = tf.reduce_any(marks, 0)
        message = tf.gather(unescaped, tf.argmax(tf.cast(faulty, "int32")))
        tf.raw_ops.Assert(condition=~tf.reduce_any(faulty), data=[message])
