"""Training a search's winner again, on all rows."""

import functools
import math
from contextlib import suppress
from statistics import fmean
from typing import Any

from cerebro.backend.base import Backend
from cerebro.backend.local import LocalBackend
from cerebro.driver.providers import FromWholeTable
from cerebro.driver.resuming.rebuilding import examine_on_worker, make_spec
from cerebro.errors import ConfigError, SearchFailed
from cerebro.events import Point
from cerebro.parallel.settings import DataParallel
from cerebro.scheduling.itinerary import lineage
from cerebro.scheduling.model_record import ModelRecord
from cerebro.scheduling.policies.retracing import Retracing
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.space.dimensions import hp_choice
from cerebro.training import frameworks
from cerebro.training.builds.witnesses import Testimony, Witness
from cerebro.training.spec import as_estimator
from cerebro.tune.definition import Arguments, SearchDefinition, Searcher, takes_arguments
from cerebro.tune.launch import ResultOf
from cerebro.tune.same_code import require_same_builder
from cerebro.tune.stored_search import StoredSearch
from cerebro.tune.trained import TrainedModel
from cerebro.tune.trial import get_trained_model
from cerebro.usercode.code import Builder, UserCode


@takes_arguments
class RefitSearch(Arguments):
    """The arguments of a refit, under the name that messages give it."""


def refit(
    stored_search: StoredSearch,
    state: SearchState,
    best: TrialRecord,
    data: Any,
    backend: Backend | None,
    data_parallel: DataParallel | None,
    verbose: int,
    options: dict[str, Any],
    result_of: ResultOf,
) -> TrainedModel:
    """Train `best` anew on all rows of `data`, and return its model.

    A trial that is a copy, as by PBT, is made again through its ancestors' parameters.
    """
    ancestry, settings, layout = lineage(state, best), state.settings, state.layout
    if data is None and not (layout.indexing and layout.indexing.own):
        raise ConfigError("refit needs the data, as in result.refit(data).")
    try:
        code = stored_search.code(ancestry)
    except ConfigError as lack:
        raise ConfigError(f"refit needs the builder. {lack}") from None
    ends = [*(trial.inherited for trial in ancestry[1:]), _epochs_of_weights(best)]
    scorer = stored_search.require_scorer("refit") if settings.has_scorer else None
    validation = Arguments.validation
    with suppress(ValueError):  # a fraction gives the same files, which need not be written again
        validation = float(state.fingerprint.get("validation", ""))
    rules = {name: "drop" if c.drop else c.strategy or c.fill for name, c in layout.columns.items()}
    if options.get("keep") == "best" or options.get("warm_start") is not None:
        raise ConfigError("A refit has no score and one point, so it takes no keep or warm_start.")
    searchs_own: dict[str, Any] = {
        "mode": state.mode,
        "seed": settings.seed,
        "shuffle": "never" if settings.in_order else settings.shuffle,
        "visit_order": settings.visit_order,
        "missing": {name: rule for name, rule in rules.items() if rule is not None},
        "epochs_per_pass": settings.epochs_per_pass,
        "fuse": "auto" if settings.fuse else False,
        "tensorboard": False,
    }
    builder = _add_estimator(code)
    legs: list[tuple[Point, int]] = [({"": number}, end) for number, end in enumerate(ends)]
    planned = max((epoch.planned_epochs or 0 for epoch in best.models[0].epochs), default=0)
    arguments = RefitSearch(
        backend or stored_search.backend or LocalBackend(),
        stored_search.folder.store,
        _restore_ids(builder, [trial.id for trial in ancestry], data_parallel),
        hp_choice([code.params(trial.point) for trial in ancestry]),
        len(ancestry),
        planned or state.limits.num_epochs,  # schedules plan by it; the legs say how far to train
        scorer or settings.metric,
        validation,
        layout.labels,
        layout.features,
        **searchs_own | options,
    )
    searcher = Searcher(lambda *_: Retracing(legs), lambda: f"RefitSearch(epochs={ends})")
    search = SearchDefinition(searcher, arguments, verbose, FromWholeTable)
    launch = search.launch(result_of)

    def examine(own: UserCode, witnesses: list[Witness]) -> Testimony:
        spec = make_spec(state, frameworks.packed(own, launch.setup), tuple(launch.setup))
        folder = stored_search.folder
        return examine_on_worker(search.request, launch.setup, spec, folder, witnesses)

    with search.request.engine.head_start(launch.setup):
        require_same_builder(stored_search, state, "refit", examine)
        result = launch.run(search.make_provider(data), search.verbose)
    last = result.trials[-1]
    if last.error or len(result.trials) < len(ancestry) or result.status != "completed":
        raise SearchFailed(f"The refit did not reach its end. {last.error or 'Its time ran out.'}")
    return get_trained_model(last)


def _epochs_of_weights(trial: TrialRecord) -> int:
    """How many epochs of training the trial's final weights have had.

    Fewer than it trained for, if its best epoch was kept, or a callback restored an earlier one.
    For folds it is their mean.
    """
    if trial.best_epoch:
        return trial.best_epoch
    return max(round(fmean(map(_find_restored_epoch, trial.models))), trial.inherited + 1)


def _find_restored_epoch(model: ModelRecord) -> int:
    """Find the epoch whose loss the stored weights have; failing that, the last."""
    final = (model.rescored or {}).get("val_loss", math.nan)
    losses = {n: epoch.logs.get("val_loss", math.nan) for n, epoch in enumerate(model.epochs, 1)}
    # Met in another order, the same partitions give a sum that is rounded otherwise.
    alike = [
        n for n in losses if n > model.inherited and math.isclose(losses[n], final, rel_tol=1e-4)
    ]
    return min(reversed(alike), key=lambda n: abs(losses[n] - final), default=len(model.epochs))


def _add_estimator(code: UserCode) -> Builder:
    """Wrap the builder, to put an Estimator around a compiled model that it returns."""
    builder, names = code.builder, frameworks.find_used(code)

    @functools.wraps(builder)
    def build(params: dict[str, Any], **extras: Any) -> Any:
        return as_estimator(builder(params, **extras), names)

    return build


def _restore_ids(builder: Builder, ids: list[int], data_parallel: DataParallel | None) -> Builder:
    """Wrap the builder, to tell it the ids that the trials had in their own search.

    The code of `build`, and what it encloses, is in a stored refit's fingerprint. Change neither.
    """
    if not isinstance(data_parallel, DataParallel | None):
        raise ConfigError(f"data_parallel must be a DataParallel; got {data_parallel!r}.")

    @functools.wraps(builder)  # so that it still asks for `summary` and `trial_id`
    def build(params: dict[str, Any], **extras: Any) -> Any:
        if "trial_id" in extras:
            extras["trial_id"] = ids[extras["trial_id"]]
        estimator = builder(params, **extras)
        estimator.data_parallel = data_parallel or estimator.data_parallel
        return estimator

    return build
