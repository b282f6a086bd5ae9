"""Asking a worker whether a stored search's builder still builds what it did."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cerebro.driver.run import Request, make_opening
from cerebro.driver.worker_group import WorkerGroup
from cerebro.errors import StoreError
from cerebro.scheduling.state import SearchState
from cerebro.storage.search_folder import SearchFolder
from cerebro.training.builds.witnesses import Testimony, Witness
from cerebro.training.frameworks import Setup
from cerebro.training.spec import SearchSpec
from cerebro.usercode.code import UserCode
from cerebro.worker.messages import Examine


def list_witnesses(state: SearchState) -> list[Witness]:
    fold = 0 if state.num_folds else None
    return [
        Witness(number, fold, state.trials[number].point, inventory)
        for number, inventory in state.builds.witnesses.items()
    ]


def make_spec(
    state: SearchState, code: Callable[[], UserCode], names: tuple[str, ...]
) -> SearchSpec:
    """Enough to build the trials that have begun, even if their rows are gone."""
    return SearchSpec(code, state.settings, state.layout, state.limits.num_epochs, names)


@contextmanager
def start_workers(
    request: Request, setup: Setup, spec: SearchSpec, folder: SearchFolder
) -> Iterator[WorkerGroup]:
    """Start workers on a stored search, with the files and devices that a run would have."""
    engine, opening = request.engine, make_opening(request, spec, folder)
    with (
        engine.workers(engine.plan(), setup, leave_early_ones=True) as pool,
        WorkerGroup(pool, opening, False, lambda note: None) as workers,
    ):
        yield workers


def examine_on_worker(
    request: Request, setup: Setup, spec: SearchSpec, folder: SearchFolder, witnesses: list[Witness]
) -> Testimony:
    """Build the witnesses where they were built before."""
    limit_s = (request.hop_timeout_s or 1e6) * 2 * len(witnesses)
    for _ in range(request.max_retries + 1):
        with start_workers(request, setup, spec, folder) as workers:
            while not workers.idle:
                workers.next_signal(math.inf)
            question = Examine(workers.idle[0], witnesses)
            testimony: Testimony | None = workers.ask(question, time.monotonic() + limit_s)
        if testimony:
            return testimony
    return Testimony(witnesses[0].trial, error="It ended its worker, or ran for too long.")


def describe_testimony(testimony: Testimony, name: str) -> list[str]:
    """The differences that it found, as phrases. Raises if the builder could not be run."""
    if testimony.error is not None:
        raise StoreError(
            f'Trial {testimony.trial} of "{name}" trained in an earlier run, but cannot be built '
            "here. All that it stored is kept: run the search with the libraries and files that it "
            f'had then, or read it with load_result(store, "{name}"). The cause:\n{testimony.error}'
        )
    return [testimony.difference] if testimony.difference else []
