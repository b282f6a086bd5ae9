"""Workload E in MinIO, at each rate of the link: whole processes' times, and the bytes moved.

It needs PyTorch, and the MinIO that `make tools` installs. Run nothing beside it.
"""

import json
import math
import os
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from pyarrow import fs

from benchmarks import workloads
from benchmarks.harness import rounds
from benchmarks.slow_link import proxy
from benchmarks.slow_link.contenders import CONTENDERS, FOLDER
from cerebro.storage import Store
from tests.integration.servers import minio

DATA_OVER_MEMORY = 2.5  # the decoded rows, over all workers' memory_cache_gb together


@contextmanager
def behind_link(options, rate):
    """Yields the options that reach the store through a link, and that link's two directions."""
    port = int(options["endpoint_override"].rpartition(":")[2])
    with proxy.link(port, rate) as (near, down, up):
        yield options | {"endpoint_override": f"http://127.0.0.1:{near}"}, down, up


def files_in(s3):
    return [
        each for each in s3.get_file_info(fs.FileSelector(FOLDER, recursive=True)) if each.is_file
    ]


def run(options, rate, memory_bytes, contender):
    """What a search stored is deleted after it, so that each is the first on this data."""
    s3 = fs.S3FileSystem(**options)
    before = {each.path for each in files_in(s3)}
    with behind_link(options, rate) as (near, down, up):
        arguments = "E", json.dumps(near), str(memory_bytes)
        report = rounds.run(f"{__package__}.contenders", contender, *arguments)
    for path in {each.path for each in files_in(s3)} - before:
        s3.delete_file(path)
    return report | {"sizes": {"fetched": down.bytes, "sent": up.bytes}}


if __name__ == "__main__":
    parser = rounds.parser_of(__doc__, CONTENDERS)
    parser.add_argument("--rates", nargs="+", type=float, default=(25, 100, 400), help="in MB/s")
    given, work = parser.parse_args(), workloads.STREAMED
    rows = given.rows or work.rows
    if rows % (5 * workloads.WORKERS):  # or one replica could take a step more than the other
        parser.error(f"--rows must be a multiple of {5 * workloads.WORKERS}")
    memory = int(rows * 4 * math.prod(work.shape) / DATA_OVER_MEMORY / workloads.WORKERS)
    os.environ.update(rounds.LOOPBACK_ONLY)
    with tempfile.TemporaryDirectory() as folder, minio(Path(folder)) as options:
        with behind_link(options, math.inf) as (near, down, _):
            workloads.prepare("E", Store(f"s3://{FOLDER}", **near), rows)
        stored = files_in(fs.S3FileSystem(**options))
        data = sum(each.size for each in stored if each.extension == "parquet")
        print(
            f"The data takes {data / 1e6:.1f} MB, and preparing it fetched {down.bytes / 1e6:.1f} "
            f"MB. Each worker has memory_cache_gb={memory / 2**30:.3f}, or {memory / 1e6:.1f} MB."
        )
        for rate in given.rates:
            run_one = partial(run, options, rate * 1e6, memory)
            field = given.only or list(CONTENDERS)
            last = rounds.compare(f"E, {rate:g} MB/s", field, given.repeats, run_one)
            for name, report in last.items():
                print(f"{name} fetched {report['sizes']['fetched'] / data:.2f} times the data")
