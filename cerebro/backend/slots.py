"""Waiting for a cluster to come up, and making do with what does."""

import time
import warnings
from collections.abc import Callable

WAIT_LONGER = "wait longer: raise start_timeout, or for a check its timeout"

_MORE_SLOTS_S = 15  # how long to wait for more, once there are some


def await_slots(count: Callable[[], int], enough: Callable[[int], bool], timeout: float) -> int:
    """The slot count, once it is enough or has stopped growing. It is 0 only after `timeout`."""
    started = changed = time.monotonic()
    slots = count()
    while not (slots and (enough(slots) or time.monotonic() - changed > _MORE_SLOTS_S)):
        if time.monotonic() - started > timeout:
            break
        time.sleep(0.2)
        now = count()
        if now != slots:
            slots, changed = now, time.monotonic()
    return slots


def fit_workers(workers: int, slots: int, cluster: str, unit: str) -> int:
    """Cuts `workers` down to `slots`, with a warning if they do not all fit."""
    if workers > slots:
        warnings.warn(
            f"num_workers is {workers}, but {cluster} has {slots} {unit}(s); going on with "
            f"{slots} worker(s).",
            stacklevel=3,
        )
    return min(workers, slots)
