"""Failing a trial that has run out of its device's memory, and getting that memory back."""

import gc
import traceback
from bdb import BdbQuit
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from cerebro.errors import CerebroError, ConfigError

_SIGNS = ("CUDA error: out of memory", "_ALLOC_FAILED", "_DEVICE_ALLOCATION_FAILED")
"""CUDA, cuBLAS and cuDNN allocate for themselves, and fail with these words."""


def is_overflow(error: BaseException) -> bool:
    """Whether an error says that the GPU is full."""
    has_sign = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)
    return has_sign or isinstance(error, torch.cuda.OutOfMemoryError)


def raise_if_explained(error: Exception) -> None:
    """Lets through what no fallback may hide: a refusal, a debugger's exit, or a full GPU."""
    if isinstance(error, CerebroError | BdbQuit) or is_overflow(error):
        raise error


class OutOfDeviceMemory(ConfigError, MemoryError):
    """A trial does not fit in what is free of its worker's GPU."""


@contextmanager
def freeing_on_overflow(advice: str, release: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Turns torch's error into one with `advice`. `release` drops the trial's own tensors.

    The error's frames hold the activations, and would live as long as anything holds the error.
    """
    try:
        yield
    except RuntimeError as error:
        if not is_overflow(error):
            raise
        cause = ". ".join(str(error).splitlines()[0].split(". ")[:2]).rstrip(".")
        link: BaseException | None = error
        while link is not None:
            traceback.clear_frames(link.__traceback__)
            link = link.__context__
        release()
        gc.collect()
        torch.cuda.empty_cache()
        raise OutOfDeviceMemory(f"The trial ran out of GPU memory ({cause}). {advice}") from None
