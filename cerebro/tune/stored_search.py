"""A stored search together with whatever of the user's code is at hand."""

import logging
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from safetensors import SafetensorError

from cerebro.backend.base import Backend
from cerebro.data.summary import Summary
from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError, Damaged
from cerebro.events import Checkpoint, Opaque, Point
from cerebro.layout import Layout
from cerebro.models.artifact import Member, ModelArtifact, Rebuild
from cerebro.models.card import CHANGES_FILE, CHECK_ROWS_FILE, RAW_ROWS_FILE
from cerebro.models.frozen import restore_variables
from cerebro.models.stored_model import REMEDY, StoredModel
from cerebro.scheduling.model_record import ModelRecord
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.space.tree import Space
from cerebro.storage.checkpoint_files import read_checkpoint_file
from cerebro.storage.search_folder import SearchFolder
from cerebro.training import frameworks
from cerebro.training.datasets import PackedDatasets
from cerebro.training.spec import build_again
from cerebro.usercode.code import Builder, UserCode, list_extras
from cerebro.usercode.scorer import Scorer

_log = logging.getLogger("cerebro")


@dataclass(frozen=True)
class StoredSearch:
    """A search's folder, with the builder, the space and the backend where they are known.

    After `load_result` there is no space, backend, scorer or data set, and there may be no builder.
    """

    folder: SearchFolder
    builder: Builder | None
    space: Space | None
    backend: Backend | None = None
    scorer: Scorer | None = None
    datasets: PackedDatasets | None = None

    def require_datasets(self, layout: Layout, needer: str) -> PackedDatasets | None:
        """The data sets that `fit` was given, if it was given any."""
        if layout.indexing and not layout.indexing.own and self.datasets is None:
            raise ConfigError(
                f"{needer} needs the search's data set, which the store does not keep. Run the "
                f'search again with name="{self.folder.name}": it trains nothing, and has it.'
            )
        return self.datasets

    def require_scorer(self, needer: str) -> Scorer:
        if self.scorer is None:
            raise ConfigError(
                f"{needer} needs the search's Scorer, which the store does not keep. Run the "
                f'search again with name="{self.folder.name}": it trains nothing, and has it.'
            )
        return self.scorer

    def params(self, trial: TrialRecord) -> dict[str, Any]:
        if self.space is None:
            return dict(trial.params)
        unused = self.space.stored_params(trial.point).keys() - trial.params.keys()
        return {k: v for k, v in self.space.params(trial.point).items() if k not in unused}

    def code(self, trials: list[TrialRecord]) -> UserCode:
        """What builds these trials. Raises a ConfigError that says what is lacking."""
        name = self.folder.name
        if self.builder is None:
            raise ConfigError(f'Pass it: load_result(store, "{name}", estimator_gen_fn).')
        if self.space is not None:
            return UserCode(self.builder, self.space)
        if any(_has_objects(trial.params) for trial in trials):
            raise ConfigError(
                "Its parameters hold objects, of which the store keeps only the names. Run the "
                f'search again with name="{name}": it trains nothing, and has them all.'
            )
        return UserCode(self.builder, _Recorded([(t.point, t.params) for t in trials]))

    def artifact(self, state: SearchState, trial: TrialRecord) -> ModelArtifact:
        """Read a trial's trained model from the store. Raises a ConfigError if it has none."""
        pairs = zip(trial.models, self.open_models(state, trial), strict=True)
        try:
            return ModelArtifact.weigh_equally([self._read_member(state, *pair) for pair in pairs])
        except Damaged:
            self._require_current(state, trial)
            raise

    def open_models(self, state: SearchState, trial: TrialRecord) -> list[StoredModel]:
        """Finds the folder of each of a trial's models. Raises a ConfigError if it has none."""
        if trial.is_discarded:
            raise ConfigError(
                f"Trial {trial.id} is not among the best keep_models, so its model is gone. "
                f"result.replay({trial.id}) trains it again."
            )
        if not trial.is_stored:
            why = f": {trial.error}" if trial.error else ", and has stored no model."
            raise ConfigError(f"Trial {trial.id} is {state.get_status(trial)}{why}")
        if not all(self.folder.exists(str(model.folder)) for model in trial.models):
            self._require_current(state, trial)
        return [StoredModel(self.folder, str(m.folder), m.checksums) for m in trial.models]

    def _read_member(self, state: SearchState, model: ModelRecord, stored: StoredModel) -> Member:
        assert model.checkpoint is not None
        trial, layout = state.trials[model.trial], state.layout.of_fold(model.fold)
        member = Member(trial.id, stored.card(), check_rows=stored.file(CHECK_ROWS_FILE))
        changes, raw_rows = stored.file(CHANGES_FILE), stored.file(RAW_ROWS_FILE)
        member = replace(member, changes=changes, raw_rows=raw_rows)
        try:
            code = self.code([trial])
        except ConfigError as lack:
            member = replace(member, no_builder=str(lack))
        else:
            seed, was_run = state.settings.seed, self.space is not None
            rebuild = Rebuild(code.copy, trial.point, seed, _make_summary(code, layout), was_run)
            member = replace(member, rebuild=rebuild)
            stored = replace(stored, spares=cache(partial(_build_initial_weights, member, layout)))
        return self._add_weights(member, stored, model.checkpoint)

    def _add_weights(self, member: Member, stored: StoredModel, checkpoint: Checkpoint) -> Member:
        """`member` with its weights added.

        The weights are in the model's file and in the checkpoint, and one whole copy may do.
        """
        try:
            variables = read_checkpoint_file(self.folder, checkpoint, checkpoint.variables, {})
            member = replace(member, variables=restore_variables(variables, stored.frozen_files))
        except Damaged as damage:
            member = replace(member, damage=f"{damage} {REMEDY}")
        except SafetensorError as error:  # it has no checksum
            path = self.folder.path(checkpoint.variables)
            member = replace(member, damage=f"{path} is damaged: {error}. {REMEDY}")
        try:
            content = stored.file(stored.model_file)
        except Damaged as damage:
            if member.damage or member.rebuild is None:
                raise
            _log.warning("%s Meanwhile the builder makes the model, from its checkpoint.", damage)
            return member
        if member.damage and content:
            _log.warning("%s Meanwhile the model's own file is used.", member.damage)
        return replace(member, model_file=content)

    def _require_current(self, state: SearchState, trial: TrialRecord) -> None:
        """Refuses a record from whose models the journal has moved on."""
        now = SearchState.fold(self.folder.journal().read())
        if now and now.created_at == state.created_at and trial.id < len(now.trials):
            later = now.trials[trial.id].finished
            if later and [m.folder for m in later.models] == [m.folder for m in trial.models]:
                return
        raise ConfigError(
            f'Trial {trial.id}\'s model is no longer in the store, since "{state.name}" has been '
            "run again or removed since this result was made. Use the newer result."
        )


