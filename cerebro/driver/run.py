"""One run of a locked search: get its data and workers ready, drive it, and report failures."""

import logging
import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from cerebro.backend.engine import Engine
from cerebro.checks import counted, listed
from cerebro.driver.actions import ActionQueue
from cerebro.driver.checkpoints import Checkpoints
from cerebro.driver.loop import Driver
from cerebro.driver.providers import DataProvider
from cerebro.driver.requirements import (
    DataRequirements,
    check_epochs_per_pass,
    fault_in_own_columns,
)
from cerebro.driver.resuming.locking import LockedSearch, is_finished, record
from cerebro.driver.worker_group import WorkerGroup
from cerebro.errors import CerebroError, ConfigError, DamagedData, DataError, SearchFailed
from cerebro.events import EarlierTrial, Limits, SearchCreated, Settings
from cerebro.layout import column_names
from cerebro.scheduling.discards import plan_discards
from cerebro.scheduling.policies.base import Policy
from cerebro.scheduling.scheduler import Scheduler
from cerebro.scheduling.state import SearchState
from cerebro.space.tree import Space
from cerebro.storage.search_folder import SearchFolder
from cerebro.tracking.listener import Listener
from cerebro.training.frameworks import Setup
from cerebro.training.spec import SearchSpec
from cerebro.usercode.code import PackedCode
from cerebro.worker.messages import OpenSearch

_log = logging.getLogger("cerebro")


@dataclass(frozen=True)
class Request:
    """What the user asked of a search, checked."""

    engine: Engine
    space: Space
    policy: Policy
    settings: Settings
    limits: Limits
    requirements: DataRequirements
    max_retries: int
    checkpoint_every: Literal["hop", "epoch"]
    hop_timeout_s: float | None
    warm_start: Callable[[], tuple[EarlierTrial, ...] | None] = lambda: None
    keep_models: int | None = None


def run(
    request: Request,
    code: PackedCode,
    setup: Setup,
    provider: DataProvider,
    locked: LockedSearch,
    fingerprint: dict[str, str],
    listeners: Sequence[Listener],
    action_queue: ActionQueue | None,
    say: Callable[[str], None],
    resamples: bool,
) -> SearchState:
    """Run the search, and return its state once it has a winner or its user has halted it.

    Otherwise it raises why there is no winner. Without an `action_queue` nobody could resume what
    is paused, so the run does that itself. `resamples` is as in `SearchSpec`.
    """
    engine, folder, state = request.engine, locked.folder, locked.stored
    if state and (is_resting(state, action_queue) or is_finished(state, request.limits)):
        provider.confirm(state)
        if discarded := plan_discards(state, request.keep_models):
            record(folder, state, discarded)
            Checkpoints(folder, state).sweep()
        _warn_of_extensions(state)
        return state
    earlier_failures = len(state.failures) if state else 0
    earlier_trials = None if state else request.warm_start()
    journal, plan = folder.journal(), engine.plan()
    with ExitStack() as stack:
        # Where they can, workers load their framework while the data is prepared.
        pool = None if engine.shares_slots else stack.enter_context(engine.workers(plan, setup))
        if state:
            layout = provider.restore(state)
        else:
            layout = provider.lay_out(plan.workers)
            check_epochs_per_pass(layout, request.settings.epochs_per_pass)
            own = layout.keeping(column_names(layout.features, layout.labels))
            created = SearchCreated(
                folder.name, fingerprint, request.settings, own, earlier_trials, at=time.time()
            )
            journal.clear()
            folder.delete_models()
            journal.append([created])
            state = SearchState(created)
        provider.close()
        partitions = len(state.layout.train.partitions)
        if state.runs and partitions < plan.workers:
            _log.warning(
                "This search has %d partitions, so only as many workers train.", partitions
            )
        _warn_if_space_is_small(request)
        pool = pool or stack.enter_context(engine.workers(plan, setup))
        epochs = request.limits.num_epochs
        settings = replace(state.settings, fuse=request.settings.fuse)
        spec = SearchSpec(
            code, settings, layout, epochs, tuple(setup), resamples, provider.datasets
        )
        opening = make_opening(request, spec, folder)
        workers = stack.enter_context(WorkerGroup(pool, opening, engine.options.verbose > 0, say))
        scheduler = Scheduler(
            state, request.space, request.policy, workers.size, request.max_retries
        )
        every_hop = request.checkpoint_every == "hop"
        try:
            parts = folder, journal, scheduler, workers, listeners, every_hop, action_queue
            Driver(*parts, layout=layout, keep_models=request.keep_models).run(
                request.limits, settings.fuse
            )
        except DamagedData:
            provider.distrust(layout)
            raise
    if state.status == "failed":
        raise explain_failure(state)
    if state.failures[earlier_failures:]:
        first = state.failures[earlier_failures]
        _log.warning(
            "%d of %d trials failed; each has its .error. The first was trial %d: %s",
            *(len(state.failures), len(state.trials), first.id, first.error),
        )
    elif state.failures:
        _log.warning(
            "Failed in an earlier run, and not tried again: %s.", counted(earlier_failures, "trial")
        )
    _warn_of_extensions(state)
    return state


