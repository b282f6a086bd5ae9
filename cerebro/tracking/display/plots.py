"""Pictures of a search. Each is a matplotlib figure that no global state knows of."""

import io
import math
from collections.abc import Iterable
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from cerebro import events
from cerebro.checks import listed, suggestion
from cerebro.errors import ConfigError
from cerebro.scheduling.state import SearchState
from cerebro.tracking.display.standings import describe, score_name, short, varying
from cerebro.tracking.metrics import collect_metrics, find_front

_NAMED = 5  # of the best trials, in a legend
_COLOURS = colormaps["tab10"].colors  # type: ignore[attr-defined]


class _Figure(Figure):
    """A figure that shows itself in a notebook."""

    def _repr_png_(self) -> bytes:
        """The figure as a PNG.

        A notebook shows matplotlib's own figures only once pyplot has been imported.
        """
        stream = io.BytesIO()
        self.savefig(stream, format="png")
        return stream.getvalue()


def curves(state: SearchState, metric: str | None) -> Figure:
    """Plots each trial's `metric` by epoch, with the best trials coloured and named."""
    known = list(dict.fromkeys(n for t in state.trials for epoch in t.epochs for n in epoch.logs))
    metric = metric or state.settings.metric.removeprefix("val_")
    names = [name for name in (f"train_{metric}", f"val_{metric}", metric) if name in known]
    if not known:
        raise ConfigError("There is nothing to plot: no trial has finished an epoch.")
    if not names:
        raise ConfigError(
            f'No trial has logged "{metric}".{suggestion(metric, known)} They have {listed(known)}.'
        )
    figure = _Figure((3.5 + 3.5 * len(names), 4.4), layout="constrained")
    costs = state.aligned_costs()
    trials = sorted((t for t in state.trials if t.epochs), key=lambda t: costs.get(t.id, math.inf))
    trials = [trial for trial in trials if not trial.error] or trials  # they would set the scale
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    for axes, name in zip(panels, names, strict=True):
        everything = []
        for rank, (trial, params) in enumerate(zip(trials, varying(trials), strict=True)):
            values = [_number(epoch.logs.get(name)) for epoch in trial.epochs]
            inherited = max(0, trial.inherited - 1)  # a child's line starts where it forks
            values[:inherited] = [math.nan] * inherited
            everything += values
            style: dict[str, Any] = {"color": "0.75", "linewidth": 1, "zorder": 1}
            if rank < _NAMED:
                label = _literal(f"trial {trial.id}: {describe(params)}"[:80].rstrip(": "))
                style = {"color": _COLOURS[rank], "label": label, "zorder": 10 - rank}
            axes.plot(
                range(1, len(values) + 1), values, marker="o", markevery=[-1], markersize=4, **style
            )
        axes.set(title=_literal(name), xlabel="epoch", yscale=_scale(everything))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        _tidy(axes)
    figure.legend(
        *panels[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=2,
        frameon=False,
        fontsize="small",
    )
    return figure


def params(state: SearchState) -> Figure:
    """The trials' scores against each parameter that varies."""
    trials = [trial for trial in state.trials if state.cost(trial.score) < math.inf]
    points = varying(trials)
    names = list(dict.fromkeys(name for point in points for name in point))
    if not names:
        raise ConfigError(
            "There is nothing to plot: no parameter varies among trials with a score."
        )
    columns = min(len(names), 3)
    rows = math.ceil(len(names) / columns)
    figure = _Figure((1.5 + 3.1 * columns, 0.4 + 3 * rows), layout="constrained")
    leaders = {trial.row_set: trial.id for trial in state.standings()[: len(trials)][::-1]}
    most = max(len(trial.epochs) for trial in trials)
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False)
    for axes, name in zip(panels.flat, names, strict=False):
        having = [
            (t, point[name]) for t, point in zip(trials, points, strict=True) if name in point
        ]
        positions = _positions(axes, [value for _, value in having])
        scores, epochs = [t.score for t, _ in having], [len(t.epochs) for t, _ in having]
        dots = axes.scatter(
            positions, scores, c=epochs, cmap="viridis_r", vmin=0, vmax=most, zorder=2
        )
        for (trial, _), x in zip(having, positions, strict=True):
            if trial.id in leaders.values():
                axes.scatter(x, trial.score, 170, facecolors="none", edgecolors="crimson", zorder=3)
        axes.set(xlabel=_literal(name), yscale=_scale([trial.score for trial in trials]))
        _tidy(axes)
    for axes in panels.flat[len(names) :]:
        axes.remove()
    figure.supylabel(_literal(score_name(state)), fontsize="medium")
    lacking = len(state.trials) - len(trials)
    note = f"; {lacking} without a score are left out" if lacking else ""
    which = f", trial {leaders[trials[0].row_set]}," if state.comparable else " on each set of rows"
    figure.suptitle(f"The best{which} is ringed{note}", fontsize="medium")
    if len({len(trial.epochs) for trial in trials}) > 1:
        figure.colorbar(
            dots, ax=figure.axes, label="epochs", ticks=MaxNLocator(integer=True), aspect=30
        )
    return figure


