"""A live table in a terminal, plain lines elsewhere, and the final standings."""

import time
from collections import Counter
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from cerebro import events
from cerebro.scheduling.state import SearchState
from cerebro.tracking.listener import ends_epoch, ends_trial
from cerebro.tracking.standings import describe, score_name, standings

_FINAL_ROWS = 20
_REDRAW_S = 0.2


class Progress:
    """`verbose` 0 shows nothing, 1 what suits the output, and 2 a line for every epoch."""

    def __init__(self, verbose: int) -> None:
        self._verbose = verbose
        self._console = Console(highlight=False, markup=False, emoji=False, quiet=not verbose)
        self._live: Live | None = None
        self._drawn = 0.0
        if not self._console.is_terminal:
            self._console.width = 160

    def __enter__(self) -> Self:
        if self._verbose == 1 and self._console.is_interactive:
            self._live = Live(Spinner("dots", "Preparing"), console=self._console, transient=True)
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._live.stop()

    def hear(self, event: events.Event, state: SearchState) -> None:
        if isinstance(event, events.RunStarted):
            layout, verb = state.layout, "Resuming search" if state.runs > 1 else "Search"
            self._say(
                f'{verb} "{state.name}": {state.limits.num_models:,} trials of up to '
                f"{state.limits.num_epochs} epochs, on {layout.train.rows:,} training and "
                f"{layout.val.rows:,} validation rows in {len(layout.train.partitions)} partitions"
            )
        if self._live:
            self._draw(self._live, state, urgent=not isinstance(event, events.HopFinished))
        elif isinstance(event, events.TrialEvent):
            trial = state.trials[event.trial]
            if ends_epoch(event) is not None:
                score = f"{score_name(state)} {trial.epochs[-1].score:#.4g}"
                self._say(f"trial {trial.id} epoch {len(trial.epochs)}: {score}")
            if ends_trial(event, state):
                self._say(f"trial {trial.id} {trial.status}: {describe(trial.params)}")

    def conclude(self, state: SearchState) -> None:
        best = state.ranking()[0]
        self._console.print(standings(state, _FINAL_ROWS))
        self._say(
            f'Best of "{state.name}": trial {best.id}, {score_name(state)} {best.score:#.4g}, '
            f"with {describe(best.params) or 'no parameters'}"
        )

    def _say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)

    def _draw(self, live: Live, state: SearchState, urgent: bool) -> None:
        if time.monotonic() - self._drawn < _REDRAW_S and not (urgent and len(state.trials) < 100):
            return
        self._drawn = time.monotonic()
        counts = Counter(trial.status for trial in state.trials)
        summary = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
        headline = f"{summary}; {state.epochs_trained:,} epochs in {state.elapsed:.0f} s"
        rows = max(3, min(_FINAL_ROWS, self._console.height - 8))
        live.update(
            Group(
                Spinner("dots", Text(headline if summary else "Starting workers")),
                standings(state, rows, active_first=True),
            )
        )
