"""Reading row groups with Petastorm's own workers, pools and disk cache.

`make_batch_reader` would choose the row groups and their order itself, so its parts are driven
here, one row group at a time. A trial then learns exactly what it does under the Arrow reader.
"""

import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from queue import Empty, SimpleQueue
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from petastorm.arrow_reader_worker import ArrowReaderWorker
from petastorm.cache import NullCache
from petastorm.local_disk_cache import LocalDiskCache
from petastorm.unischema import Unischema, UnischemaField
from petastorm.workers_pool import EmptyResultError
from petastorm.workers_pool.process_pool import ProcessPool
from petastorm.workers_pool.thread_pool import ThreadPool
from petastorm.workers_pool.worker_base import WorkerBase
from pyarrow.filesystem import FileSystem

from cerebro.data.loading.reader import ArrowReader, Span
from cerebro.data.prepare.versions import PinnedFile
from cerebro.errors import StoreError
from cerebro.layout import Split
from cerebro.storage.files import Cursor
from cerebro.storage.open_store import OpenStore

TRIES = 3

warnings.filterwarnings("ignore", category=FutureWarning, module=f"petastorm|{__name__}")


class PetastormReader(ArrowReader):
    """An `ArrowReader` whose row groups Petastorm fetches. Each is in memory whole."""

    def __init__(self, store: OpenStore, split: Split, pools: "Pools") -> None:
        super().__init__(store, split.folder, split.keys, versions=split.files or {})
        self._pools = pools

    def close(self) -> None:
        self._pools.close()

    def _group(self, span: Span, names: list[str], most_rows: int) -> Iterator[pa.Table]:
        path = f"{self.folder}/{span.file}"
        file, metadata, _ = self._footer(span.file)
        expected = metadata.row_group(span.group).num_rows

        def fetch() -> pa.Table:
            for _ in range(TRIES):  # Petastorm can return nothing, and report no error
                try:
                    table = self._pools.read(path, span.group, names)
                finally:
                    if isinstance(file, PinnedFile):
                        file.check()
                if table is not None and len(table) == expected:
                    return table
            raise StoreError(
                f"Petastorm gave {len(table or ()):,} of the {expected:,} rows in row group "
                f'{span.group} of {path}, {TRIES} times. Resume, or use reader="arrow".'
            )

        table = self._pools.cache.get(repr((path, span.group, names)), fetch)
        rows = min(most_rows, self._block_rows(span, names))
        for start in range(0, len(table), rows):
            yield table.slice(start, rows)


class Pools:
    """Petastorm's pools of readers, and its disk cache.

    Each reading thread takes a pool of one, since a pool cannot be shared between threads.
    """

    def __init__(self, store: OpenStore, in_processes: bool, disk_bytes: int) -> None:
        self._store = store
        self._in_processes = in_processes
        self._idle: SimpleQueue[Any] = SimpleQueue()
        self._janitor = None
        self.cache = NullCache()
        if disk_bytes:
            folder = tempfile.mkdtemp(prefix="cerebro-", dir=store.temp_folder())
            # The pipe closes, and the folder goes, however this process ends.
            script = ["sh", "-c", 'cat > /dev/null; rm -rf "$0"', folder]
            self._janitor = subprocess.Popen(script, stdin=subprocess.PIPE, start_new_session=True)
            # By default the cache drops a write that has waited 10 ms for another thread's.
            self.cache = LocalDiskCache(folder, disk_bytes, 0, eviction_policy="none", timeout=60)

    def read(self, path: str, group: int, names: list[str]) -> pa.Table | None:
        try:
            pool = self._idle.get_nowait()
        except Empty:
            pool = ProcessPool(1) if self._in_processes else ThreadPool(1)
            pool.start(_Worker, self._store, _Watch(pool) if self._in_processes else None)
        results = []
        try:
            pool.ventilate(path, group, names)
            while True:
                results.append(pool.get_results())
        except EmptyResultError:
            pass
        except (ChildProcessError, RuntimeError):  # the second, if a dead process takes no order
            _stop(pool)
            return None
        if self._in_processes:
            self._idle.put(pool)
        else:  # an idle thread would wake a thousand times a second
            _stop(pool)
        if results and isinstance(results[0], Exception):
            raise results[0]
        return results[0] if results else None

    def close(self) -> None:
        while not self._idle.empty():
            _stop(self._idle.get())
        if self._janitor:
            self._janitor.communicate()
            self._janitor = None


class _Worker(WorkerBase):  # type: ignore[misc]
    """Reads one row group, in one of Petastorm's pools.

    Errors are sent as results, because one that is raised ends the pool.
    """

    def process(self, path: str, group: int, names: list[str]) -> None:
        files = _Files(self.args)
        schema = Unischema("rows", [UnischemaField(name, None, (), None, True) for name in names])

        def opened(path: str) -> Any:
            return pq.ParquetFile(files.open(path))

        try:
            piece = pq.ParquetDatasetPiece(path, opened, row_group=group)
            settings = (
                files,
                [path],
                schema,
                None,
                [piece],
                NullCache(),
                None,
                schema,
                None,
                False,
                None,
            )
            ArrowReaderWorker(self.worker_id, self.publish_func, settings).process(0, None, (0, 1))
        except Exception as error:
            self.publish_func(error)


class _Files(FileSystem):  # type: ignore[misc]
    """A store, as the kind of file system that Petastorm takes."""

    def __init__(self, store: OpenStore) -> None:
        self._store = store

    def isfile(self, path: str) -> bool:
        return True

    def isdir(self, path: str) -> bool:
        return False

    def open(self, path: str, *_: Any, **__: Any) -> Cursor:
        file = self._store.open(path)
        return Cursor(file.read, file.size)


class _Watch:
    """Raises if a pool's process has died, since the pool itself would wait for ever.

    It takes the place of Petastorm's ventilator, which a pool polls while it waits.
    """

    def __init__(self, pool: Any) -> None:
        self._pool = pool

    def completed(self) -> bool:
        if any(process.poll() is not None for process in self._pool._workers):
            raise ChildProcessError
        return True

    def start(self) -> None:
        pass

    stop = processed_item = start


def _stop(pool: Any) -> None:
    pool.stop()
    pool.join()