def is_resting(state: SearchState, action_queue: ActionQueue | None) -> bool:
    """Whether a run leaves the search paused, for its user to resume."""
    return action_queue is not None and state.status == "paused" and not state.has_work


def make_opening(request: Request, spec: SearchSpec, folder: SearchFolder) -> OpenSearch:
    engine, cwd, path = request.engine, str(Path.cwd()), list(map(str, sys.path))
    environment = dict(os.environ) if engine.passes_on_environment else None
    reading, timeout_s = engine.options.reading, request.hop_timeout_s
    return OpenSearch(spec, folder, reading, cwd, path, timeout_s, environment)


def _warn_if_space_is_small(request: Request) -> None:
    if (limits := request.policy.attainable(request.limits)) != request.limits:
        _log.warning(
            "num_models is %d, but the space has only %s, and none is trained twice. To repeat "
            'them, add a dimension, such as "repeat": hp_choice(range(3)).',
            *(request.limits.num_models, counted(limits.num_models, "point")),
        )


def _warn_of_extensions(state: SearchState) -> None:
    if undone := [trial for trial in state.trials if trial.extension_error]:
        _log.warning(
            "The extension of %s failed; each has its .error. To try again, raise num_epochs, or "
            "extend the trial. The first was trial %d: %s",
            *(counted(len(undone), "trial"), undone[0].id, undone[0].extension_error),
        )


def no_single_winner(state: SearchState) -> ConfigError:
    """The error for a user who asks for the best trial, when trials saw different rows."""
    leaders = [ranking[0] for ranking in state.rankings().values()]
    each = [f"trial {t.id} on {t.last_epoch.val_rows or 0:,} rows" for t in leaders[:5]]
    is_own = state.layout.indexing and state.layout.indexing.own
    hint = " If the builder splits its data at random, give that a seed." if is_own else ""
    return ConfigError(
        f'The trials of "{state.name}" were validated on different rows or labels, so their scores '
        f"do not say which is best. Each set has its own winner: {', '.join(each)}"
        f"{' and more' if len(leaders) > 5 else ''}. Take one from result.best_trials, or name it "
        f"by its number.{hint}"
    )


def explain_failure(state: SearchState) -> CerebroError:
    """The error to raise for a search that has no winner.

    A mistake that sank every trial is the user's mistake, and is raised as that.
    """
    if state.refusal:
        return ConfigError(state.refusal)
    if not state.failures:
        folds = (fold for trial in state.trials for fold in trial.folds)
        lacking = sorted({fold.fold or 0 for fold in folds if state.cost(fold.score) == math.inf})
        where = f" Fold {listed(lacking)} gave none, so try another split." if lacking else ""
        return SearchFailed(
            f'No trial has a finite "{state.settings.metric}", so none can win.{where} A metric '
            "such as AUC has no value if all validation rows are of one class."
        )
    first = state.failures[0]
    if first.blame in ("config", "data"):
        return (ConfigError if first.blame == "config" else DataError)(first.error)
    lists = [name for name, value in first.params.items() if isinstance(value, list)]
    hint = ""
    if lists and not first.point:
        hint = f"\nA list is a constant. To search over {listed(lists)}, use hp_choice([...])."
    elif not first.params and "\nKeyError" in str(first.error):
        hint = "\nWith no search space, as in train, the builder gets an empty dict."
    failure = (
        f"No trial succeeded; {len(state.failures)} failed. The first was trial {first.id}, with "
        f"{first.params}:\n{first.error}{hint}"
    )
    if not state.has_begun and (fault := fault_in_own_columns(state.layout)):
        return DataError(f"{fault} That is not all. {failure}")
    return SearchFailed(failure)
