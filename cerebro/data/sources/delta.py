"""One version of a Delta table, read with the `deltalake` library."""

import os
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cerebro.checks import require_extra
from cerebro.data.loading.reader import BLOCK_BYTES
from cerebro.data.sources.files import has_delta_log
from cerebro.data.sources.formats import Delta
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.sources.streams import stream_parts
from cerebro.data.sources.tables import choose_columns
from cerebro.errors import DataError
from cerebro.storage.open_store import OpenStore

_MOST_ROWS_AT_ONCE = 8192
_STORAGE_OPTIONS = {  # from a store's names, which are pyarrow's, to deltalake's
    "access_key": "access_key_id",
    "secret_key": "secret_access_key",
    "session_token": "session_token",
    "region": "region",
    "endpoint_override": "endpoint",
    "anonymous": "skip_signature",
    "account_name": "account_name",
    "account_key": "account_key",
    "sas_token": "sas_token",
    "tenant_id": "tenant_id",
    "client_id": "client_id",
    "client_secret": "client_secret",
}


class DeltaSnapshot:
    """A Delta table at the version that the user chose.

    Attributes:
        version: That version's number.
        files: How many Parquet files hold its rows.
    """

    def __init__(self, store: OpenStore, delta: Delta) -> None:
        store, self._path = locate_table(store, delta)
        library = _deltalake()
        try:
            options = _storage_options(store.find_options(self._path))
            self._table = library.DeltaTable(self._path, delta.version, options)
            if isinstance(delta.timestamp, datetime):
                self._table.load_as_version(delta.timestamp)
                _require_begun(store, self._path, self._table.version(), delta.timestamp)
            actions = pa.table(self._table.get_add_actions())
        except (library.exceptions.DeltaError, OSError, ValueError) as error:
            raise unreadable(self._path, delta, str(error)) from None  # it may show a signed URL
        self.version, self.files = int(self._table.version()), len(actions)
        rows, size = (pc.sum(actions[name]).as_py() for name in ("num_records", "size_bytes"))
        fitting = BLOCK_BYTES * rows // size if rows and size else _MOST_ROWS_AT_ONCE
        self._rows_at_once = min(max(1, fitting), _MOST_ROWS_AT_ONCE)

    def tables(self, request: ColumnRequest) -> Iterator[pa.Table]:
        """The rows that are not deleted. Those of different files come in no set order."""
        if request.in_order and self.files > 1:
            raise DataError(
                'shuffle=False, shuffle="never" and stateful models go by a table\'s order, but '
                f"the Delta table at {self._path} has none among its files. Pass a DataFrame that "
                "is sorted."
            )
        settings = {"batch_size": self._rows_at_once, "target_partitions": 1}
        query = _deltalake().QueryBuilder(
            {f"datafusion.execution.{key}": str(value) for key, value in settings.items()}
        )
        names = [field.name for field in self._table.schema().fields]
        quoted = ('"' + name.replace('"', '""') + '"' for name in choose_columns(names, request))
        try:
            reader = query.register("t", self._table).execute(f"select {', '.join(quoted)} from t")
        except _deltalake().exceptions.DeltaError as error:
            raise unreadable(self._path, Delta(self._path), str(error)) from None
        return stream_parts(reader, request)


def as_delta(store: OpenStore, data: Any) -> Delta | None:
    """`data` as a `Delta`, if it is one, or is a plain path that holds a Delta table's log."""
    if isinstance(data, str | os.PathLike) and has_delta_log(*store.reach(data)):
        return Delta(data)
    return data if isinstance(data, Delta) else None


def locate_table(store: OpenStore, delta: Delta) -> tuple[OpenStore, str]:
    """The store that reaches a Delta table, and its path there. Raises if there is none."""
    store, path = store.reach(delta.path)
    if not has_delta_log(store, path):
        raise DataError(f"There is no Delta table at {path}: it holds no _delta_log.")
    return store, path


def unreadable(path: str, delta: Delta, cause: str) -> DataError:
    at = "" if delta.version is None else f" at version {delta.version}"
    at += "" if delta.timestamp is None else f" as of {delta.timestamp}"
    return DataError(f"The Delta table at {path} cannot be read{at}: {cause.strip()}")


def _require_begun(store: OpenStore, path: str, version: int, time: datetime) -> None:
    """Refuses a time before all of a table's versions, for which deltalake gives the first."""
    commit = store.entry(f"{path}/_delta_log/{version:020d}.json")
    if commit and commit.modified > time.timestamp() + 0.001:  # deltalake counts milliseconds
        made = datetime.fromtimestamp(commit.modified, UTC)
        raise unreadable(path, Delta(path, timestamp=time), f"its earliest version is of {made}.")


def _storage_options(given: dict[str, Any]) -> dict[str, str]:
    """The store's credentials. deltalake finds those in the environment for itself."""
    options = {own: str(given[name]) for name, own in _STORAGE_OPTIONS.items() if name in given}
    if "endpoint" in options and "://" not in options["endpoint"]:
        options["endpoint"] = f"{given.get('scheme', 'https')}://{options['endpoint']}"
    return options | (
        {"allow_http": "true"} if options.get("endpoint", "").startswith("http:") else {}
    )


def _deltalake() -> Any:
    with require_extra("delta", "A Delta table"):
        import deltalake
    return deltalake
