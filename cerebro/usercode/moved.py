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
}


class Unpickler(pickle.Unpickler):
    """Finds each class or function in the module where it now is."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_MOVED.get((module, name), module), name)


def loads(content: bytes) -> Any:
    return Unpickler(io.BytesIO(content)).load()
