"""Pickling the user's code so that a machine without their modules can run it."""

import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cloudpickle

from cerebro.errors import ConfigError
from cerebro.usercode.digest import Digest
from cerebro.usercode.modules import is_own

_REGISTRY_LOCK = threading.Lock()  # cloudpickle's list of modules is global


def pack(value: Any) -> bytes:
    try:
        with _own_modules_by_value(Digest(value)) as late_imports:
            return bytes(cloudpickle.dumps((value, late_imports)))
    except Exception as error:
        raise ConfigError(
            "The builder and the search space must be picklable, to reach the workers, but "
            f"pickling them failed: {error}. Create such things as sessions, files and locks "
            "inside the builder, and refer to no Spark object from it."
        ) from error


def unpack(packed: bytes) -> Any:
    """A new copy on each call, so that no closure or global is shared between copies."""
    value, late_imports = pickle.loads(packed)
    for name, module in late_imports.items():
        if name not in sys.modules or getattr(sys.modules[name], "__shipped__", False):
            module.__shipped__ = True
            sys.modules[name] = module
    return value


@contextmanager
def _own_modules_by_value(digest: Digest) -> Iterator[dict[str, Any]]:
    with _REGISTRY_LOCK:
        registered = cloudpickle.list_registry_pickle_by_value()
        modules = [
            module
            for name, module in list(sys.modules.items())
            if is_own(module) and name == module.__name__ and name not in registered
        ]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            yield digest.late_imports
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
