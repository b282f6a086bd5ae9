"""Failing a trial that has run out of its device's memory, and getting that memory back."""

import gc
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from cerebro.errors import ConfigError


class OutOfDeviceMemory(ConfigError, MemoryError):
    """A trial does not fit in what is free of its worker's GPU."""


@contextmanager
def freeing_on_overflow(advice: str, release: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Turns torch's error into one with `advice`. `release` drops the trial's own tensors.

    The error's frames hold the activations, and would live as long as anything holds the error.
    """
    try:
        yield
    except torch.cuda.OutOfMemoryError as error:
        cause = ". ".join(str(error).split(". ")[:2]).rstrip(".")
        link: BaseException | None = error
        while link is not None:
            traceback.clear_frames(link.__traceback__)
            link = link.__context__
        release()
        gc.collect()
        torch.cuda.empty_cache()
        raise OutOfDeviceMemory(f"The trial ran out of GPU memory ({cause}). {advice}") from None
