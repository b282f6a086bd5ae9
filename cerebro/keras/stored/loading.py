"""Loading a stored model, and proving that it is the one that was trained."""

import tempfile
import textwrap
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import keras

from cerebro.errors import ConfigError
from cerebro.keras import backends, internals, variables
from cerebro.keras.building import compiled, contained, custom_scope
from cerebro.keras.hooks.edits import apply_flags
from cerebro.keras.stored.checking import answers_otherwise, respond
from cerebro.models.artifact import ModelArtifact
from cerebro.models.check_rows import CheckRows
from cerebro.models.signature import fill
from cerebro.training.spec import build_again, builders_settings
from cerebro.usercode.shipping import unpack

ARCHIVE = "model.keras"


def load_model(artifact: ModelArtifact) -> Any:
    """The model from its archive, if Keras loads that safely and rightly; else from its builder."""
    card, rows = artifact.card, check_rows_in(artifact)
    if not card.signature.transformed:
        backends.current().check_wires(card.signature.input_wires)
    why = card.unsaved
    if artifact.pickled and artifact.model_file is None:
        model = unpickle(artifact.pickled)["model"]
        if answers_otherwise(model, rows, card.probe_inputs):
            raise ConfigError("Its predictions differ from the trained model's.")
        return model
    # With no outputs to check, only the builder can be trusted with a user's own classes.
    if artifact.model_file is not None and (rows.outputs or artifact.rebuild is None):
        for compile_it in (True,) if artifact.rebuild else (True, False):
            try:
                model = from_archive(artifact.model_file, compile_it)
            except Exception as error:  # Keras raises many kinds, and so may a user's from_config
                why = f"Keras cannot load it safely: {_gist(error)}"
                continue
            if not answers_otherwise(model, rows, card.probe_inputs):
                return model
            why = "its stored architecture lacks a setting that get_config does not report"
    return _rebuilt(artifact, rows, why or "its predictions are random")


def unpickle(content: bytes) -> dict[str, Any]:
    """A standalone model's "model" and "transformation_fn". It applies the builder's settings."""
    parts: dict[str, Any] = unpack(content)
    parts["settings"].apply()
    return parts


def check_archive(artifact: ModelArtifact, archive: bytes) -> None:
    """Refuses a `.keras` file that loads as another model than was trained."""
    try:
        model = from_archive(archive, compile_it=False)
    except Exception as error:
        warnings.warn(
            "To load this model, Keras needs custom_objects or safe_mode=False, so the file could "
            f"not be checked: {_gist(error)}",
            stacklevel=1,
        )
        return
    if answers_otherwise(model, check_rows_in(artifact), artifact.card.probe_inputs):
        raise ConfigError(
            f"Trial {artifact.trial}'s .keras file predicts unlike the trained model: a layer "
            "has a setting that its get_config does not report. Use load_result with the builder."
        )


def from_archive(archive: bytes, compile_it: bool) -> Any:
    with tempfile.TemporaryDirectory(prefix="cerebro-") as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = Path(folder, ARCHIVE)
        path.write_bytes(archive)
        with contained():
            return keras.saving.load_model(path, compile=compile_it, safe_mode=True)


def _rebuilt(artifact: ModelArtifact, rows: CheckRows, why: str) -> Any:
    """The model that the builder makes, with the stored weights. `why` says what needs that."""
    card, estimator = artifact.card, build_again(artifact, why)
    with contained(), builders_settings(estimator):
        model = compiled(estimator).model
        if rows.inputs and not internals.is_fully_built(model):
            with custom_scope(estimator), suppress(Exception):  # its weights will tell
                respond(model, fill(card.probe_inputs, rows.inputs))
    layers = internals.all_layers(model)
    for number, settings in card.attributes or ():
        for name, value in settings.items() if number < len(layers) else ():
            setattr(layers[number], name, value)
    stored, weights = artifact.weights(), variables.grouped(weights=model.weights)["weights"]
    if variables.fits(weights, stored):
        variables.assign(weights, stored)
        if not answers_otherwise(model, rows, card.probe_inputs):
            assert card.flags is not None
            apply_flags(model, card.flags)
            return model
    raise ConfigError(
        f"The builder does not make the model that trial {artifact.trial} trained: its shapes or "
        "its predictions differ. Pass the builder as it was when the search ran."
    )


def check_rows_in(artifact: ModelArtifact) -> CheckRows:
    return CheckRows.loads(artifact.check_rows) if artifact.check_rows else CheckRows([], [])


def _gist(error: Exception) -> str:
    return textwrap.shorten(" ".join(str(error).split()).partition(". ")[0], 200)
