"""A live table in a terminal or a notebook, plain lines elsewhere, and the final standings."""

import io
import logging
import math
import sys
import time
from typing import Any, Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from cerebro import events
from cerebro.checks import counted
from cerebro.scheduling.state import SearchState
from cerebro.tracking.display.standings import (
    Standings,
    describe,
    describe_rows,
    headline,
    score_name,
)
from cerebro.tracking.display.steps import StepsTable
from cerebro.tracking.listener import ends_epoch, ends_trial

_ROWS = 20
_STEP_ROWS = 8
_REDRAW_S = 0.25
_LEAST_QUIET_S, _MOST_QUIET_S = 5.0, 300.0

_log = logging.getLogger("cerebro")


class ProgressDisplay:
    """A listener that shows a search's progress on standard output.

    `verbose` 0 shows nothing, 1 what suits the output, and 2 a line for every epoch, and
    now and then within a long one.
    """

    def __init__(self, verbose: int) -> None:
        self._verbose = verbose
        self._console = plain_console(quiet=not verbose)
        self._live: _InTerminal | _InNotebook | None = None
        self._drawn = 0.0
        self._started_at = self._told_at = 0.0  # by the journal's clock
        self._reasons_given: set[str] = set()

    def __enter__(self) -> Self:
        if self._verbose == 1 and _in_notebook():
            self._live = _InNotebook()
        elif self._verbose == 1 and self._console.is_interactive:
            self._live = _InTerminal(self._console)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._live.stop()

    def hear(self, event: events.Event, state: SearchState) -> None:
        if isinstance(event, events.RunStarted):
            self._started_at = self._told_at = event.at
            self._reasons_given = set(state.reasons_to_be_alone)
            layout, verb = state.layout, "Resuming search" if state.runs > 1 else "Search"
            rows = f"{layout.train.rows:,} training and {layout.val.rows:,} validation rows"
            if not state.settings.held_out:
                rows = f"all {layout.train.rows:,} rows"
            elif layout.folds:
                rows = f"{len(layout.folds)} folds of {layout.rows:,} rows"
            if layout.indexing and layout.indexing.own:
                rows = "the Trainer's data sets"
            per_pass = state.settings.epochs_per_pass
            share = f" ({per_pass} to a pass)" if per_pass > 1 else ""
            self.say(
                f'{verb} "{state.name}": {counted(state.planned_trials, "trial")} of up to '
                f"{counted(state.limits.num_epochs, 'epoch')}{share}, on {rows} in "
                f"{counted(len(layout.train.partitions), 'partition')}"
            )
        if isinstance(event, events.HopFinished) and event.outcome.alone:
            self._explain_alone(event.trial, event.outcome.alone, state)
        if self._live:
            is_routine = isinstance(event, events.HopFinished | events.StepsTaken)
            urgent = not is_routine and len(state.trials) < 100
            if urgent or time.monotonic() - self._drawn > _REDRAW_S:
                self._drawn = time.monotonic()
                self._live.draw(state)
        elif isinstance(event, events.TrialEvent):
            trial = state.trials[event.trial]
            if ends_epoch(event, state):
                name, value = score_name(state), trial.epochs[-1].score
                if not state.settings.held_out:
                    name, value = "train_loss", trial.epochs[-1].logs.get("train_loss", math.nan)
                self.say(f"trial {trial.id} epoch {len(trial.epochs)}: {name} {value:#.4g}")
                self._told_at = event.at
            elif isinstance(event, events.StepsTaken) or _ends_training_hop(event):
                self._tell_steps(event.at, state)
            if ends_trial(event, state):
                params = f": {describe(trial.params)}" if trial.params else ""
                self.say(f"trial {trial.id} {trial.status}{params}")

    def _tell_steps(self, now: float, state: SearchState) -> None:
        """Break a silence that has lasted a third of the run so far, or five minutes."""
        quiet_s = min(max((now - self._started_at) / 3, _LEAST_QUIET_S), _MOST_QUIET_S)
        if now - self._told_at < quiet_s:
            return
        if lines := StepsTable.of(state, _STEP_ROWS, _is_running(state)).as_lines():
            self._told_at = now
            self.say("\n".join([*lines, headline(state, is_driven=True)]))

    def _explain_alone(self, trial: int, reason: str, state: SearchState) -> None:
        """Give a new reason, unless the search has no two models that could train together."""
        has_others = state.settings.held_out and (state.planned_trials > 1 or state.num_folds)
        if reason in self._reasons_given or not has_others:
            return
        self._reasons_given.add(reason)
        line = f"Trial {trial} trains alone, as do any others like it: {reason}."
        if self._verbose:
            self.say(line)
        else:
            _log.info("%s", line)

    def conclude(self, state: SearchState) -> None:
        """Show the final standings, and the best trial of each set of rows."""
        winners = [ranking[0] for ranking in state.rankings().values()]
        if not winners:
            return
        if isinstance(self._live, _InNotebook):
            self._live.draw(state)
        else:
            self._console.print(Standings.of(state, _ROWS).for_terminal())
        for best in winners[:_ROWS]:
            rows = "" if state.comparable else f" on {describe_rows(best)}"
            score = "no score" if best.score is None else f"{score_name(state)} {best.score:#.4g}"
            self.say(
                f'Best of "{state.name}"{rows}: trial {best.id}, {score}, '
                f"with {describe(best.params) or 'no parameters'}"
            )

    def say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)


