"""Saving a trained model: for the store, as one `.keras` file, and as a standalone member."""

import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import keras

from cerebro.errors import ConfigError
from cerebro.keras import internals
from cerebro.keras.building import contained, custom_scope
from cerebro.keras.estimator import Estimator
from cerebro.keras.session import Registry, Session
from cerebro.keras.stored.archives import names_any, strip_training
from cerebro.keras.stored.averaging import SubclassedAverage, combine
from cerebro.keras.stored.checking import answers_otherwise, make_check_rows
from cerebro.keras.stored.internals import KerasPickler
from cerebro.keras.stored.loading import ARCHIVE, LoadedKeras, load_archive
from cerebro.models.artifact import Member, ModelArtifact
from cerebro.models.card import CHECK_ROWS_FILE
from cerebro.models.check_rows import CheckRows
from cerebro.models.signature import fill
from cerebro.training.export.interface import describe_network, gist


class SavedNetwork(NamedTuple):
    """A model's files by name, how its check rows nest, and why it has no archive."""

    files: dict[str, bytes]
    nesting: Any
    unsaved: str | None


def save(estimator: Estimator, inputs: Any, plain: bool, scratch: Path) -> SavedNetwork:
    """Makes a trained model's files.

    `inputs` are the check rows', if any. A `plain` model has only Keras's own parts.
    """
    files, unsaved, nesting = {}, None, None
    try:
        files[ARCHIVE] = _dump_archive(estimator.model, scratch)
    except Exception as error:  # the variables are stored, and the builder can do the rest
        unsaved = f"Keras could not save it: {gist(error)}."
    rows = CheckRows([], [])
    with suppress(Exception):  # it can do without them, as when its inputs are ragged
        if inputs is not None:
            rows, nesting = make_check_rows(estimator.model, inputs)
            files[CHECK_ROWS_FILE] = rows.dumps()
    doubtful = rows.outputs and not (unsaved or plain)
    if doubtful and _misloads(estimator, files[ARCHIVE], rows, nesting):
        del files[ARCHIVE]  # so that nobody downloads or deploys it
        unsaved = "A layer has a setting that its get_config does not report."
    return SavedNetwork(files, nesting, unsaved)


def _misloads(estimator: Estimator, archive: bytes, rows: CheckRows, nesting: Any) -> bool:
    """Whether the archive loads as another model. Only here are the user's classes at hand."""
    own = {type(layer).__name__: type(layer) for layer in internals.all_layers(estimator.model)}
    with suppress(Exception), custom_scope(estimator), keras.saving.custom_object_scope(own):
        return answers_otherwise(load_archive(archive, compile_it=False), rows, nesting)
    return False  # a file that does not load misleads nobody


def _dump_archive(model: Any, scratch: Path) -> bytes:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about lambdas, which loading deals with
        model.save(scratch / ARCHIVE)
    return (scratch / ARCHIVE).read_bytes()


def join_archives(artifact: ModelArtifact) -> bytes:
    """Makes one `.keras` file of all members. Refuses one that would load as another model."""
    first, nesting = artifact.members[0], artifact.card.probe_inputs
    archive, rows = first.model_file or b"", first.read_check_rows()
    if len(artifact.members) > 1:
        with contained():
            models = [LoadedKeras(member).native for member in artifact.members]
        average = combine(models, artifact.signatures, artifact.weights)
        if isinstance(average, SubclassedAverage):
            raise ConfigError(
                f"Trial {artifact.trial} averages {len(models)} folds of a subclassed model, and a "
                ".keras file of that would need Cerebro to load. Export a SavedModel, or a refit."
            )
        with tempfile.TemporaryDirectory(prefix="cerebro-") as folder:
            archive = _dump_archive(average, Path(folder))
        if rows.inputs:
            rows, _ = make_check_rows(average, fill(nesting, rows.inputs))
    try:
        model = load_archive(archive, compile_it=False)
    except Exception as error:
        warnings.warn(
            "To load this model, Keras needs custom_objects or safe_mode=False, so the file could "
            f"not be checked: {gist(error).partition('. ')[0]}",
            stacklevel=1,
        )
        return archive
    if answers_otherwise(model, rows, nesting):
        raise ConfigError(
            f"Trial {artifact.trial}'s .keras file predicts unlike the trained model: a layer "
            "has a setting that its get_config does not report. Use load_result with the builder."
        )
    return archive


def pack(member: Member, strict: bool) -> Member:
    """Keeps the `.keras` file if that needs none of the user's code, and pickles what does."""
    archive, signature = _find_plain_archive(member), member.card.signature
    if archive and not signature.transformed:
        return Member(member.trial, member.card, archive)
    loaded, pickler = LoadedKeras(member), KerasPickler(signature, strict)
    parts = {
        "model": None if archive else loaded.native,
        "transformation_fn": loaded.find_transformation_fn(),
        "settings": Session.current(),
    }
    pickled, libraries = pickler.pack(parts), tuple(pickler.reach.libraries)
    return Member(member.trial, member.card, archive, pickled=pickled, libraries=libraries)


def _find_plain_archive(member: Member) -> bytes | None:
    if member.model_file is None:
        return None
    archive = strip_training(member.model_file, describe_network([member.card.signature]))
    if names_any(archive, list(Registry.current().objects)):
        return None
    with suppress(Exception):  # Keras raises many kinds
        model = load_archive(archive, compile_it=False)
        if not answers_otherwise(model, member.read_check_rows(), member.card.probe_inputs):
            return archive
    return None
