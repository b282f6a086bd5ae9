"""Unpickling what earlier releases stored, although some of the names in it have moved."""

import io
import pickle
from typing import Any

_MOVED = {
    ("cerebro.keras.blueprint", "UserCode"): "cerebro.usercode.code",
    ("cerebro.keras.blueprint", "PackedCode"): "cerebro.usercode.code",
    ("cerebro.keras.bundle", "Rebuild"): "cerebro.models.artifact",
    ("cerebro.keras.travel", "_from_config"): "cerebro.keras.hooks.pickling",
    # A builder may refer to a store, or to a backend's class, and its pickle then names these.
    ("cerebro.storage.local", "LocalVolume"): "cerebro.storage.volumes.local",
    ("cerebro.storage.cloud", "CloudVolume"): "cerebro.storage.volumes.cloud",
    ("cerebro.storage.hdfs", "HDFSVolume"): "cerebro.storage.volumes.hdfs",
    ("cerebro.backend.spark", "SparkBackend"): "cerebro.backend",
    ("cerebro.backend.dask", "DaskBackend"): "cerebro.backend",
    # It may also refer to an earlier result, to start from that one's model.
    ("cerebro.tune.archive", "Archive"): "cerebro.tune.stored_search",
}


class _Retired:
    """Stands for an object of a class that is gone, such as what a result had cached."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f'The stored builder needs "{name}" of an object that another release of Cerebro '
            "pickled. Pass the builder itself, and save or submit it again."
        )


class Unpickler(pickle.Unpickler):
    """Finds each class or function in the module where it now is."""

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(_MOVED.get((module, name), module), name)
        except (ImportError, AttributeError) as error:
            lacking = error.name if isinstance(error, ImportError) else module
            if not str(lacking).startswith("cerebro."):  # such as a framework that is not installed
                raise
            return _Retired


def loads(content: bytes) -> Any:
    return Unpickler(io.BytesIO(content)).load()
