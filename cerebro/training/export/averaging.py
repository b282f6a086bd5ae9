"""A trial's folds as one of the framework's own models, which gives all of them one input."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from cerebro.errors import ConfigError
from cerebro.models.artifact import ModelArtifact
from cerebro.models.signature import Signature
from cerebro.training import frameworks
from cerebro.training.estimator import BaseEstimator
from cerebro.training.spec import build_again
from cerebro.usercode.code import extras_of


def native_model(artifact: ModelArtifact) -> Any:
    """The model as its framework's own object."""
    require_one_input(artifact)
    framework, members = frameworks.of_model(artifact), artifact.members
    models = [framework.load_model(member) for member in members]
    if not artifact.other_folds:
        return models[0]
    return framework.averaging(models, [member.card.signature for member in members])


def require_one_input(artifact: ModelArtifact) -> None:
    """Refuses a trial whose folds' networks each need their inputs prepared in their own way."""
    card, rebuild = artifact.card, artifact.rebuild
    if not (artifact.other_folds and frameworks.of_model(artifact).preprocessing(card)):
        return
    if card.summarized or (rebuild and "summary" in extras_of(rebuild.code().builder)):
        why = "each of its folds may prepare its inputs by its own summary"
        require_alike([build_again(each, why) for each in artifact.members], card.signature)


def require_alike(estimators: Sequence[BaseEstimator], signature: Signature) -> None:
    """Refuses folds whose functions between the rows and the network hold different values."""
    framework = frameworks.named(estimators[0].framework)
    digests = set()
    with suppress(Exception):  # what cannot be pickled cannot be shown to be alike
        digests = {framework.digest_preprocessing(each, signature) for each in estimators}
    if len(digests) != 1:
        raise ConfigError(
            "Each fold prepares its inputs by its own summary, as with a vocabulary or a mean, so "
            "no one input suits the average of their networks. Predict with transform or an "
            "export, which prepare the rows for each fold; or refit, for one network."
        )