def pareto(state: SearchState, directions: dict[str, events.Mode]) -> Figure:
    """Plots the trials by two metrics, and joins and names those that no other beats on both."""
    if len(directions) != 2:
        raise ConfigError("A plot takes two different metrics.")
    figure, front = _Figure((6.5, 4.4), layout="constrained"), find_front(state, directions)
    axes, points = figure.subplots(), dict[int, Any]()
    for trial in (
        trial for ranking in state.rankings(with_discarded=True).values() for trial in ranking
    ):
        metrics = collect_metrics(state, trial)
        points[trial.id] = tuple(metrics.get(name, math.nan) for name in directions)
    xs, ys = map(list, zip(*points.values(), strict=True))
    axes.scatter(xs, ys, color="0.7", zorder=2)
    for number, rows in enumerate(dict.fromkeys(trial.row_set for trial in front)):
        own = sorted(points[trial.id] for trial in front if trial.row_set == rows)
        where: Any = "post" if next(iter(directions.values())) == "min" else "pre"
        axes.step(*zip(*own, strict=True), "o-", where=where, color=_COLOURS[number % 10], zorder=3)
    for trial in front:
        axes.annotate(str(trial.id), points[trial.id], (5, 5), textcoords="offset points")
    better = {"min": "lower", "max": "higher"}
    x, y = (_literal(f"{name}, {better[mode]} is better") for name, mode in directions.items())
    axes.set(xlabel=x, ylabel=y, xscale=_scale(xs), yscale=_scale(ys))
    axes.set_title("The numbered trials are beaten by none on both", fontsize="medium")
    _tidy(axes)
    return figure


def importances(state: SearchState, shares: dict[str, float]) -> Figure:
    """Plots each parameter's share as a bar, largest first."""
    figure = _Figure((6.5, 1.2 + 0.35 * len(shares)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(range(len(shares)), list(shares.values()), color=_COLOURS[0], zorder=2)
    axes.bar_label(bars, fmt="{:.0%}", padding=3)
    axes.set_yticks(range(len(shares)), [_literal(short(name)) for name in shares])
    axes.set(xlabel=_literal(f"importance for {score_name(state)}"), xlim=(0, 1.08))
    axes.invert_yaxis()
    _tidy(axes)
    return figure


def timeline(journal: Iterable[events.Event]) -> Figure:
    """Plots each worker's hops as bars. The time between two runs of a search is left out."""
    bars: dict[int, list[tuple[float, float, Any]]] = {}
    losses, names, skipped, latest = [], {}, 0.0, 0.0
    for event in journal:
        if isinstance(event, events.RunStarted):
            skipped += event.at - latest
        elif isinstance(event, events.HopLost):
            losses.append((event.at - skipped, event.place.worker))
        elif isinstance(event, events.HopFinished):
            start, end = (time - skipped for time in event.span)
            working = event.seconds if event.kind in ("train", "validate", "rescore") else 0
            colour = (*_COLOURS[event.trial % 10], 1 if event.kind == "train" else 0.45)
            spans = [
                (start, max(0, end - working - start), "0.87"),
                (end - working, working, colour),
            ]
            for place in event.places:
                names[place.worker] = f"worker {place.worker}\n{place.device}"[:32]
                bars.setdefault(place.worker, []).extend(spans)
        if not isinstance(event, events.SearchCreated) and not event.by_user:
            latest = event.at
    figure = _Figure((10, 1.5 + 0.5 * min(max(len(bars), 1), 30)), layout="constrained")
    axes = figure.subplots()
    for worker, spans in bars.items():
        axes.broken_barh(
            [s[:2] for s in spans], (worker - 0.4, 0.8), facecolors=[s[2] for s in spans]
        )
    key: list[Any] = [
        Patch(color=_COLOURS[0], label="training, a colour for each trial"),
        Patch(color=_COLOURS[0], alpha=0.45, label="validation"),
        Patch(color="0.87", label="building, moving and storing models"),
    ]
    if losses:
        key.append(
            axes.scatter(*zip(*losses, strict=True), marker="x", color="black", label="hop lost")
        )
    axes.set_yticks(list(names), list(names.values()))
    axes.set(xlabel="seconds", xlim=(0, None))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(handles=key, loc="outside lower center", ncols=4, frameon=False, fontsize="small")
    return figure


def _positions(axes: Any, values: list[Any]) -> list[float]:
    """Set up the x axis for `values`, and return their positions on it.

    Numbers lie on a scale; a few of them, or anything else, at even steps.
    """
    numbers = all(type(value) in (int, float) for value in values)
    if numbers and len(set(values)) > 5:
        axes.set_xscale(_scale(values))
        return values
    distinct = sorted({repr(v): v for v in values}.values(), key=None if numbers else repr)
    labels = [_literal(short(value)) for value in distinct]
    tilt: dict[str, Any] = {"rotation": 30, "ha": "right"} if sum(map(len, labels)) > 30 else {}
    axes.set_xticks(range(len(labels)), labels, **tilt)
    axes.set_xlim(-0.5, len(labels) - 0.5)
    return [list(map(repr, distinct)).index(repr(value)) for value in values]


def _scale(values: list[Any]) -> str:
    finite = [value for value in values if math.isfinite(value)]
    return "log" if finite and min(finite) > 0 and max(finite) > 30 * min(finite) else "linear"


def _number(value: Any) -> float:
    return value if isinstance(value, float) and math.isfinite(value) else math.nan


def _literal(text: str) -> str:
    """`text`, escaped so that matplotlib does not read it as mathematics."""
    return text.replace("$", r"\$")


def _tidy(axes: Any) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.92", zorder=0)
