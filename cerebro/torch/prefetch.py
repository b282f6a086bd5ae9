"""Collating the next batch in another thread during a step, with the result of doing so after it.

The two threads share the global generators, so a `collate_fn` that draws must not run ahead. Torch
can stop a draw of its own before it happens. NumPy's and Python's show only afterwards.
"""

import io
import random
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import torch

from cerebro.errors import ConfigError
from cerebro.torch.estimator import Estimator
from cerebro.torch.internals import Drew, no_draws
from cerebro.torch.state.generators import Generators
from cerebro.torch.tensors import device, pinned
from cerebro.training.shared_objects import KeyPickler

Rows = TypeVar("Rows")


def pays_to_prefetch(estimator: Estimator) -> bool:
    """False if there is nothing to overlap, or if the step may use the `collate_fn`'s tokenizer."""
    if estimator.collate_fn is None:
        return bool(device().type != "cpu")
    step = [estimator.step_fn, estimator.augment_fn, estimator.loss, estimator.model]
    return not _tokenizers([*step, estimator.metrics]) & _tokenizers([estimator.collate_fn])


def prefetched(
    source: Iterable[Rows], collate: Callable[[Rows], Any]
) -> Generator[tuple[Rows, Any], None, None]:
    """Each of `source` with its batch. Close it, so that the thread ends.

    The first batch and its step run in turn, and show whether either draws. A batch that draws or
    fails in the thread is made again in its turn, and so are all later ones.
    """
    remaining, before = iter(source), Generators.current()
    if (first := next(remaining, None)) is None:
        return
    batch = collate(first)
    drew = not before.are_current()
    yield first, batch
    if not drew and _host_state() == _host_state(before):
        yield from _ahead(remaining, collate)
    yield from ((rows, collate(rows)) for rows in remaining)


def _ahead(remaining: Iterator[Rows], collate: Callable[[Rows], Any]) -> Iterator[tuple[Rows, Any]]:
    """Goes on until the rows end, or something draws."""
    grad, quiet = torch.is_grad_enabled(), _host_state()
    ready: list[tuple[Rows, Any]] = []

    def attempt(rows: Rows) -> Any:
        with suppress(Drew, Exception), torch.set_grad_enabled(grad), no_draws():
            return collate(rows)
        return None

    with ThreadPoolExecutor(1, "cerebro-collate") as thread:
        for rows in remaining:
            future = thread.submit(lambda rows: pinned(attempt(rows)), rows)
            yield from ready
            batch = future.result()
            if _host_state() != quiet:
                _undo_draws_of(attempt, rows, quiet)
                batch = None
            if batch is None:
                yield rows, collate(rows)
                return
            ready = [(rows, batch)]
    yield from ready


def _undo_draws_of(attempt: Callable[[Rows], Any], rows: Rows, before: tuple[Any, Any]) -> None:
    """Leaves NumPy's and Python's generators as the step alone would have left them."""
    after = _host_state()
    _set_host_state(before)
    attempt(rows)
    alone = _host_state()
    if any(own not in (was, now) for was, own, now in zip(before, alone, after, strict=True)):
        raise ConfigError(
            "collate_fn and the training step both draw from NumPy's or Python's global generator, "
            "but only in some batches, so the order of their draws cannot be kept. Draw with "
            "torch, or draw in every batch."
        )
    python, numpy = (
        now if own == was else was for was, own, now in zip(before, alone, after, strict=True)
    )
    _set_host_state((python, numpy))


def _host_state(of: Generators | None = None) -> tuple[Any, Any]:
    """Python's generator and NumPy's, in a form that compares."""
    python = of.states["python"] if of else random.getstate()
    numpy: Any = of.states["numpy"] if of else np.random.get_state()
    return python, (numpy[0], numpy[1].tobytes(), *numpy[2:])


def _set_host_state(state: tuple[Any, Any]) -> None:
    python, (kind, key, position, has_gauss, gauss) = state
    random.setstate(python)
    np.random.set_state((kind, np.frombuffer(key, "uint32"), position, has_gauss, gauss))


def _tokenizers(roots: list[Any]) -> set[int]:
    """The ids of the fast tokenizers that these reach. Two threads must not use one at once."""
    found = set()

    def note(value: Any) -> int | None:
        if type(value).__module__ == "tokenizers":
            found.add(id(value))
        return 0 if id(value) in found or isinstance(value, torch.Tensor) else None

    for root in roots:
        with suppress(Exception):  # what cannot be pickled ends the walk
            KeyPickler(io.BytesIO(), note).dump(root)
    return found
