"""Storing a finished trial's model, with a probe that proves a later load right."""

import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import keras
import numpy as np

from cerebro.data.feed import Feed
from cerebro.events import Hop
from cerebro.keras import card, engines, internals, variables
from cerebro.keras.signature import fill
from cerebro.keras.trainee import Trainee
from cerebro.storage.open_store import OpenStore

PROBE_ROWS = 4


def save(trainee: Trainee, feed: Feed, hop: Hop, store: OpenStore) -> dict[str, bytes]:
    """The files of the model's folder, by name."""
    files, unsaved, nesting = {}, None, None
    with store.scratch() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about lambdas, which loading deals with
        try:
            trainee.model.save(folder / card.ARCHIVE)
            files[card.ARCHIVE] = (folder / card.ARCHIVE).read_bytes()
        except Exception as error:  # the variables are stored, and the builder can do the rest
            unsaved = f"Keras could not save it: {' '.join(str(error).split())[:300]}"
    inputs = _probe_inputs(trainee, feed, hop) if trainee.signature.outputs else None
    if inputs is not None:
        leaves = [np.asarray(leaf) for leaf in keras.tree.flatten(inputs)]
        nesting = fill(keras.tree.pack_sequence_as(inputs, range(len(leaves))), range(len(leaves)))
        first, second = respond(trainee.model, inputs), respond(trainee.model, inputs)
        trainee.checkpoint = None  # a call may have moved a seed or a recurrent state
        repeatable = variables.same(first, second)
        files[card.PROBE] = variables.dumps(_packed(leaves) | {"outputs": first * repeatable})
        if repeatable and not unsaved and _misloads(trainee, files[card.ARCHIVE], inputs, first):
            del files[card.ARCHIVE]  # so that nobody downloads or deploys it
            unsaved = "A layer has a setting that its get_config does not report."
    batch_size, flags = trainee.estimator.batch_size, trainee.edits.flags()
    backend = engines.current().name
    files[card.CARD] = card.Card(
        trainee.signature, batch_size, flags, nesting, unsaved, backend
    ).dumps()
    return files


def respond(model: Any, inputs: Any) -> list[Any]:
    outputs = engines.current().respond(model, inputs)
    return [np.asarray(output).astype("float32") for output in keras.tree.flatten(outputs)]


def from_archive(archive: bytes, compiled: bool) -> Any:
    with tempfile.TemporaryDirectory(prefix="cerebro-") as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = Path(folder, card.ARCHIVE)
        path.write_bytes(archive)
        with internals.callers_state_kept():
            return keras.saving.load_model(path, compile=compiled, safe_mode=True)


def answers(model: Any, inputs: Any, expected: list[Any]) -> bool:
    """The tolerance allows for another device's rounding."""
    given = respond(model, inputs)
    precise = all(layer.compute_dtype != "float16" for layer in internals.all_layers(model))
    return variables.fits(given, expected) and all(
        np.allclose(answer, stored, 0, (5e-3 if precise else 5e-2) * _scale(stored), True)
        for answer, stored in zip(given, expected, strict=True)
    )


def unpacked(probe: variables.Values) -> list[Any]:
    """A stored probe's inputs."""
    inputs = list(probe["inputs"])
    for number, lengths in enumerate(inputs):
        for content in probe.get(f"text{number}", ()):
            texts = [part.tobytes() for part in np.split(content, np.cumsum(lengths)[:-1])]
            inputs[number] = np.array(texts, object).reshape(lengths.shape)
    return inputs


def _misloads(trainee: Trainee, archive: bytes, inputs: Any, outputs: list[Any]) -> bool:
    """Only here are the user's own classes at hand. Models of Keras's parts alone are spared."""
    if trainee.plain:
        return False
    own = {type(layer).__name__: type(layer) for layer in internals.all_layers(trainee.model)}
    with suppress(Exception), trainee.custom_objects(), keras.saving.custom_object_scope(own):
        return not answers(from_archive(archive, compiled=False), inputs, outputs)
    return False  # a file that does not load misleads nobody


def _scale(values: Any) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=1e-6))


def _packed(inputs: list[Any]) -> variables.Values:
    """Safetensors has no strings, so one's length stands in its place, and its bytes apart."""
    packed = {"inputs": list(inputs)}
    for number, leaf in enumerate(inputs):
        if leaf.dtype == object:
            texts = [text.encode() if isinstance(text, str) else text for text in leaf.ravel()]
            packed["inputs"][number] = np.array([*map(len, texts)]).reshape(leaf.shape)
            packed[f"text{number}"] = [np.frombuffer(b"".join(texts), "uint8")]
    return packed


def _probe_inputs(trainee: Trainee, feed: Feed, hop: Hop) -> Any:
    if trainee.transformation is None:
        return fill(trainee.signature.inputs, feed.sample(trainee.view, hop.partition, PROBE_ROWS))
    sample = feed.sample(trainee.view, hop.partition, 1024)
    return trainee.transformation.first_inputs(sample, PROBE_ROWS)
