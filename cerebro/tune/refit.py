"""Training a search's winner again, on all rows."""

import ast
import functools
import math
from typing import Any

from cerebro.backend.base import Backend
from cerebro.backend.local import LocalBackend
from cerebro.driver.intake import FromWholeTable
from cerebro.errors import ConfigError, SearchFailed
from cerebro.events import Point
from cerebro.keras.estimator import Builder, Estimator
from cerebro.parallel.settings import DataParallel
from cerebro.scheduling.itinerary import lineage
from cerebro.scheduling.policy import Policy
from cerebro.scheduling.retracing import Retracing
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.space.dimensions import hp_choice
from cerebro.space.tree import Space
from cerebro.tune.archive import Archive
from cerebro.tune.search import Search
from cerebro.tune.trained import TrainedModel


class RefitSearch(Search):
    _from_table = FromWholeTable

    def __init__(self, legs: list[tuple[Point, int]], *arguments: Any, **options: Any) -> None:
        self._legs = legs
        super().__init__(*arguments, **options)

    def _policy(self, space: Space, num_epochs: int) -> Policy:
        return Retracing(self._legs)

    def _searcher(self) -> str:
        return f"RefitSearch(epochs={[end for _, end in self._legs]})"


def refit(
    archive: Archive,
    state: SearchState,
    best: TrialRecord,
    data: Any,
    backend: Backend | None,
    data_parallel: DataParallel | None,
    verbose: int,
    options: dict[str, Any],
) -> TrainedModel:
    """A copy, as by PBT, is made again through its ancestors' parameters."""
    line, settings, layout = lineage(state, best), state.settings, state.layout
    try:
        code = archive.code(line)
    except ConfigError as lack:
        raise ConfigError(f"refit needs the builder. {lack}") from None
    ends = [*(trial.inherited for trial in line[1:]), _epochs_of_weights(best)]
    held_out = ast.literal_eval(state.fingerprint.get("validation", "None"))
    rules = {name: "drop" if c.drop else c.fill for name, c in layout.columns.items()}
    searchs_own = {
        "mode": state.mode,
        "seed": settings.seed,
        "shuffle": settings.shuffle,
        "visit_order": settings.visit_order,
        "missing": {name: rule for name, rule in rules.items() if rule is not None},
        "tensorboard": False,
    }
    search = RefitSearch(
        [({"": number}, end) for number, end in enumerate(ends)],
        backend or archive.backend or LocalBackend(),
        archive.folder.store,
        _as_before(code.builder, [trial.id for trial in line], data_parallel),
        hp_choice([code.params(trial.point) for trial in line]),
        len(line),
        state.limits.num_epochs,  # callbacks may plan by it; the legs say how far to train
        settings.metric,
        held_out if isinstance(held_out, float) else 0.25,
        layout.labels,
        layout.features,
        verbose,
        **searchs_own | options,
    )
    result = search.fit(data)
    last = result.trials[-1]
    if last.error or len(result.trials) < len(line) or result.status != "completed":
        raise SearchFailed(f"The refit did not reach its end. {last.error or 'Its time ran out.'}")
    return last._model


def _epochs_of_weights(trial: TrialRecord) -> int:
    """Fewer than it trained for, if a callback restored the weights of an earlier epoch."""
    own = (trial.rescored or {}).get("val_loss", math.nan)
    losses = {n: epoch.logs.get("val_loss", math.nan) for n, epoch in enumerate(trial.epochs, 1)}
    # Met in another order, the same partitions give a sum that is rounded otherwise.
    alike = [
        n for n in losses if n > trial.inherited and math.isclose(losses[n], own, rel_tol=1e-4)
    ]
    return min(reversed(alike), key=lambda n: abs(losses[n] - own), default=len(trial.epochs))


def _as_before(builder: Builder, ids: list[int], data_parallel: DataParallel | None) -> Builder:
    """The builder, told the ids that the trials had in their own search."""
    if not isinstance(data_parallel, DataParallel | None):
        raise ConfigError(f"data_parallel must be a DataParallel; got {data_parallel!r}.")

    @functools.wraps(builder)  # so that it still asks for `summary` and `trial_id`
    def build(params: dict[str, Any], **extras: Any) -> Estimator:
        if "trial_id" in extras:
            extras["trial_id"] = ids[extras["trial_id"]]
        estimator = builder(params, **extras)
        estimator.data_parallel = data_parallel or estimator.data_parallel
        return estimator

    return build
