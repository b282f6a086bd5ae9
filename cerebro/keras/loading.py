"""Loading a stored model, and proving that it is the one that was trained."""

import tempfile
import textwrap
import warnings
from pathlib import Path
from typing import Any

import keras

from cerebro.errors import ConfigError
from cerebro.keras import engines, internals, variables
from cerebro.keras.building import build, custom_scope
from cerebro.keras.bundle import Bundle
from cerebro.keras.card import ARCHIVE
from cerebro.keras.edits import apply_flags
from cerebro.keras.estimator import Estimator
from cerebro.keras.probe import Probe, respond


def load_model(bundle: Bundle) -> Any:
    """From the archive if Keras can load that safely and it answers the probe; else rebuilt."""
    if not bundle.card.signature.transformed:
        engines.current().check_wires(bundle.card.signature.input_wires)
    probe, why = _probe_of(bundle), bundle.card.unsaved
    # With no answers to check, only the builder can be trusted with a user's own classes.
    if bundle.archive is not None and (probe.outputs or bundle.rebuild is None):
        for compiled in (True,) if bundle.rebuild else (True, False):
            try:
                model = from_archive(bundle.archive, compiled)
            except Exception as error:  # Keras raises many kinds, and so may a user's from_config
                why = f"Keras cannot load it safely: {_gist(error)}"
                continue
            if not probe.refutes(model):
                return model
            why = "its stored architecture lacks a setting that get_config does not report"
    estimator = rebuilt(bundle, why or "its predictions are random")
    model = estimator.model
    if probe.inputs is not None and not internals.is_fully_built(model):
        with internals.callers_state_kept(), custom_scope(estimator):
            respond(model, probe.inputs)
    stored = variables.loads(bundle.whole_variables()).get("weights", [])
    weights = variables.grouped(weights=model.weights)["weights"]
    if variables.fits(weights, stored):
        variables.assign(weights, stored)
        if not probe.refutes(model):
            apply_flags(model, bundle.card.flags)
            return model
    raise ConfigError(
        f"The builder does not make the model that trial {bundle.trial} trained: its shapes or its "
        "predictions differ. Pass the builder as it was when the search ran."
    )


def checked_archive(bundle: Bundle) -> bytes:
    """The `.keras` file, unless it is known to load as another model than was trained."""
    if bundle.archive is None:
        raise ConfigError(f"Trial {bundle.trial} has no .keras file. {bundle.card.unsaved}")
    try:
        model = from_archive(bundle.archive, compiled=False)
    except Exception as error:
        warnings.warn(
            "To load this model, Keras needs custom_objects or safe_mode=False, so the file could "
            f"not be checked: {_gist(error)}",
            stacklevel=1,
        )
        return bundle.archive
    if _probe_of(bundle).refutes(model):
        raise ConfigError(
            f"Trial {bundle.trial}'s .keras file predicts unlike the trained model: a layer "
            "has a setting that its get_config does not report. Use load_result with the builder."
        )
    return bundle.archive


def from_archive(archive: bytes, compiled: bool) -> Any:
    with tempfile.TemporaryDirectory(prefix="cerebro-") as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = Path(folder, ARCHIVE)
        path.write_bytes(archive)
        with internals.callers_state_kept():
            return keras.saving.load_model(path, compile=compiled, safe_mode=True)


def rebuilt(bundle: Bundle, why: str) -> Estimator:
    if bundle.rebuild is None:
        raise ConfigError(
            f"Trial {bundle.trial}'s model needs its builder, because {why.rstrip('.')}. "
            f"{bundle.no_builder}"
        )
    with internals.callers_state_kept():
        code = bundle.rebuild.code()
        params = code.params(bundle.rebuild.point)
        return build(
            code.builder, params, bundle.rebuild.seed, bundle.trial, bundle.rebuild.summary
        )


def _probe_of(bundle: Bundle) -> Probe:
    return Probe.loads(bundle.probe, bundle.card.probe_inputs) if bundle.probe else Probe(None, [])


def _gist(error: Exception) -> str:
    return textwrap.shorten(" ".join(str(error).split()).partition(". ")[0], 200)
