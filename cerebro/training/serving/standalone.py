"""A trained model as it leaves the store, for MLflow or a pipeline: what predicts, and no more."""

from dataclasses import replace

from cerebro.errors import CerebroError, ConfigError
from cerebro.layout import Column
from cerebro.models.artifact import Member, ModelArtifact
from cerebro.training import frameworks
from cerebro.training.export.interface import gist
from cerebro.training.serving.child_process import call_in_child
from cerebro.training.serving.members import load_members, load_predictor


def make_standalone(artifact: ModelArtifact) -> ModelArtifact:
    """Leaves out the model's builder, checkpoints and check rows. It may run the builder.

    What is pickled is checked against those rows in a process that has never run the builder.
    """
    artifact.card.require_columns("A model for MLflow or a pipeline")
    if len(artifact.members) > 1 and artifact.card.summarized and artifact.members[0].raw_rows:
        load_members(artifact)  # which may show that the members cannot be averaged
    for strict in (True, False):  # its code may find attributes in a way that does not name them
        members = tuple(_pack(member, strict) for member in artifact.members)
        pairs = zip(members, artifact.members, strict=True)
        with_rows = tuple(replace(made, check_rows=stored.check_rows) for made, stored in pairs)
        try:
            if any(member.pickled for member in members):
                call_in_child(_try_loading, replace(artifact, members=with_rows))
            return replace(artifact, members=members)
        except ConfigError as error:
            cause = str(error)
    raise ConfigError(
        f"Trial {artifact.trial}'s model does not work apart from its builder. {cause} Have the "
        "code that predicts name what it uses, as in settings.WIDTH, and rely on nothing that the "
        "builder sets in a library."
    )


def _pack(member: Member, strict: bool) -> Member:
    card = member.card
    try:
        with frameworks.loaded([card.framework]):
            packed = frameworks.named(card.framework).serving.pack(member, strict)
    except CerebroError:
        raise
    except Exception as error:  # a user's object may raise anything
        raise ConfigError(
            f"Trial {member.trial}'s model cannot be pickled ({gist(error)}). Make such an "
            "object where it is used, and do not keep it; or ship what result.export writes."
        ) from error
    columns = {name: _without_range(c) for name, c in card.signature.columns.items()}
    signature = replace(card.signature, columns=columns)
    return replace(packed, card=replace(card, signature=signature, attributes=None, unsaved=None))


def _without_range(column: Column) -> Column:
    """Leaves out the least and the greatest value, which are those of two rows."""
    times, encoding = column.as_time and _without_range(column.as_time), column.encoding
    encoding = encoding and replace(encoding, source=_without_range(encoding.source))
    return replace(column, low=0.0, high=0.0, finest=None, as_time=times, encoding=encoding)


def _try_loading(artifact: ModelArtifact) -> None:
    load_predictor(artifact)
