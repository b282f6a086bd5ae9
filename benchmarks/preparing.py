"""The memory that preparing takes at ten times the rows, for each kind of table.

Run it as `python -m benchmarks.preparing [KIND ...]`, with nothing beside it.
"""

import io
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from cerebro.backend import LocalBackend
from cerebro.data import Images

ROWS, WIDTH, IMAGES = 300_000, 64, 3_000
KINDS = ("parquet", "polars", "duckdb", "delta", "csv", "images", "cells")


def parts(rows):
    rng = np.random.default_rng(0)
    for _ in range(rows // 30_000):
        x = rng.normal(size=(WIDTH, 30_000)).astype("float32")
        yield pa.table([*x, x[:10].argmax(axis=0)], [*(f"x{n}" for n in range(WIDTH)), "label"])


def write_images(path, count):
    """JPEGs of noise, of about 40 kB each."""
    from PIL import Image

    rng = np.random.default_rng(0)
    for label in range(10):
        Image.fromarray(rng.integers(0, 256, (256, 256, 3), "uint8")).save(
            jpeg := io.BytesIO(), "JPEG"
        )
        (path / str(label)).mkdir(parents=True)
        for number in range(count // 10):  # what follows a JPEG's end makes each file its own
            (path / f"{label}/{number}.jpg").write_bytes(jpeg.getvalue() + rng.bytes(8))


def write(kind, path, times):
    if kind == "images":
        return write_images(path, times * IMAGES)
    if kind == "cells":  # which are ten times as large, and not ten times as many
        texts = pa.DictionaryArray.from_arrays(
            [0, 1] * 500, [w * times * 50_000 for w in ("a ", "b ")]
        )
        return pq.write_table(pa.table({"text": texts}), path, store_schema=False)
    schema, tables = next(parts(ROWS)).schema, parts(times * ROWS)
    if kind == "delta":
        from deltalake import write_deltalake

        for table in tables:
            write_deltalake(path, table, mode="append")
        return None
    with (pyarrow.csv.CSVWriter if kind == "csv" else pq.ParquetWriter)(path, schema) as writer:
        for table in tables:
            writer.write_table(table)
    return None


def prepare(kind, path, store):
    """Prints this process's peak memory in MiB, and the seconds that it took."""
    data = Images(path) if kind == "images" else path
    if kind == "polars":
        import polars

        data = polars.scan_parquet(path)
    if kind == "duckdb":
        import duckdb

        data = duckdb.read_parquet(path)
    started = time.perf_counter()
    LocalBackend(2).prepare_data(store, data, 0.1)
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    print(int(peak) / 1024, time.perf_counter() - started)


def measured(kind, times):
    with tempfile.TemporaryDirectory() as folder:
        write(kind, path := Path(folder, "table"), times)
        command = [sys.executable, "-m", __spec__.name, "--prepare", kind, path, f"{folder}/store"]
        return np.array(subprocess.check_output(command).split(), float)


def main(kinds):
    for kind in kinds:
        small, large = measured(kind, 1), measured(kind, 10)
        memory, seconds = large / small
        print(
            f"{kind:8} {small[0]:4.0f} MiB, {small[1]:4.1f} s; at ten times the rows "
            f"{large[0]:4.0f} MiB ({memory:.2f} times), {large[1]:5.1f} s ({seconds:.1f} times)",
            flush=True,
        )


if __name__ == "__main__":
    prepare(*sys.argv[2:]) if sys.argv[1:2] == ["--prepare"] else main(sys.argv[1:] or KINDS)