class _InTerminal:
    """The live table in a terminal, which is erased when the run ends."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(Spinner("dots", "Preparing"), console=console, transient=True)
        self._live.start()

    def draw(self, state: SearchState) -> None:
        room, is_running = self._console.height - 8, _is_running(state)
        steps = StepsTable.of(state, max(1, min(_STEP_ROWS, room // 3)), is_running)
        below: list[RenderableType] = ["", steps.for_terminal()] if steps else []
        rows = max(3, min(_ROWS, room - (len(steps) + 3 if steps else 0)))
        table = Standings.of(state, rows, active_first=True).for_terminal()
        title = Spinner("dots", Text(headline(state, is_running)))
        self._live.update(Group(title, table, *below))

    def stop(self) -> None:
        self._live.stop()


class _InNotebook:
    """The live table in a notebook: one output that is replaced, which needs no widgets."""

    def __init__(self) -> None:
        self._state: SearchState | None = None
        self._handle = sys.modules["IPython"].display.display(
            _display_data("Preparing", "Preparing"), raw=True, display_id=True
        )

    def draw(self, state: SearchState) -> None:
        self._state = state
        self._show(state, _is_running(state))

    def stop(self) -> None:
        """The output stays, so it must not go on saying that an interrupted search is training."""
        if self._state:
            self._show(self._state, is_running=False)

    def _show(self, state: SearchState, is_running: bool) -> None:
        title, steps = headline(state, is_running), StepsTable.of(state, _ROWS, is_running)
        tables = Standings.of(state, _ROWS, active_first=True).as_html(title) + steps.as_html()
        self._handle.update(_display_data("\n".join([title, *steps.as_lines()]), tables), raw=True)


def plain_console(quiet: bool = False) -> Console:
    """A console that prints users' text as it is, and wraps no table in a log file."""
    if isinstance(sys.stdout, io.TextIOWrapper) and "utf" not in sys.stdout.encoding.lower():
        sys.stdout.reconfigure(errors="backslashreplace")  # an accent must not end a search
    console = Console(highlight=False, markup=False, emoji=False, quiet=quiet, force_jupyter=False)
    if not console.is_terminal or _in_notebook():
        console.width = 160
    return console


def _is_running(state: SearchState) -> bool:
    return state.status == "running"


def _ends_training_hop(event: events.Event) -> bool:
    return isinstance(event, events.HopFinished) and event.kind == "train"


def _display_data(text: str, html: str) -> dict[str, str]:
    return {"text/plain": text, "text/html": html}


def _in_notebook() -> bool:
    ipython: Any = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
