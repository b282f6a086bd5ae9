"""Ending a process that the user's code has forked, before it can act as its parent."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def ending_forks() -> Iterator[None]:
    """A child that is forked within this exits where the block ends, as at the end of a script."""
    parent, status = os.getpid(), 0
    try:
        yield
    except BaseException as error:
        if os.getpid() == parent:
            raise
        status = _report(error)
    finally:
        if os.getpid() != parent:
            try:
                sys.stdout.flush()
                sys.stderr.flush()
            finally:
                os._exit(status)


def _report(error: BaseException) -> int:
    """Prints what Python would as it exits with this error, and returns the status."""
    if not isinstance(error, SystemExit):
        traceback.print_exception(error)
    elif isinstance(error.code, int | None):
        return error.code or 0
    else:
        sys.stderr.write(f"{error.code}\n")
    return 1
