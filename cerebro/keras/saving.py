"""Storing a finished trial's model, with a probe that proves a later load right."""

import warnings
from typing import Any

import keras
import numpy as np

from cerebro.data.feed import Feed
from cerebro.events import Hop
from cerebro.keras import card, engines, variables
from cerebro.keras.signature import fill
from cerebro.keras.trainee import Trainee
from cerebro.storage.store import Store

PROBE_ROWS = 4


def save(trainee: Trainee, feed: Feed, hop: Hop, store: Store) -> dict[str, bytes]:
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
    batch_size, flags = trainee.estimator.batch_size, trainee.edits.flags()
    backend = engines.current().name
    files[card.CARD] = card.Card(
        trainee.signature, batch_size, flags, nesting, unsaved, backend
    ).dumps()
    return files


def respond(model: Any, inputs: Any) -> list[Any]:
    outputs = engines.current().respond(model, inputs)
    return [np.asarray(output).astype("float32") for output in keras.tree.flatten(outputs)]


def unpacked(probe: variables.Values) -> list[Any]:
    """A stored probe's inputs."""
    inputs = list(probe["inputs"])
    for number, lengths in enumerate(inputs):
        for content in probe.get(f"text{number}", ()):
            texts = [part.tobytes() for part in np.split(content, np.cumsum(lengths)[:-1])]
            inputs[number] = np.array(texts, object).reshape(lengths.shape)
    return inputs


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
