"""One partition's share of a pass of training or validation."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import keras
import tensorflow as tf

from cerebro.data.feed import Feed, Window
from cerebro.events import Hop, Settings
from cerebro.keras import internals, transformation
from cerebro.keras.graphs import take
from cerebro.keras.loops import Loop
from cerebro.keras.trainee import Trainee
from cerebro.seeds import derive_seed


def start_pass(trainee: Trainee, loop: Loop) -> None:
    trainee.model.reset_metrics()
    progress = trainee.progress
    progress.tally, progress.batches, progress.checksum = loop.new_tally(), 0, 0


def run_partition(trainee: Trainee, loop: Loop, feed: Feed, hop: Hop, settings: Settings) -> None:
    progress, size = trainee.progress, trainee.estimator.batch_size
    phase = "train" if hop.kind == "train" else "test"
    seed = hop_seed(settings, hop, "rows") if settings.shuffle and phase == "train" else None
    failures: list[Exception] = []
    with closing(feed.windows(trainee.view, (hop.split, hop.partition), size, seed)) as windows:
        dataset = None
        if trainee.estimator.transformation_fn:
            stored = feed.layout.split(hop.split).rows_in(hop.partition)
            rows = _dataset(
                trainee, windows, stored <= feed.window_rows(trainee.view, size), failures
            )
            dataset = _transformed(trainee, rows, hop_seed(settings, hop, "transformation"))
        if hop.kind != "rescore" and trainee.callbacks.watch_batches(phase):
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
    if failures:
        raise failures[0]
    progress.tally = keras.tree.map_structure(keras.ops.convert_to_numpy, progress.tally)
    progress.checksum = (progress.checksum + feed.checksum) % 2**64


def hop_seed(settings: Settings, hop: Hop, purpose: str) -> int:
    """Validation draws alike for every trial and epoch, so that scores can be compared."""
    if hop.split == "val":
        return derive_seed(settings.seed, purpose, "val", hop.partition)
    return derive_seed(settings.seed, purpose, hop.trial, hop.epoch, hop.partition)


def _nest(trainee: Trainee, window: Window) -> Any:
    pairs = zip(window.arrays, trainee.signature.wires, strict=True)
    with tf.device("/CPU:0"):
        return trainee.signature.nest([tf.convert_to_tensor(a, wire.dtype) for a, wire in pairs])


def _batches(trainee: Trainee, windows: Iterator[Window]) -> Iterator[Any]:
    size = trainee.estimator.batch_size
    for window in windows:
        rows = _nest(trainee, window)
        for start in range(0, len(window.order), size):
            yield take(rows, window.order[start : start + size])


def _dataset(
    trainee: Trainee, windows: Iterator[Window], small: bool, failures: list[Exception]
) -> Any:
    """The rows, one by one. Errors in reading go to `failures`: TensorFlow would wrap them."""
    signature = trainee.signature
    if small:  # a generator takes longer to set up than such a partition takes to train on
        found = [take(_nest(trainee, window), window.order) for window in windows]
        nothing = signature.nest([tf.zeros((0, *w.shape), w.dtype) for w in signature.wires])
        return tf.data.Dataset.from_tensor_slices(found[0] if found else nothing)

    def generate() -> Iterator[tuple[Any, ...]]:
        try:
            for window in windows:
                yield tuple(array[window.order] for array in window.arrays)
        except Exception as error:
            failures.append(error)

    specs = tuple(tf.TensorSpec((None, *wire.shape), wire.dtype) for wire in signature.wires)
    return tf.data.Dataset.from_generator(generate, output_signature=specs).flat_map(
        lambda *tensors: tf.data.Dataset.from_tensor_slices(signature.nest(tensors))
    )


def _transformed(trainee: Trainee, rows: Any, seed: int) -> Any:
    function = trainee.estimator.transformation_fn
    assert function is not None
    dataset = transformation.transformed(function, rows, seed)
    travelling = {id(variable) for variable in trainee.groups["seeds"][:-1]}
    internals.seed_layers_in(dataset, seed, travelling)
    return transformation.batches(dataset, trainee.signature, trainee.estimator.batch_size)


def _step_by_step(
    trainee: Trainee, loop: Loop, batches: Any, phase: str, call: Callable[..., None]
) -> None:
    progress = trainee.progress
    for batch in batches:
        call(f"on_{phase}_batch_begin", progress.batches, {})
        logs, progress.tally = loop.one(batch, progress.tally)
        plain = {key: value.numpy().tolist() for key, value in logs.items()}
        call(f"on_{phase}_batch_end", progress.batches, plain)
        progress.batches += 1
        if phase == "train" and trainee.model.stop_training:
            return
