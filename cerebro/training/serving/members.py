"""Loading a model's members, and refusing those whose outputs or inputs cannot be combined."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.models import arrays
from cerebro.models.artifact import ModelArtifact
from cerebro.models.check_rows import CheckRows
from cerebro.models.predictor import Predictor
from cerebro.models.signature import Signature
from cerebro.training import frameworks
from cerebro.training.estimator import BaseEstimator
from cerebro.training.evaluation.predicted import mapped
from cerebro.training.serving.base import LoadedMember, Serving
from cerebro.training.spec import build_again
from cerebro.usercode.code import PackedCode, list_extras


def find_serving(artifact: ModelArtifact) -> Serving:
    return frameworks.named(artifact.card.framework).serving


def load_members(artifact: ModelArtifact) -> list[LoadedMember]:
    """Loads the framework's library, and each member."""
    framework = frameworks.named(artifact.card.framework)
    framework.load()
    loaded = [framework.serving.load(member) for member in artifact.members]
    _require_one_numbering(artifact, loaded)
    return loaded


def make_predictor(artifact: ModelArtifact, loaded: Sequence[LoadedMember]) -> Predictor:
    joint = find_serving(artifact).join_forwards(loaded) if len(loaded) > 1 else None
    return Predictor(artifact, [each.make_forward() for each in loaded], joint)


def load_predictor(artifact: ModelArtifact) -> Predictor:
    return make_predictor(artifact, load_members(artifact))


def load_native(artifact: ModelArtifact) -> Any:
    """Loads the model as its framework's own object."""
    require_one_input(artifact)
    models = [each.native for each in load_members(artifact)]
    if len(models) == 1:
        return models[0]
    return find_serving(artifact).combine(models, artifact.signatures, artifact.weights)


def make_portable(artifact: ModelArtifact) -> ModelArtifact:
    """Packs the members' builder, so that the artifact can be pickled for another process."""
    members = []
    for member in artifact.members:
        if member.rebuild and not isinstance(member.rebuild.code, PackedCode):
            code = frameworks.packed(member.rebuild.code(), [member.card.framework])
            member = replace(member, rebuild=replace(member.rebuild, code=code))
        members.append(member)
    return replace(artifact, members=tuple(members))


def dump_network(artifact: ModelArtifact) -> bytes:
    """Gives the framework's own file, with all members in it."""
    if artifact.card.signature.transformed:  # a state_dict keeps its folds apart, and averages none
        require_one_input(artifact)
    return find_serving(artifact).dump_network(artifact)


def require_one_input(artifact: ModelArtifact) -> None:
    """Refuses members whose networks each need their inputs prepared in their own way."""
    card, rebuild = artifact.card, artifact.members[0].rebuild
    encodings = {tuple(e.key for e in each.encodings.values()) for each in artifact.signatures}
    if len(encodings) > 1:
        raise _make_unlike_error("categorical or standardize, as its own training rows gave them")
    if len({each.input_wires for each in artifact.signatures}) > 1:
        raise _make_unlike_error("its own order, shapes or types of columns")
    if len({member.trial for member in artifact.members}) > 1 and find_serving(
        artifact
    ).name_preprocessing(card):
        why = "each of its trials may prepare its inputs in its own way"
        require_alike([build_again(each, why) for each in artifact.members], card.signature)
    if len(artifact.members) == 1 or not find_serving(artifact).name_preprocessing(card):
        return
    if card.summarized or (rebuild and "summary" in list_extras(rebuild.code().builder)):
        why = "each of its folds may prepare its inputs by its own summary"
        require_alike([build_again(each, why) for each in artifact.members], card.signature)


def require_alike(estimators: Sequence[BaseEstimator], signature: Signature) -> None:
    """Refuses folds whose functions between the rows and the network hold different values."""
    serving = frameworks.named(estimators[0].framework).serving
    digests = set()
    with suppress(Exception):  # what cannot be pickled cannot be shown to be alike
        digests = {serving.digest_preprocessing(each, signature) for each in estimators}
    if len(digests) != 1:
        raise _make_unlike_error("its own summary or parameters, as with a vocabulary or a mean")


def _make_unlike_error(means: str) -> ConfigError:
    return ConfigError(
        f"Each fold or trial prepares its inputs by {means}, so no one input suits the average of "
        "their networks. Predict with transform or an export, which prepare the rows for each; or "
        "refit, for one network."
    )


def _require_one_numbering(artifact: ModelArtifact, loaded: Sequence[LoadedMember]) -> None:
    """Refuses members that number the same labels differently, and so cannot be averaged.

    Labels that are not integers are quantities, which each fold may scale a little otherwise.
    """
    stored, signature = artifact.members[0].raw_rows, artifact.card.signature
    if len(loaded) == 1 or not (artifact.card.summarized and stored and signature.outputs):
        return
    rows = CheckRows.loads(stored).decode_text(signature).inputs
    numberings = []
    for member in loaded:
        labels: list[Array] = []
        with suppress(Exception):  # a fold's function may not know a value in another's rows
            mapped(labels.append, member.make_evaluator().predict(rows).labels)
            numberings.append([each for each in labels if (each % 1 == 0).all()])
    if not all(arrays.same(each, numberings[0]) for each in numberings):
        raise ConfigError(
            f"Each fold of trial {artifact.trial} numbers the labels by its own summary, so their "
            "outputs cannot be averaged. Refit it; or number them by summary.labels.classes, "
            "which all folds share."
        )
