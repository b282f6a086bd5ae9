"""The parts of a trained Keras model that predict."""

from contextlib import suppress

from cerebro.keras.session import Registry, Session
from cerebro.keras.stored.archives import names_any, strip_training
from cerebro.keras.stored.checking import answers_otherwise
from cerebro.keras.stored.internals import KerasPickler
from cerebro.keras.stored.loading import check_rows_in, from_archive, load_model
from cerebro.keras.stored.predicting import transformation_fn_of
from cerebro.models.artifact import ModelArtifact, PredictingParts
from cerebro.training.export.network import describe_network


def predicting_parts(artifact: ModelArtifact, strict: bool) -> PredictingParts:
    """The `.keras` file if that needs none of the user's code, and a pickle of what else does."""
    archive = _plain_archive(artifact)
    model = None if archive else load_model(artifact)
    function = transformation_fn_of(artifact)
    if archive and function is None:
        return PredictingParts(archive)
    pickler = KerasPickler(artifact.card.signature, strict)
    pickled = pickler.pack(
        {"model": model, "transformation_fn": function, "settings": Session.current()}
    )
    return PredictingParts(archive, pickled, tuple(pickler.reach.libraries))


def _plain_archive(artifact: ModelArtifact) -> bytes | None:
    if artifact.model_file is None:
        return None
    archive = strip_training(artifact.model_file, describe_network([artifact.card.signature]))
    if names_any(archive, list(Registry.current().objects)):
        return None
    with suppress(Exception):  # Keras raises many kinds
        model = from_archive(archive, compile_it=False)
        if not answers_otherwise(model, check_rows_in(artifact), artifact.card.probe_inputs):
            return archive
    return None
