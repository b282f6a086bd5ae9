"""Loading a stored model, and proving that it is the one that was trained."""

import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import keras

from cerebro.errors import ConfigError
from cerebro.keras import backends, internals, variables
from cerebro.keras.backends.base import Transformation
from cerebro.keras.building import compile_model, contained, custom_scope
from cerebro.keras.evaluator import KerasEvaluator
from cerebro.keras.hooks.edits import apply_flags
from cerebro.keras.hooks.state import load_model_changes
from cerebro.keras.stored.checking import answers_otherwise, find_tolerance, respond
from cerebro.keras.stored.predicting import KerasForward
from cerebro.models.artifact import Member
from cerebro.models.predictor import Forward
from cerebro.models.signature import fill
from cerebro.training.export.interface import gist
from cerebro.training.serving.base import CHANGED_OUTSIDE, LoadedMember
from cerebro.training.spec import build_again, builders_settings
from cerebro.usercode.shipping import unpack

ARCHIVE = "model.keras"


class LoadedKeras(LoadedMember):
    """A model from its archive, if Keras loads that safely and rightly; else from its builder.

    A standalone model has a pickle in place of the builder.
    """

    def __init__(self, member: Member) -> None:
        self._member, self._card, self._rows = member, member.card, member.read_check_rows()
        self.signature = member.card.signature
        self._estimator: Any = None
        self._unpickled: dict[str, Any] = {}
        if member.pickled:
            self._unpickled = unpack(member.pickled)
            self._unpickled["settings"].apply()
        if not self.signature.transformed:
            backends.current().check_wires(self.signature.input_wires)
        self.native = self._load_network()

    def make_forward(self) -> Forward:
        return KerasForward(self.native, self.signature, self.make_transformation())

    def make_evaluator(self) -> KerasEvaluator:
        if not self.native.compiled:  # it loads that way only when there is no builder
            self._build("its loss or one of its metrics is not Keras's own")
        transformation = self.make_transformation()
        return KerasEvaluator(self.native, self.signature, self._card.batch_size, transformation)

    def find_tolerance(self) -> float:
        return find_tolerance(self.native)

    def make_transformation(self) -> Transformation | None:
        function = self.find_transformation_fn()
        if function is None:
            return None
        transformation = backends.current().transformation(function, self.signature)
        if self._unpickled:  # check rows come after it, so only a trace shows that nothing lacks
            transformation.batch_spec()
        return transformation

    def find_transformation_fn(self) -> Any:
        if not self.signature.transformed:
            return None
        if self._unpickled:
            return self._unpickled["transformation_fn"]
        return self._build("its rows pass through a transformation_fn").transformation_fn

    def _build(self, why: str) -> Any:
        """Calls the builder, at most once. `why` says what needs it."""
        if self._estimator is None:
            self._estimator = build_again(self._member, why)
        return self._estimator

    def _is_trained_one(self, model: Any) -> bool:
        return not answers_otherwise(model, self._rows, self._card.probe_inputs)

    def _load_network(self) -> Any:
        member, why = self._member, self._card.unsaved
        if self._unpickled and member.model_file is None:
            if not self._is_trained_one(self._unpickled["model"]):
                raise ConfigError("Its predictions differ from the trained model's.")
            return self._unpickled["model"]
        # With no outputs to check, only the builder can be trusted with a user's own classes.
        if member.model_file is not None and (self._rows.outputs or member.rebuild is None):
            for compile_it in (True,) if member.rebuild else (True, False):
                try:
                    model = load_archive(member.model_file, compile_it)
                except Exception as error:  # Keras raises many kinds, as may a user's from_config
                    why = f"Keras cannot load it safely: {gist(error).partition('. ')[0]}"
                    continue
                if self._is_trained_one(model):
                    return model
                why = "its stored architecture lacks a setting that get_config does not report"
        return self._restore(self._build(why or "its predictions are random"))

    def _restore(self, estimator: Any) -> Any:
        """Gives the builder's model the stored weights and settings."""
        card = self._card
        with contained(), builders_settings(estimator):
            model = compile_model(estimator).model
            if self._rows.inputs and not internals.is_fully_built(model):
                with custom_scope(estimator), suppress(Exception):  # its weights will tell
                    respond(model, fill(card.probe_inputs, self._rows.inputs))
        if self._member.changes:
            is_trusted = bool(self._member.rebuild and self._member.rebuild.trusts_store)
            load_model_changes(model, self._member.changes, is_trusted)
        stored = self._member.read_weights()
        weights = variables.group(weights=model.weights)["weights"]
        if variables.fits(weights, stored):
            variables.assign(weights, stored)
            if self._is_trained_one(model):
                assert card.flags is not None
                apply_flags(model, card.flags)
                return model
        raise ConfigError(
            f"The builder does not make the model that trial {self._member.trial} trained: its "
            "shapes or its predictions differ. Pass the builder as it was when the search ran. "
            + CHANGED_OUTSIDE
        )


def load_archive(archive: bytes, compile_it: bool) -> Any:
    with tempfile.TemporaryDirectory(prefix="cerebro-") as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = Path(folder, ARCHIVE)
        path.write_bytes(archive)
        with contained():
            return keras.saving.load_model(path, compile=compile_it, safe_mode=True)
