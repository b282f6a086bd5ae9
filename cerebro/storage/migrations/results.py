"""The results that formats 1 and 2 pickled, within a builder that starts from an earlier model.

Their classes keep their names but have other fields. So each is unpickled as a subclass here, and
becomes an object of today's class once it has its state.
"""

from dataclasses import fields, replace
from typing import Any

from cerebro.models.artifact import Member, ModelArtifact
from cerebro.models.card import ModelCard
from cerebro.scheduling.model_record import ModelRecord
from cerebro.scheduling.trial import Origin, TrialRecord
from cerebro.tune.stored_search import StoredSearch


class Archive(StoredSearch):
    """Format 1's name for a `StoredSearch`."""

    bundle = StoredSearch.artifact


class PickledTrialRecord(TrialRecord):
    """A trial's record was also its model's, and each of its folds had such a record too."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "models" not in state:
            models = [fold.models[0] for fold in state.pop("folds", ())] or [_make_model(state)]
            origin, best = state["origin"], state.get("best")
            state["models"] = tuple(models)
            state["origin"] = origin and Origin(origin.parent, len(origin.epochs))
            state["best_epoch"] = best and best.epochs
        _become(self, TrialRecord, state)


class PickledArtifact(ModelArtifact):
    """An artifact was its own first member, and held the others."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "members" not in state:
            others = [fold.members[0] for fold in state.pop("other_folds", ())]
            first = Member(**state)
            first = replace(first, card=ModelCard.loads(first.card.dumps()))
            state = vars(ModelArtifact.weigh_equally([first, *others]))
        _become(self, ModelArtifact, state)


def _make_model(trial: dict[str, Any]) -> ModelRecord:
    model = {field.name: trial[field.name] for field in fields(ModelRecord) if field.name in trial}
    stored = {"folder": trial["model"], "checksums": trial.get("model_checksums")}
    return ModelRecord(trial["id"], **model, **stored)


def _become(record: object, kind: type, state: dict[str, Any]) -> None:
    vars(record).update(state)
    object.__setattr__(record, "__class__", kind)
