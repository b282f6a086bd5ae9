"""The contenders on workload E, in PyTorch. Each takes the store's options as JSON.

The peers read ahead in a thread, keep nothing between trials, and write no checkpoints.
"""

import json
import os
import tempfile
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.harness import grids, rounds, torch_loop
from benchmarks.searches.with_torch import build
from benchmarks.workloads import STREAMED, WORKERS, arrays_of, torch_model_of

FOLDER = "tests/E"
AHEAD = 2  # row groups


def cerebro(workload, options, memory_bytes):
    from cerebro.backend import LocalBackend
    from cerebro.storage import Store

    store = Store(f"s3://{FOLDER}", **json.loads(options))
    backend = LocalBackend(WORKERS, memory_cache_gb=int(memory_bytes) / 2**30)
    return grids.with_cerebro(STREAMED, store, partial(build, workload), backend)


def streamed(options, split, size, files=slice(None)):
    """Batches of a split's files, whose row groups are fetched and decoded ahead."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    import torch
    from pyarrow import fs

    s3 = fs.S3FileSystem(**json.loads(options))
    listed = s3.get_file_info(fs.FileSelector(f"{FOLDER}/{split}_data"))
    paths = sorted(each.path for each in listed if each.extension == "parquet")[files]
    footers = {path: pq.read_metadata(path, filesystem=s3) for path in paths}

    def read(path, group):
        with s3.open_input_file(path) as file:
            parquet = pq.ParquetFile(file, metadata=footers[path], pre_buffer=True)
            return parquet.read_row_group(group, use_threads=False)

    def tables():
        pending = deque()
        with ThreadPoolExecutor(AHEAD) as threads:
            for path, footer in footers.items():
                for group in range(footer.num_row_groups):
                    pending.append(threads.submit(read, path, group))
                    if len(pending) > AHEAD:
                        yield pending.popleft().result()
            yield from (each.result() for each in pending)

    def batches(table):
        rows = [torch.tensor(each) for each in arrays_of("E", table)]
        return torch_loop.sliced(rows, size, shuffle=split == "train")

    left = None
    for table in tables():
        table = pa.concat_tables([left, table]) if left else table
        whole = len(table) // size * size
        left = table.slice(whole)
        yield from batches(table.slice(0, whole)) if whole else ()
    yield from batches(left) if left else ()


def ray_tune(workload, options, memory_bytes):
    def trial(params):
        model, optimizer = torch_model_of(workload, params)
        for epoch in range(STREAMED.epochs):
            torch_loop.train(model, optimizer, streamed(options, "train", params["batch"]))
            total, rows = torch_loop.validate(model, streamed(options, "val", params["batch"]))
            torch_loop.tell_ray(epoch, total / rows)

    return grids.with_ray(STREAMED, trial, True, grids.dearest_first(STREAMED.grid))


def replica(workload, options, rendezvous, rank):
    """One process's part in each trial in turn: its own files, and its share of every batch."""
    import torch
    from torch import distributed

    distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=WORKERS)
    own, losses = slice(rank, None, WORKERS), []
    for params in STREAMED.grid:
        (model, optimizer), size = torch_model_of(workload, params), params["batch"] // WORKERS
        shared = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(STREAMED.epochs):
            torch_loop.train(shared, optimizer, streamed(options, "train", size, own))
            sums = torch.tensor(torch_loop.validate(model, streamed(options, "val", size, own)))
            distributed.all_reduce(sums)
        losses.append(float(sums[0] / sums[1]))
    distributed.destroy_process_group()
    return losses


def data_parallel(workload, options, memory_bytes):
    """PyTorch's own. Its gradients do not cross the limited link."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        each = partial(replica, workload, options, f"{folder}/rendezvous")
        return {"losses": grids.in_processes(each, range(WORKERS))[0]}


CONTENDERS = {"cerebro": cerebro, "ray-tuned": ray_tune, "data-parallel": data_parallel}

if __name__ == "__main__":
    rounds.answer(CONTENDERS)
