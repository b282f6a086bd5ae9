"""A stored search together with whatever of the user's code is at hand."""

from dataclasses import dataclass, replace
from typing import Any

from cerebro.backend.base import Backend
from cerebro.data.summary import Summary
from cerebro.errors import ConfigError
from cerebro.events import Opaque, Point
from cerebro.keras import card
from cerebro.keras.blueprint import UserCode
from cerebro.keras.bundle import Bundle, Rebuild
from cerebro.keras.estimator import Builder
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.space.tree import Space
from cerebro.storage.search_folder import SearchFolder


@dataclass(frozen=True)
class Archive:
    """After `load_result` there is no space and no backend, and there may be no builder."""

    folder: SearchFolder
    builder: Builder | None
    space: Space | None
    backend: Backend | None = None

    def params(self, trial: TrialRecord) -> dict[str, Any]:
        return self.space.params(trial.point) if self.space else dict(trial.params)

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
                f'search again with name="{name}": it returns at once, with everything in place.'
            )
        return UserCode(self.builder, _Recorded([(t.point, t.params) for t in trials]))

    def bundle(self, state: SearchState, trial: TrialRecord) -> Bundle:
        if trial.model is None or trial.checkpoint is None:
            why = f": {trial.error}" if trial.error else ", and has stored no model."
            raise ConfigError(f"Trial {trial.id} is {state.status_of(trial)}{why}")
        if not self.folder.exists(f"{trial.model}/{card.CARD}"):
            raise ConfigError(
                f'Trial {trial.id}\'s model is no longer in the store. If "{state.name}" has been '
                "extended since this result was made, use the newer result."
            )

        def read(name: str) -> bytes | None:
            file = f"{trial.model}/{name}"
            return self.folder.read(file) if self.folder.exists(file) else None

        bundle = Bundle(
            trial.id,
            card.Card.loads(self.folder.read(f"{trial.model}/{card.CARD}")),
            read(card.ARCHIVE),
            read(card.PROBE),
            self.folder.read(trial.checkpoint.variables),
            None,
            "",
        )
        try:
            code = self.code([trial])
        except ConfigError as lack:
            return replace(bundle, no_builder=str(lack))
        rebuild = Rebuild(code.copy, trial.point, state.settings.seed, Summary(state.layout))
        return replace(bundle, rebuild=rebuild)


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
