"""Storing a finished trial's model, with a probe that proves a later load right."""

import warnings
from contextlib import suppress
from typing import Any

import keras

from cerebro.data.feed import Feed
from cerebro.events import Hop
from cerebro.keras import card, engines, internals
from cerebro.keras.loading import from_archive
from cerebro.keras.probe import Probe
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
        probe = Probe.of(trainee.model, inputs)
        trainee.checkpoint = None  # a call may have moved a seed or a recurrent state
        files[card.PROBE], nesting = probe.dumps(), probe.nesting
        if probe.outputs and not unsaved and _misloads(trainee, files[card.ARCHIVE], probe):
            del files[card.ARCHIVE]  # so that nobody downloads or deploys it
            unsaved = "A layer has a setting that its get_config does not report."
    batch_size, flags = trainee.estimator.batch_size, trainee.edits.flags()
    backend = engines.current().name
    files[card.CARD] = card.Card(
        trainee.signature, batch_size, flags, nesting, unsaved, backend
    ).dumps()
    return files


def _misloads(trainee: Trainee, archive: bytes, probe: Probe) -> bool:
    """Only here are the user's own classes at hand. Models of Keras's parts alone are spared."""
    if trainee.plain:
        return False
    own = {type(layer).__name__: type(layer) for layer in internals.all_layers(trainee.model)}
    with suppress(Exception), trainee.custom_objects(), keras.saving.custom_object_scope(own):
        return probe.refutes(from_archive(archive, compiled=False))
    return False  # a file that does not load misleads nobody


def _probe_inputs(trainee: Trainee, feed: Feed, hop: Hop) -> Any:
    if trainee.transformation is None:
        return fill(trainee.signature.inputs, feed.sample(trainee.view, hop.partition, PROBE_ROWS))
    sample = feed.sample(trainee.view, hop.partition, 1024)
    return trainee.transformation.first_inputs(sample, PROBE_ROWS)
