"""Each searcher's regret on a family of tasks, against epochs and against simulated time."""

import argparse
import json
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.harness import grids
from benchmarks.quality import contest, report

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=contest.FAMILIES)
    parser.add_argument("folder", nargs="?", help="of LCBench's surrogate, or of TaskSet's tables")
    parser.add_argument("--smooth", action="store_true", help="blend a table's nearest rows")
    parser.add_argument("--tasks", choices=("held-out", "tuning"), default="held-out")
    parser.add_argument("--only", nargs="+", choices=contest.CONTENDERS, default=contest.CONTENDERS)
    parser.add_argument("--workers", type=int, nargs="+", default=[4, 32])
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--budget", type=int, default=600, help="in epochs")
    parser.add_argument("--runs", type=Path, help="a file that keeps runs, so that none is redone")
    parser.add_argument("--plot", help="the file to draw")
    given = parser.parse_args()
    tasks = contest.list_tasks(given.family, given.folder, given.tasks, given.smooth)
    lines = given.runs.read_text().splitlines() if given.runs and given.runs.exists() else []
    runs = [r for r in map(json.loads, lines) if r["task"] in tasks and r["budget"] == given.budget]
    done = {tuple(run[key] for key in contest.KEYS) for run in runs}
    wanted = product(range(given.seeds), tasks, given.workers, given.only)
    with grids.processes() as pool:
        run_one = partial(contest.run, given.family, given.folder, given.budget)
        for run in pool.imap_unordered(run_one, [each for each in wanted if each not in done]):
            runs.append(run)
            if given.runs:
                with given.runs.open("a") as file:
                    print(json.dumps(run), file=file)
    report.print_tables(runs, given.budget)
    if given.plot:
        report.plot(runs, given.budget, given.plot)
