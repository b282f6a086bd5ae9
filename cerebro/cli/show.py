"""`cerebro show`: print a store's searches, a search's trials, or a trial's history."""

import time
from argparse import Namespace

from rich import box
from rich.table import Table

from cerebro.cli.chosen import choose_trial
from cerebro.cli.output import print_json
from cerebro.credentials import hide_credentials
from cerebro.errors import ConfigError, StoreError
from cerebro.jobs.reports import describe_trial, summarize_search
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.storage.search_folder import search_names
from cerebro.storage.store import Store, opened
from cerebro.tracking.display.progress import plain_console
from cerebro.tracking.display.standings import Standings, describe, headline, score_name, short
from cerebro.tune.result import get_journal, load_result


def main(arguments: Namespace) -> None:
    store = Store(arguments.store)
    if arguments.name is None:
        if arguments.trial is not None:
            raise ConfigError("--trial needs the name of a search.")
        _searches(store, arguments.json)
        return
    result = load_result(store, arguments.name)
    folder, state = get_journal(result)
    if arguments.trial is not None:
        _trial(state, state.trials[choose_trial(result, arguments.trial).id], arguments.json)
    elif arguments.json:
        trials = [describe_trial(state, trial) for trial in state.standings()]
        print_json(summarize_search(folder, state) | {"trials": trials})
    else:
        console = plain_console()
        console.print(f'Search "{state.name}" is {state.status}: {headline(state)}', soft_wrap=True)
        console.print(Standings.of(state, len(state.trials)).for_terminal())


def _searches(store: Store, as_json: bool) -> None:
    if not opened(store).exists(store.prefix_path):
        raise ConfigError(f"There is no store at {store.prefix_path}.")
    table, summaries = _table("search", "status", "started", "trials", "epochs", "best"), []
    for name in search_names(opened(store)):
        try:
            result = load_result(store, name)
        except (ConfigError, StoreError) as error:  # one damaged search must not hide the others
            summaries.append({"name": name, "status": "unreadable", "error": str(error)})
            table.add_row(name, "unreadable")
            continue
        folder, state = get_journal(result)
        summary = summarize_search(folder, state)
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


def _trial(state: SearchState, trial: TrialRecord, as_json: bool) -> None:
    if as_json:
        print_json(describe_trial(state, trial) | {"history": trial.history})
        return
    console, table = plain_console(), _table("epoch", *trial.history)
    status = state.get_status(trial)
    console.print(
        f"Trial {trial.id} is {status}: {hide_credentials(describe(trial.params))}", soft_wrap=True
    )
    for epoch, values in enumerate(zip(*trial.history.values(), strict=True), 1):
        table.add_row(str(epoch), *map(short, values))
    for part in filter(
        None, (table if trial.history else None, hide_credentials(trial.failure or ""))
    ):
        console.print(part, soft_wrap=isinstance(part, str))


def _table(*headings: str) -> Table:
    return Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
