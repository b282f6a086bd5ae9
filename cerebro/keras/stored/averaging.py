"""One Keras model that averages the outputs of a trial's folds."""

import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import keras

from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.keras import internals
from cerebro.keras.building import contained
from cerebro.keras.stored.checking import check_rows_of
from cerebro.keras.stored.loading import ARCHIVE, check_archive, load_model
from cerebro.models.artifact import ModelArtifact
from cerebro.models.check_rows import CheckRows
from cerebro.models.fills import differing_fills
from cerebro.models.signature import Signature, fill

Fills = list[dict[int, Array]]
"""For each fold: by an input's place among the flat inputs, what replaces NaN in its rows."""


def averaging(models: Sequence[Any], signatures: Sequence[Signature]) -> Any:
    """A Functional model if the folds' models are, so that it saves and loads as they do.

    Where the folds' fills differ, each fills NaN itself.
    """
    fills: Fills = [{} for _ in models]
    if not signatures[0].transformed:  # a transformation_fn's tensors are not the columns'
        places = {wire: n for n, wire in enumerate(keras.tree.flatten(signatures[0].inputs))}
        fills = [{places[w]: row for w, row in own.items()} for own in differing_fills(signatures)]
    for number, model in enumerate(models):
        model.name = f"fold_{number}"
    graph = internals.functional_of(models[0])
    if graph is None:
        return _Average(models, fills)
    inputs = keras.tree.map_structure(
        lambda own: keras.Input(batch_shape=own.shape, dtype=own.dtype, name=own.name), graph.input
    )
    return keras.Model(inputs, _mean(models, fills, inputs))


def averaged_archive(artifact: ModelArtifact) -> bytes:
    """The `.keras` file of a cross-validated trial, checked as one model's is."""
    with contained():
        signatures = [member.card.signature for member in artifact.members]
        model = averaging([*map(load_model, artifact.members)], signatures)
    if isinstance(model, _Average):
        raise ConfigError(
            f"Trial {artifact.trial} averages {len(model.folds)} folds of a subclassed model, and "
            "a .keras file of that would need Cerebro to load. Export a SavedModel, or a refit."
        )
    with tempfile.TemporaryDirectory(prefix="cerebro-") as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about lambdas, which the check speaks of
        model.save(Path(folder, ARCHIVE))
        archive = Path(folder, ARCHIVE).read_bytes()
    if artifact.check_rows:
        inputs = fill(artifact.card.probe_inputs, CheckRows.loads(artifact.check_rows).inputs)
        artifact = replace(artifact, check_rows=check_rows_of(model, inputs)[0].dumps())
    check_archive(artifact, archive)
    return archive


class _Average(keras.Model):  # type: ignore[misc]
    """The average of subclassed models, which are its `folds`."""

    def __init__(self, folds: Sequence[Any], fills: Fills) -> None:
        super().__init__(name="average")
        self.folds = list(folds)
        self._mean = partial(_mean, folds, fills)

    def call(self, inputs: Any) -> Any:
        return self._mean(inputs)


def _mean(models: Sequence[Any], fills: Fills, inputs: Any) -> Any:
    outputs = []
    for model, own in zip(models, fills, strict=True):
        leaves = keras.tree.flatten(inputs)
        for place, row in own.items():
            leaves[place] = keras.ops.where(keras.ops.isnan(leaves[place]), row, leaves[place])
        outputs.append(model(keras.tree.pack_sequence_as(inputs, leaves)))
    return keras.tree.map_structure(lambda *each: sum(each[1:], each[0]) / len(each), *outputs)
