"""A search's trials as a table, best first."""

from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord

_STYLES = {"completed": "green", "running": "cyan", "failed": "red"}


def standings(state: SearchState, most: int, active_first: bool = False) -> Table:
    def place(trial: TrialRecord) -> tuple[bool, float]:
        return active_first and not trial.active, state.cost(trial.score)

    trials = sorted(state.trials, key=place)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("trial", justify="right")
    table.add_column("status")
    table.add_column("epochs", justify="right")
    table.add_column(Text(score_name(state)), justify="right")
    marked = not state.comparable
    if marked:
        table.add_column("validated on", justify="right")
    table.add_column("parameters", overflow="fold")
    for trial in trials[:most]:
        table.add_row(
            str(trial.id),
            Text(trial.status, _STYLES.get(trial.status, "dim")),
            str(len(trial.epochs)),
            "" if trial.score is None else f"{trial.score:#.4g}",
            *([rows_of(trial)] if marked else []),
            Text(describe(trial.params)),
        )
    if len(trials) > most:
        table.caption = f"and {len(trials) - most:,} more"
    return table


def score_name(state: SearchState) -> str:
    return f"val_{state.settings.metric.removeprefix('val_')}"


def rows_of(trial: TrialRecord) -> str:
    epoch = trial.last_epoch
    return f"{epoch.val_rows:,} rows, set {epoch.row_set[:4]}" if epoch.row_set else ""


def describe(params: dict[str, Any]) -> str:
    return ", ".join(f"{name}={_short(value)}" for name, value in params.items())


def _short(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{describe(value)}}}"
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 40 else f"{text[:37]}..."