def _build_initial_weights(member: Member, layout: Layout) -> list[Array]:
    """The weights that the builder gives a model, among which its frozen ones normally are."""
    _log.warning("A frozen weight's file is damaged, so the builder is asked for that weight.")
    estimator, framework = build_again(member, ""), frameworks.named(member.card.framework)
    with frameworks.loaded([framework.name]):
        return [weight.value for weight in framework.initial_weights(estimator, layout)]


def _make_summary(code: UserCode, layout: Layout) -> Summary:
    """The `Summary` with which to rebuild a model.

    It goes along to a cluster's processes, so it has no columns unless the builder asks for it.
    """
    layout = replace(layout, train=replace(layout.train, files=None))
    layout = replace(layout, val=replace(layout.val, files=None))
    asked = "summary" in list_extras(code.builder)
    return Summary(layout if asked else replace(layout, columns={}, unusable={}))


class _Recorded(Space):
    """Stands in for a space, knowing only the points that the journal has."""

    def __init__(self, known: list[tuple[Point, dict[str, Any]]]) -> None:
        super().__init__({})
        self._known = known

    def params(self, point: Point) -> dict[str, Any]:
        return next(dict(params) for known, params in self._known if known == point)


def _has_objects(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return any(map(_has_objects, value))
    return isinstance(value, Opaque)
