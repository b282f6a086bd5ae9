"""Riding out a store's passing errors."""

import re
import time
from collections.abc import Callable
from typing import TypeVar

from cerebro.errors import StoreError

T = TypeVar("T")

BACK_OFF_S = (0.05, 0.2, 0.75, 2.0, 4.0, 8.0)

_LASTING = re.compile("ACCESS_DENIED|NO_SUCH_BUCKET|SIGNATURE_DOES_NOT_MATCH|INVALID_ACCESS_KEY_ID")


def with_retries(action: str, attempt: Callable[[], T]) -> T:
    """Call `attempt`, which must be safe to repeat, until it raises no OSError."""
    pauses = iter(BACK_OFF_S)
    while True:
        try:
            return attempt()
        except OSError as error:
            if isinstance(error, PermissionError) or _LASTING.search(str(error)):
                raise StoreError(
                    f"Could not {action}: {error}. Check the store's path and your rights there."
                ) from error
            pause = next(pauses, None)
            if pause is None:
                raise StoreError(
                    f"Could not {action} after {len(BACK_OFF_S) + 1} tries: {error}. "
                    "What was stored before is whole. Mend the store, then run again."
                ) from error
        time.sleep(pause)
