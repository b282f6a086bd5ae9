"""`cerebro show`: print a store's searches, a search's trials, or a trial's history."""

import time
from argparse import Namespace
from typing import Any

from rich import box
from rich.filesize import decimal
from rich.table import Table

from cerebro.checks import counted
from cerebro.cli.chosen import choose_trial
from cerebro.cli.output import open_existing, print_json, say
from cerebro.credentials import hide_credentials
from cerebro.driver.housekeeping import add_sizes, list_tables
from cerebro.errors import ConfigError, StoreError
from cerebro.jobs.reports import describe_trial, summarize_search
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.status import search_status
from cerebro.scheduling.trial import TrialRecord
from cerebro.storage.open_store import OpenStore
from cerebro.storage.search_folder import SearchFolder, search_names
from cerebro.tracking.display.progress import plain_console
from cerebro.tracking.display.standings import Standings, describe, headline, score_name, short
from cerebro.tracking.display.steps import StepsTable, describe_steps
from cerebro.tracking.outlook import assess_search, assess_trial
from cerebro.tune.result import get_journal, load_result


def main(arguments: Namespace) -> None:
    if arguments.name is None:
        if arguments.trial is not None:
            raise ConfigError("--trial needs the name of a search.")
        _searches(open_existing(arguments.store), arguments.json)
        return
    result = load_result(arguments.store, arguments.name)
    folder, state = get_journal(result)
    is_driven = search_status(state, folder.is_locked) == "running"
    if arguments.trial is not None:
        trial = state.trials[choose_trial(result, arguments.trial).id]
        _trial(state, trial, is_driven, arguments.json)
    elif arguments.json:
        trials = [describe_trial(state, trial, is_driven) for trial in state.standings()]
        left = assess_search(state, is_driven).seconds_left
        details = {"seconds_left": left, "bytes": add_sizes(folder.list_files()), "trials": trials}
        print_json(summarize_search(folder, state) | details)
    else:
        console, standing = plain_console(), headline(state, is_driven)
        console.print(f'Search "{state.name}" is {state.status}: {standing}', soft_wrap=True)
        console.print(Standings.of(state, len(state.trials)).for_terminal())
        if steps := StepsTable.of(state, len(state.trials), is_driven):
            console.print("", steps.for_terminal())
        say(f"It takes {decimal(add_sizes(folder.list_files()))} in the store.")


def _searches(store: OpenStore, as_json: bool) -> None:
    table = _table("search", "status", "started", "trials", "epochs", "best", "size")
    summaries: list[dict[str, Any]] = []
    for name in search_names(store):
        size = add_sizes(SearchFolder(store, name).list_files())
        try:
            result = load_result(store, name)
        except (ConfigError, StoreError) as error:  # one damaged search must not hide the others
            summaries.append(
                {"name": name, "status": "unreadable", "error": str(error), "bytes": size}
            )
            table.add_row(name, "unreadable", "", "", "", "", decimal(size))
            continue
        folder, state = get_journal(result)
        summary = summarize_search(folder, state)
        summaries.append(summary | {"bytes": size})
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
            decimal(size),
        )
    if as_json:
        print_json(summaries)
        return
    plain_console().print(table if summaries else f"{store.prefix_path} has no searches.")
    if tables := list_tables(store):
        size = sum(map(add_sizes, tables.values()))
        say(f"\nBeside them: {counted(len(tables), 'prepared table')}, of {decimal(size)}.")


def _trial(state: SearchState, trial: TrialRecord, is_driven: bool, as_json: bool) -> None:
    if as_json:
        print_json(describe_trial(state, trial, is_driven) | {"history": trial.history})
        return
    console, table = plain_console(), _table("epoch", *trial.history)
    status = state.get_status(trial)
    console.print(
        f"Trial {trial.id} is {status}: {hide_credentials(describe(trial.params))}", soft_wrap=True
    )
    if outlook := assess_trial(trial, is_driven):
        console.print(f"At {describe_steps(outlook)}", soft_wrap=True)
    for epoch, values in enumerate(zip(*trial.history.values(), strict=True), 1):
        table.add_row(str(epoch), *map(short, values))
    for part in filter(
        None, (table if trial.history else None, hide_credentials(trial.failure or ""))
    ):
        console.print(part, soft_wrap=isinstance(part, str))


def _table(*headings: str) -> Table:
    return Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
