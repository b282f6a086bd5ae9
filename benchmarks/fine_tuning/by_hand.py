"""The hand-made loop: the base's outputs once, and then the heads, on two processes."""

from functools import partial

from benchmarks.harness import grids
from benchmarks.workloads import IMAGES, WORKERS, arrays


def search(outputs_of, head_trial, workload, folder):
    """`outputs_of(folder, images)` runs the base; `head_trial(splits, params)` gives a loss."""
    import numpy as np

    with grids.processes() as pool:
        splits = [arrays(workload, folder, split) for split in ("train", "val")]
        shares = np.array_split(np.concatenate([images for images, _ in splits]), WORKERS)
        outputs = np.concatenate(pool.map(partial(outputs_of, folder), shares, chunksize=1))
        train, val = np.split(outputs, [len(splits[0][1])])
        trial = partial(head_trial, [(train, splits[0][1]), (val, splits[1][1])])
        return {"losses": pool.map(trial, IMAGES.grid, chunksize=1)}
