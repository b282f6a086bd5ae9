"""One run: a contender on a task."""

from functools import cache

from benchmarks.quality import peers, searchers
from benchmarks.quality.lcbench import Task
from cerebro.seeds import derive_seed

CONTENDERS = searchers.CONTENDERS | peers.CONTENDERS
KEYS = ("seed", "task", "workers", "contender")

find_task = cache(Task)


def run(folder, budget, key):
    seed, code, workers, name = key
    task = find_task(folder, code)
    trace = CONTENDERS[name](task, workers, budget, derive_seed(seed, code))
    return dict(zip(KEYS, key, strict=True)) | {"budget": budget, "best": task.best, "trace": trace}
