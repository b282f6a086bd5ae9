"""A search's trials as a table, best first."""

from collections import Counter
from dataclasses import dataclass
from html import escape
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from cerebro.checks import counted
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.tracking.display.steps import format_duration
from cerebro.tracking.flattening import flat_params
from cerebro.tracking.outlook import assess_search

_STYLES = {"completed": "green", "running": "cyan", "failed": "red"}
_COLOURS = {"completed": "#2a9d4a", "running": "#1c8fc4", "failed": "#d64545"}


@dataclass(frozen=True)
class Standings:
    """The first rows of the table, as text. `more` counts the trials that are left out."""

    headings: list[str]
    rows: list[list[str]]
    params: list[dict[str, Any]]
    more: int

    @classmethod
    def of(cls, state: SearchState, most: int, active_first: bool = False) -> "Standings":
        trials = sorted(state.standings(), key=lambda trial: active_first and not trial.active)
        trials, marked = trials[:most], not state.comparable
        keeps_best, has_folds = state.settings.keep == "best", bool(state.num_folds)
        headings = ["trial", "status", "epochs", *["best"] * keeps_best, score_name(state)]
        headings += ["folds"] * has_folds + ["validated on"] * marked
        rows = [
            [str(trial.id), state.get_status(trial), str(len(trial.epochs))]
            + [str(trial.best_epoch or "")] * keeps_best
            + ["" if trial.score is None else f"{trial.score:#.4g}"]
            + [_describe_folds(trial)] * has_folds
            + [describe_rows(trial)] * marked
            for trial in trials
        ]
        return cls(headings, rows, varying(trials), len(state.trials) - len(trials))

    def for_terminal(self) -> Table:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for heading in self.headings:
            table.add_column(Text(heading), justify="left" if heading == "status" else "right")
        table.add_column("parameters", overflow="fold")
        for (number, status, *rest), params in zip(self.rows, self.params, strict=True):
            table.add_row(
                number, Text(status, _STYLES.get(status, "dim")), *rest, Text(describe(params))
            )
        table.caption = f"and {self.more:,} more" if self.more else None
        return table

    def as_html(self, title: str) -> str:
        names = list(dict.fromkeys(name for params in self.params for name in params))
        lines = ["".join(f"<th>{escape(heading)}</th>" for heading in self.headings + names)]
        for row, params in zip(self.rows, self.params, strict=True):
            cells = [escape(text) for text in row + [short(params.get(n, "")) for n in names]]
            cells[1] = f'<span style="color:{_COLOURS.get(row[1], "gray")}">{cells[1]}</span>'
            lines.append("".join(f"<td>{cell}</td>" for cell in cells))
        body = "".join(f"<tr>{line}</tr>" for line in lines[1:])
        return (
            f"<p><b>{escape(title)}</b></p><table><thead><tr>{lines[0]}</tr></thead>"
            f"<tbody>{body}</tbody></table>{f'<p>and {self.more:,} more</p>' if self.more else ''}"
        )


def varying(trials: list[TrialRecord]) -> list[dict[str, Any]]:
    """The parameters of each trial, less those that all of several trials share."""
    flat = [flat_params(trial.params) for trial in trials]
    shared = Counter((name, repr(value)) for params in flat for name, value in params.items())
    return [
        {n: v for n, v in params.items() if len(flat) == 1 or shared[n, repr(v)] < len(flat)}
        for params in flat
    ]


def headline(state: SearchState, is_driven: bool = False) -> str:
    """One line on a search: its trials by status, its epochs, its time, and what is left."""
    counts = Counter(map(state.get_status, state.trials))
    if not counts:
        return "Starting workers"
    summary = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    outlook, took = assess_search(state, is_driven), format_duration(state.elapsed)
    if is_driven and outlook.fraction and not state.ended:
        left = outlook.seconds_left and f", about {format_duration(outlook.seconds_left)} left"
        return f"{summary}; {int(100 * outlook.fraction)}% in {took}{left or ''}"
    return f"{summary}; {counted(state.epochs_trained, 'epoch')} in {took}"


def score_name(state: SearchState) -> str:
    return f"val_{state.settings.metric.removeprefix('val_')}"


def describe_rows(trial: TrialRecord) -> str:
    """Which rows the trial was last validated on, in a few words."""
    epoch = trial.last_epoch
    return f"{epoch.val_rows:,} rows, set {epoch.row_set[:4]}" if epoch.row_set else ""


def _describe_folds(trial: TrialRecord) -> str:
    """The folds' scores, or the range of many."""
    scores = trial.fold_scores or []
    if len(scores) > 5:
        return f"{min(scores):#.3g} to {max(scores):#.3g}"
    return " ".join(f"{score:#.3g}" for score in scores)


def describe(params: dict[str, Any]) -> str:
    return ", ".join(f"{name}={short(value)}" for name, value in params.items())


def short(value: Any) -> str:
    """A value as text for a table's cell, with numbers rounded and long text cut."""
    if isinstance(value, dict):
        return f"{{{describe(value)}}}"
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 40 else f"{text[:37]}..."
