"""Importing Keras without TensorFlow's start-up chatter."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quiet_import() -> Iterator[None]:
    """Its native code writes straight to descriptor 2, some of it before any setting is read."""
    if "tensorflow" in sys.modules or "keras" in sys.modules:
        yield
        return
    sys.stderr.flush()
    saved, void = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    unset = "TF_CPP_MIN_LOG_LEVEL" not in os.environ
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.dup2(void, 2)
    try:
        yield
        if "tensorflow" in sys.modules:
            sys.modules["tensorflow"].config.list_physical_devices()
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(void)
        if unset:
            del os.environ["TF_CPP_MIN_LOG_LEVEL"]


@contextmanager
def quiet_tracing() -> Iterator[None]:
    """TensorFlow takes one trace of each of several models for the retracing of one function."""

    def wanted(record: logging.LogRecord) -> bool:
        return "triggered tf.function retracing" not in record.getMessage()

    logging.getLogger("tensorflow").addFilter(wanted)
    try:
        yield
    finally:
        logging.getLogger("tensorflow").removeFilter(wanted)
