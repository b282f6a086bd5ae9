"""A trained model as it leaves the store, for MLflow or a pipeline: what predicts, and no more."""

from dataclasses import replace

from cerebro.errors import CerebroError, ConfigError
from cerebro.models.artifact import ModelArtifact
from cerebro.training import frameworks
from cerebro.training.export.child_process import call_in_child
from cerebro.training.export.interface import gist


def make_standalone(artifact: ModelArtifact) -> ModelArtifact:
    """The model without its builder, its checkpoint and its check rows. It may run the builder.

    What is pickled is checked against those rows in a process that has never run the builder.
    """
    frameworks.require_one_output(artifact)
    try:
        return _make_checked(artifact, strict=True)
    except _Unlike:  # its code finds attributes in a way that does not name them
        return _make_checked(artifact, strict=False)


class _Unlike(ConfigError):
    """The standalone model does not predict as the trained one did."""


def _make_checked(artifact: ModelArtifact, strict: bool) -> ModelArtifact:
    members = [_make_one(member, strict) for member in artifact.members]
    if any(member.pickled for member in members):
        pairs = zip(members, artifact.members, strict=True)
        trials = [replace(made, check_rows=stored.check_rows) for made, stored in pairs]
        try:
            call_in_child(_load, ModelArtifact.of_members(trials))
        except ConfigError as error:
            raise _Unlike(
                f"Trial {artifact.trial}'s model does not work apart from its builder. {error} "
                "Have the code that predicts name what it uses, as in settings.WIDTH, and rely on "
                "nothing that the builder sets in a library."
            ) from None
    return ModelArtifact.of_members(members)


def _make_one(artifact: ModelArtifact, strict: bool) -> ModelArtifact:
    signature, framework = artifact.card.signature, frameworks.of_model(artifact)
    columns = {name: replace(c, low=0.0, high=0.0) for name, c in signature.columns.items()}
    signature = replace(signature, columns=columns)
    card = replace(artifact.card, signature=signature, attributes=None, unsaved=None)
    try:
        with frameworks.loaded([framework.name]):
            parts = framework.predicting_parts(artifact, strict)
    except CerebroError:
        raise
    except Exception as error:  # a user's object may raise anything
        raise ConfigError(
            f"Trial {artifact.trial}'s model cannot be pickled ({gist(error)}). Make such an "
            "object where it is used, and do not keep it; or ship what result.export writes."
        ) from error
    return ModelArtifact.of_predicting_parts(artifact.trial, card, parts)


def _load(artifact: ModelArtifact) -> None:
    frameworks.predictor_of(artifact)
