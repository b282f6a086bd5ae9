"""The trials that are in the middle of training, as a table or as lines."""

from dataclasses import dataclass
from html import escape

from rich import box
from rich.progress_bar import ProgressBar
from rich.table import Table

from cerebro.scheduling.state import SearchState
from cerebro.tracking.outlook import TrialOutlook, assess_trial, find_latest_point

_HEADINGS = "trial", "steps", "loss", "learning rate", "steps/s", "time left"
_BAR_WIDTH = 12


@dataclass(frozen=True)
class StepsTable:
    """The running trials that reported last, by id. Those that train in moments are left out."""

    outlooks: dict[int, TrialOutlook]

    @classmethod
    def of(cls, state: SearchState, most: int, is_driven: bool) -> "StepsTable":
        trials = list(filter(find_latest_point, state.active.values()))
        trials.sort(key=lambda trial: find_latest_point(trial) or 0, reverse=True)
        outlooks = ((trial.id, assess_trial(trial, is_driven)) for trial in trials)
        shown = [(number, outlook) for number, outlook in outlooks if outlook][:most]
        return cls(dict(sorted(shown)))

    def __len__(self) -> int:
        return len(self.outlooks)

    def for_terminal(self) -> Table:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for heading in (_HEADINGS[0], "", *_HEADINGS[1:]):
            table.add_column(heading, justify="right", no_wrap=bool(heading))
        for number, each in self.outlooks.items():
            bar = each.planned_steps and ProgressBar(each.planned_steps, each.steps, _BAR_WIDTH)
            table.add_row(str(number), bar or "", *_format_cells(each))
        return table

    def as_html(self) -> str:
        if not self.outlooks:
            return ""
        head = "".join(f"<th>{text}</th>" for text in (_HEADINGS[0], "", *_HEADINGS[1:]))
        body = ""
        for number, each in self.outlooks.items():
            bar = f'<progress max="{each.planned_steps}" value="{each.steps}"></progress>'
            cells = [number, bar if each.planned_steps else "", *map(escape, _format_cells(each))]
            body += f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
        return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"

    def as_lines(self) -> list[str]:
        return [f"trial {number} {describe_steps(each)}" for number, each in self.outlooks.items()]


def describe_steps(outlook: TrialOutlook) -> str:
    """A phrase such as "step 40/200: loss 0.6931, learning rate 5e-05, 2.1 steps/s, 9 s left"."""
    steps, loss, rate, speed, left = _format_cells(outlook)
    parts = [loss and f"loss {loss}", rate and f"learning rate {rate}", f"{speed} steps/s"]
    parts.append(left if outlook.validating else left and f"{left} left")
    return f"step {steps}: {', '.join(filter(None, parts))}"


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def _format_cells(outlook: TrialOutlook) -> list[str]:
    planned = f"/{outlook.planned_steps:,}" if outlook.planned_steps else ""
    left = "" if outlook.seconds_left is None else format_duration(outlook.seconds_left)
    speed = outlook.steps_per_s
    return [
        f"{outlook.steps:,}{planned}",
        "" if outlook.loss is None else f"{outlook.loss:#.4g}",
        "" if outlook.learning_rate is None else f"{outlook.learning_rate:.3g}",
        f"{speed:,.0f}" if speed >= 100 else f"{speed:.3g}",
        "validating" if outlook.validating else left,
    ]
