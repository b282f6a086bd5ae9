"""One partition's share of a pass of training or validation."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any, Protocol

from cerebro.data.feed import Feed, Window
from cerebro.events import Hop, Settings
from cerebro.keras import engines
from cerebro.keras.loops import Loop
from cerebro.keras.trainee import Trainee
from cerebro.seeds import derive_seed


class Pace(Protocol):
    """Has something to do after `room` more batches, and is told of those that have passed."""

    room: int

    def passed(self, batches: int) -> None: ...


def start_pass(trainee: Trainee, loop: Loop) -> None:
    trainee.model.reset_metrics()
    progress = trainee.progress
    progress.tally, progress.batches, progress.checksum = loop.new_tally(), 0, 0


def run_partition(
    trainee: Trainee, loop: Loop, feed: Feed, hop: Hop, settings: Settings, pace: Pace | None = None
) -> None:
    progress, size = trainee.progress, trainee.estimator.batch_size
    phase = "train" if hop.kind == "train" else "test"
    seed = hop_seed(settings, hop, "rows") if settings.shuffle and phase == "train" else None
    with (
        closing(feed.windows(trainee.view, (hop.split, hop.partition), size, seed)) as windows,
        _transformed(trainee, windows, feed, hop, settings) as dataset,
        trainee.custom_objects(),  # an engine may trace again, for a new length of batch
    ):
        if pace:
            _paced(trainee, loop, windows, dataset, pace)
        elif hop.kind != "rescore" and trainee.callbacks.watch_batches(phase):
            loop.expect(_batch_lengths(trainee, feed, hop))
            batches = _batches(trainee, windows) if dataset is None else dataset
            with trainee.hooks() as call:
                _step_by_step(trainee, loop, batches, phase, call)
        elif dataset is not None:
            progress.tally = loop.over_batches(dataset, progress.tally)
        else:
            for window in windows:
                progress.tally = loop.over_rows(
                    _nest(trainee, window), window.order, size, progress.tally
                )
    progress.tally = loop.settled(progress.tally)
    progress.checksum = (progress.checksum + feed.checksum) % 2**64


def hop_seed(settings: Settings, hop: Hop, purpose: str) -> int:
    """Validation draws alike for every trial and epoch, so that scores can be compared."""
    if hop.split == "val":
        return derive_seed(settings.seed, purpose, "val", hop.partition)
    return derive_seed(settings.seed, purpose, hop.trial, hop.epoch, hop.partition)


def _nest(trainee: Trainee, window: Window) -> Any:
    signature = trainee.signature
    return signature.nest(engines.current().tensors(window.arrays, signature.wires))


def _batches(trainee: Trainee, windows: Iterator[Window]) -> Iterator[Any]:
    size = trainee.estimator.batch_size
    for window in windows:
        rows = _nest(trainee, window)
        for start in range(0, len(window.order), size):
            yield engines.current().take(rows, window.order[start : start + size])


def _batch_lengths(trainee: Trainee, feed: Feed, hop: Hop) -> Iterator[int]:
    """Lazily, since under a filter the rows must be read to be counted."""
    size, rows = trainee.estimator.batch_size, feed.layout.split(hop.split).rows_in(hop.partition)
    if not trainee.view.keeps_all:
        windows = feed.windows(trainee.view, (hop.split, hop.partition), size, None)
        rows = sum(len(window.order) for window in windows)
    yield from sorted({min(rows, size), rows % size} - {0})


def _transformed(
    trainee: Trainee, windows: Iterator[Window], feed: Feed, hop: Hop, settings: Settings
) -> AbstractContextManager[Any]:
    if trainee.transformation is None:
        return nullcontext()
    size, stored = trainee.estimator.batch_size, feed.layout.split(hop.split).rows_in(hop.partition)
    small = stored <= feed.window_rows(trainee.view, size)
    travelling = {id(variable) for variable in trainee.groups["seeds"][:-1]}
    seed = hop_seed(settings, hop, "transformation")
    return trainee.transformation.batches(windows, small, size, seed, travelling)


def _paced(
    trainee: Trainee, loop: Loop, windows: Iterator[Window], dataset: Any, pace: Pace
) -> None:
    progress, size = trainee.progress, trainee.estimator.batch_size
    if dataset is not None:
        for batch in dataset:
            progress.tally = loop.one(batch, progress.tally)[1]
            pace.passed(1)
        return
    for window in windows:
        rows, order = _nest(trainee, window), window.order
        while len(order):
            count = min(pace.room, math.ceil(len(order) / size))
            progress.tally = loop.over_rows(rows, order[: count * size], size, progress.tally)
            order = order[count * size :]
            pace.passed(count)


def _step_by_step(
    trainee: Trainee, loop: Loop, batches: Any, phase: str, call: Callable[..., None]
) -> None:
    progress = trainee.progress
    for batch in batches:
        call(f"on_{phase}_batch_begin", progress.batches, {})
        logs, progress.tally = loop.one(batch, progress.tally)
        call(f"on_{phase}_batch_end", progress.batches, logs)
        progress.batches += 1
        if phase == "train" and trainee.model.stop_training:
            return
