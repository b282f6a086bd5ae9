"""SIGTERM and Ctrl-C: unwind, so that the workers are freed, then say how to go on."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cerebro.errors import Preempted

_log = logging.getLogger("cerebro")


class _Terminated(BaseException):
    """Raised in the main thread on SIGTERM.

    It is not an Exception, so that no handler on the way mistakes it for a failure of its own.
    """


@contextmanager
def interruptible(how_to_resume: Callable[[], str]) -> Iterator[None]:
    """Turn SIGTERM into `Preempted` during the block. After it or Ctrl-C, say how to resume."""
    previous: dict[int, Any] = {}

    def terminate(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second must not cut the unwinding short
        raise _Terminated

    if threading.current_thread() is threading.main_thread():
        previous[signal.SIGTERM] = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    except _Terminated:
        raise Preempted(f"The search got SIGTERM. {how_to_resume()}") from None
    except KeyboardInterrupt as interrupt:
        if not getattr(interrupt, "explained", False):  # by an inner use of this
            vars(interrupt)["explained"] = True
            _log.warning("The search was interrupted. %s", how_to_resume())
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
