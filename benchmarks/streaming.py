"""Memory and time at ten times the rows, and waiting on a slow store.

Run it as `python -m benchmarks.streaming`, with nothing beside it.
"""

import statistics
import sys
import tempfile
import time
from contextlib import suppress

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from cerebro.backend import LocalBackend
from cerebro.events import HopFinished
from cerebro.keras import Estimator
from cerebro.storage import LocalStore
from cerebro.storage.store import opened
from cerebro.storage.volumes.local import LocalVolume
from cerebro.tune import GridSearch
from tests.faults import journalled

ROWS, WIDTH, REPEATS = 300_000, 64, 3


def build(params):
    import keras

    hidden = [keras.layers.Dense(64, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((WIDTH,)), *hidden, keras.layers.Dense(10, "softmax")])
    return Estimator(
        model=model,
        optimizer="adam",
        loss="sparse_categorical_crossentropy",
        batch_size=params["batch"],
    )


class SlowVolume(LocalVolume):
    def open(self, path):
        handle = super().open(path)
        read = handle.read_at
        handle.read_at = lambda *where: time.sleep(0.05) or read(*where)
        return handle


def write_table(path, rows):
    rng = np.random.default_rng(0)
    schema = pa.schema({"features": pa.list_(pa.float32(), WIDTH), "label": pa.int64()})
    with pq.ParquetWriter(path, schema) as writer:
        for _ in range(rows // 30_000):
            x = rng.normal(size=(30_000, WIDTH)).astype("float32")
            features = pa.FixedSizeListArray.from_arrays(x.ravel(), WIDTH)
            writer.write_table(pa.table([features, x[:, :10].argmax(axis=1)], schema))


def fit(table, store):
    backend = LocalBackend(1, memory_cache_gb=50 / 1024)
    GridSearch(backend, store, build, {"batch": 256}, 2, validation=0.1, verbose=0).fit(table)


def peak_and_time(table):
    """Of a whole process that prepares the table and trains on it, with its worker."""
    peak, started = 0, time.perf_counter()
    with tempfile.TemporaryDirectory() as store:
        driver = psutil.Popen([sys.executable, "-m", "benchmarks.streaming", table, store])
        while driver.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in (driver, *driver.children())))
            time.sleep(0.02)
        assert driver.returncode == 0
        return peak / 2**20, time.perf_counter() - started


def waiting(store, **settings):
    """The worker's time without rows, over its time in training hops. Nothing is cached."""
    backend = LocalBackend(1, memory_cache_gb=0, **settings)
    result = GridSearch(backend, store, build, {"batch": 32}, 3, verbose=0).fit_on_prepared_data()
    journal = journalled(store.prefix_path, result.name, HopFinished)
    hops = [hop for hop in journal if hop.kind == "train"]
    return sum(hop.outcome.waited or 0 for hop in hops) / sum(hop.seconds for hop in hops)


def main():
    from benchmarks.streaming import SlowVolume  # under a name that a worker can import

    with tempfile.TemporaryDirectory() as folder:
        medians = []
        for rows in (ROWS, 10 * ROWS):
            write_table(table := f"{folder}/{rows}.parquet", rows)
            runs = [peak_and_time(table) for _ in range(REPEATS)]
            medians.append([statistics.median(each) for each in zip(*runs, strict=True)])
            print(
                f"{rows:>9,} rows: {medians[-1][0]:.0f} MiB at the peak, {medians[-1][1]:.1f} s",
                flush=True,
            )
        memory, seconds = np.divide(medians[1], medians[0])
        print(f"Ten times the rows: {memory:.2f} times the memory, {seconds:.1f} times the time")

        store = LocalStore(f"{folder}/slow")
        LocalBackend(1).prepare_data(
            store, f"{folder}/{ROWS}.parquet", 0.1, parquet_row_group_size_mb=2
        )
        opened(store).volume = SlowVolume()
        for title, settings in (("the default prefetch", {}), ("prefetch=0", {"prefetch": 0})):
            print(
                f"50 ms a read, with {title}: waits for {waiting(store, **settings):.1%}",
                flush=True,
            )


if __name__ == "__main__":
    fit(*sys.argv[1:]) if sys.argv[1:] else main()
