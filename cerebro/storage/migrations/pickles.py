"""Unpickling what formats 1 and 2 stored, although some of the names in it have moved."""

import io
import pickle
from typing import Any

_MOVED = {
    "cerebro.keras.blueprint:UserCode": "cerebro.usercode.code:UserCode",
    "cerebro.keras.blueprint:PackedCode": "cerebro.storage.migrations.builders:PackedWithSession",
    "cerebro.keras.bundle:Rebuild": "cerebro.models.artifact:Rebuild",
    "cerebro.keras.travel:_from_config": "cerebro.keras.hooks.state:_from_config",
    "cerebro.keras.hooks.pickling:_from_config": "cerebro.keras.hooks.state:_from_config",
    # A builder may refer to a store, or to a backend's class, and its pickle then names these.
    "cerebro.storage.local:LocalVolume": "cerebro.storage.volumes.local:LocalVolume",
    "cerebro.storage.cloud:CloudVolume": "cerebro.storage.volumes.cloud:CloudVolume",
    "cerebro.storage.hdfs:HDFSVolume": "cerebro.storage.volumes.hdfs:HDFSVolume",
    "cerebro.backend.spark:SparkBackend": "cerebro.backend:SparkBackend",
    "cerebro.backend.dask:DaskBackend": "cerebro.backend:DaskBackend",
    # It may also refer to an earlier result, to start from that one's model.
    "cerebro.tune.archive:Archive": "cerebro.storage.migrations.results:Archive",
    "cerebro.scheduling.trial:TrialRecord": "cerebro.storage.migrations.results:PickledTrialRecord",
    "cerebro.scheduling.trial:BestEpoch": "cerebro.scheduling.model_record:BestEpoch",
    "cerebro.models.artifact:ModelArtifact": "cerebro.storage.migrations.results:PickledArtifact",
    "cerebro.tune.archive:_Recorded": "cerebro.tune.stored_search:_Recorded",
    "cerebro.data.prepared:RowCounts": "cerebro.data.prepare.prepared:RowCounts",
}
_CACHED = {
    "cerebro.data.wiring:Wire",
    "cerebro.keras.bundle:Bundle",
    "cerebro.keras.card:Card",
    "cerebro.keras.signature:Output",
    "cerebro.keras.signature:Signature",
}
"""The classes of what a result had read from its store, and reads again."""


class _Cached:
    """Stands for an object of one of those classes."""


class Unpickler(pickle.Unpickler):
    """Finds each class or function where it is today."""

    def find_class(self, module: str, name: str) -> Any:
        stored = f"{module}:{name}"
        if stored in _CACHED:
            return _Cached
        return super().find_class(*_MOVED.get(stored, stored).split(":"))


def loads(content: bytes) -> Any:
    return Unpickler(io.BytesIO(content)).load()
