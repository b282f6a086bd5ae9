"""Importing Keras without TensorFlow's start-up chatter."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quiet_import() -> Iterator[None]:
    """Hides what TensorFlow's native code prints while it is imported within the block.

    That code writes straight to descriptor 2, some of it before any setting is read, so the
    descriptor is shut meanwhile. What Python code says, such as the warnings of a user's module,
    goes through a copy of it.
    """
    if "tensorflow" in sys.modules or "keras" in sys.modules:
        yield
        return
    sys.stderr.flush()
    saved, void = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    unset = "TF_CPP_MIN_LOG_LEVEL" not in os.environ
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    copy = stream = sys.stderr
    if stream is sys.__stderr__:  # not closed, since a logging handler that is made now keeps it
        copy = os.fdopen(os.dup(2), "w", 1, errors="backslashreplace")
    sys.stderr = copy
    os.dup2(void, 2)
    try:
        yield
        if "tensorflow" in sys.modules:
            sys.modules["tensorflow"].config.list_physical_devices()
    finally:
        if sys.stderr is copy:
            sys.stderr = stream
        os.dup2(saved, 2)
        os.close(saved)
        os.close(void)
        if unset:
            del os.environ["TF_CPP_MIN_LOG_LEVEL"]
