"""One run: a contender on a task."""

from functools import cache
from pathlib import Path

from benchmarks.quality import lcbench, peers, searchers, tables
from cerebro.seeds import derive_seed

CONTENDERS = searchers.CONTENDERS | peers.CONTENDERS
KEYS = ("seed", "task", "workers", "contender")

SMOOTH = ", smooth"
FAMILIES = ("lcbench", "taskset", "networks", "lora")


def list_tasks(family, folder, half, is_smooth):
    if family == "lcbench":
        return lcbench.tasks_of(folder, half)
    files = sorted(Path(folder or tables.RECORDED / family).glob("*.parquet"))
    return [file.stem + SMOOTH * is_smooth for file in files]


@cache
def find_task(family, folder, code):
    if family == "lcbench":
        return lcbench.Task(folder, code)
    path = Path(folder or tables.RECORDED / family, f"{code.removesuffix(SMOOTH)}.parquet")
    return tables.Task(family, path, code.endswith(SMOOTH))


def run(family, folder, budget, key):
    seed, code, workers, name = key
    task = find_task(family, folder, code)
    trace = CONTENDERS[name](task, workers, budget, derive_seed(seed, code))
    return dict(zip(KEYS, key, strict=True)) | {"budget": budget, "best": task.best, "trace": trace}
