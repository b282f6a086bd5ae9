"""Saving a trained model as a `.keras` archive, with check rows that prove a later load right."""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import keras

from cerebro.keras import internals
from cerebro.keras.building import custom_scope
from cerebro.keras.estimator import Estimator
from cerebro.keras.stored.checking import answers_otherwise, check_rows_of
from cerebro.keras.stored.loading import ARCHIVE, from_archive
from cerebro.models.card import CHECK_ROWS_FILE
from cerebro.models.check_rows import CheckRows


class Saved(NamedTuple):
    """A model's files by name, how its check rows nest, and why it has no archive."""

    files: dict[str, bytes]
    nesting: Any
    unsaved: str | None


def save(estimator: Estimator, inputs: Any, plain: bool, scratch: Path) -> Saved:
    """Makes a trained model's files.

    `inputs` are the check rows', if any. A `plain` model has only Keras's own parts.
    """
    files, unsaved, nesting = {}, None, None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about lambdas, which loading deals with
        try:
            estimator.model.save(scratch / ARCHIVE)
            files[ARCHIVE] = (scratch / ARCHIVE).read_bytes()
        except Exception as error:  # the variables are stored, and the builder can do the rest
            unsaved = f"Keras could not save it: {' '.join(str(error).split())[:300]}"
    rows = CheckRows([], [])
    with suppress(Exception):  # it can do without them, as when its inputs are ragged
        if inputs is not None:
            rows, nesting = check_rows_of(estimator.model, inputs)
            files[CHECK_ROWS_FILE] = rows.dumps()
    doubtful = rows.outputs and not (unsaved or plain)
    if doubtful and _misloads(estimator, files[ARCHIVE], rows, nesting):
        del files[ARCHIVE]  # so that nobody downloads or deploys it
        unsaved = "A layer has a setting that its get_config does not report."
    return Saved(files, nesting, unsaved)


def _misloads(estimator: Estimator, archive: bytes, rows: CheckRows, nesting: Any) -> bool:
    """Whether the archive loads as another model. Only here are the user's classes at hand."""
    own = {type(layer).__name__: type(layer) for layer in internals.all_layers(estimator.model)}
    with suppress(Exception), custom_scope(estimator), keras.saving.custom_object_scope(own):
        return answers_otherwise(from_archive(archive, compile_it=False), rows, nesting)
    return False  # a file that does not load misleads nobody
