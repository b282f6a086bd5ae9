"""`cerebro show`."""

import time
from argparse import Namespace
from typing import Any

from rich import box
from rich.table import Table

from cerebro.cli.output import print_json
from cerebro.errors import ConfigError, StoreError
from cerebro.keras import card
from cerebro.storage.search_folder import search_names
from cerebro.storage.store import Store
from cerebro.tracking.progress import plain_console
from cerebro.tracking.standings import Standings, describe, headline, score_name, short
from cerebro.tune import ModelSelectionResult, load_result
from cerebro.tune.trial import Trial


def main(arguments: Namespace) -> None:
    store = Store(arguments.store)
    if arguments.name is None:
        if arguments.trial is not None:
            raise ConfigError("--trial needs the name of a search.")
        _searches(store, arguments.json)
        return
    result = load_result(store, arguments.name)
    if arguments.trial is not None:
        _trial(trial_of(result, arguments.trial), arguments.json)
    elif arguments.json:
        ranked = sorted(result.trials, key=lambda trial: result._state.cost(trial.score))
        print_json(summary_of(result) | {"trials": [*map(_fields, ranked)]})
    else:
        console, state = plain_console(), result._state
        if _status(result) == "paused":
            for trial in state.active.values():
                trial.stage = "paused"
        console.print(
            f'Search "{result.name}" is {_status(result)}: {headline(state)}', soft_wrap=True
        )
        console.print(Standings.of(state, len(state.trials)).for_terminal())


def summary_of(result: ModelSelectionResult) -> dict[str, Any]:
    best, folder = next(iter(result._state.ranking()), None), result._archive.folder
    archive = f"{best.model}/{card.ARCHIVE}" if best else None
    return {
        "name": result.name,
        "status": _status(result),
        "best_trial": best.id if best else None,
        "best_params": best.params if best else None,
        "best_score": best.score if best else None,
        "model_path": folder.path(archive) if archive and folder.exists(archive) else None,
    }


def trial_of(result: ModelSelectionResult, number: int | None) -> Trial:
    if number is None:
        return result.best_trial
    if number not in range(len(result.trials)):
        raise ConfigError(f"--trial must be from 0 to {len(result.trials) - 1}; got {number}.")
    return result.trials[number]


def _status(result: ModelSelectionResult) -> str:
    """An unfinished search that no driver holds is paused."""
    paused = result.status == "running" and not result._archive.folder.is_held()
    return "paused" if paused else result.status


def _searches(store: Store, as_json: bool) -> None:
    if not store.exists(store.prefix_path):
        raise ConfigError(f"There is no store at {store.prefix_path}.")
    table, summaries = _table("search", "status", "started", "trials", "epochs", "best"), []
    for name in search_names(store):
        try:
            result = load_result(store, name)
        except (ConfigError, StoreError) as error:  # one damaged search must not hide the others
            summaries.append({"name": name, "status": "unreadable", "error": str(error)})
            table.add_row(name, "unreadable")
            continue
        state, summary = result._state, summary_of(result)
        summaries.append(summary)
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(state.created_at))
        score = summary["best_score"]
        best = "" if score is None else f"{score_name(state)} {score:#.4g}"
        table.add_row(
            name,
            summary["status"],
            started,
            f"{len(state.trials)}",
            f"{state.epochs_trained}",
            best,
        )
    if as_json:
        print_json(summaries)
    else:
        plain_console().print(table if summaries else f"{store.prefix_path} has no searches.")


def _trial(trial: Trial, as_json: bool) -> None:
    if as_json:
        print_json(_fields(trial) | {"history": trial.history})
        return
    console, table = plain_console(), _table("epoch", *trial.history)
    console.print(f"Trial {trial.id} is {trial.status}: {describe(trial.params)}", soft_wrap=True)
    for epoch, values in enumerate(zip(*trial.history.values(), strict=True), 1):
        table.add_row(str(epoch), *map(short, values))
    for part in filter(None, (table if trial.history else None, trial.error)):
        console.print(part, soft_wrap=isinstance(part, str))


def _fields(trial: Trial) -> dict[str, Any]:
    names = ("id", "status", "score", "params", "parent", "val_rows", "row_set", "error")
    return {name: getattr(trial, name) for name in names} | {"epochs": len(trial.visits)}


def _table(*headings: str) -> Table:
    return Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
