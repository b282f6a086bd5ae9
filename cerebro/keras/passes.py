"""One partition's share of a pass of training or validation."""

from collections.abc import Callable, Iterator
from typing import Any

import keras

from cerebro.events import Hop, Settings
from cerebro.keras import internals, transformation
from cerebro.keras.feed import Feed, hop_seed
from cerebro.keras.loops import Loop, take
from cerebro.keras.trainee import Trainee


def start_pass(trainee: Trainee, loop: Loop) -> None:
    trainee.model.reset_metrics()
    trainee.progress.tally, trainee.progress.batches = loop.new_tally(), 0


def run_partition(trainee: Trainee, loop: Loop, feed: Feed, hop: Hop, settings: Settings) -> None:
    progress, size = trainee.progress, trainee.estimator.batch_size
    phase = "train" if hop.kind == "train" else "test"
    chunks = feed.chunks(hop, trainee.signature.wires, settings)
    rows = ((trainee.signature.nest(tensors), order) for tensors, order in chunks)
    dataset = _dataset(trainee, rows, hop_seed(settings, hop, "transformation"))
    if hop.kind != "rescore" and trainee.callbacks.watch_batches(phase):
        batches = (
            dataset
            if dataset is not None
            else (
                take(nest, order[start : start + size])
                for nest, order in rows
                for start in range(0, len(order), size)
            )
        )
        with trainee.hooks() as call:
            _step_by_step(trainee, loop, batches, phase, call)
    elif dataset is not None:
        progress.tally = loop.over_batches(dataset, progress.tally)
    else:
        for nest, order in rows:
            progress.tally = loop.over_rows(nest, order, size, progress.tally)
    progress.tally = keras.tree.map_structure(keras.ops.convert_to_numpy, progress.tally)


def _dataset(trainee: Trainee, rows: Iterator[tuple[Any, Any]], seed: int) -> Any:
    function = trainee.estimator.transformation_fn
    if function is None:
        return None
    dataset = transformation.transformed(function, take(*next(rows)), seed)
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
