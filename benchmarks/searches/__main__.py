"""Whole searches side by side, each timed as a whole process. Run nothing beside it."""

import tempfile
from functools import partial

from benchmarks import workloads
from benchmarks.harness import rounds
from benchmarks.searches import run, with_keras, with_torch

CONTENDERS = {"keras": with_keras.CONTENDERS, "torch": with_torch.CONTENDERS}
FUSED_OR_NOT = ["cerebro", "cerebro-unfused"]
RIVALS = {
    ("keras", "A"): ["cerebro-spark", "bare-loop", "ray-tuned", "optuna-tuned", "optuna", "ray"],
    ("keras", "B"): ["ray-tuned", "optuna-tuned"],
    ("keras", "F"): ["ray-tuned"],
    ("torch", "A"): ["bare-loop", "ray-tuned", "ray"],
    ("torch", "B"): ["bare-loop", "ray-tuned"],
    ("torch", "F"): ["hand-batched", "ray-tuned"],
}

if __name__ == "__main__":
    parser = rounds.parser_of(__doc__, with_keras.CONTENDERS | with_torch.CONTENDERS)
    parser.add_argument("--framework", choices=CONTENDERS, default="keras")
    names = list(workloads.WORKLOADS)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--plot", help="a file for the timeline of Cerebro's hops on A")
    given = parser.parse_args()
    if unknown := set(given.only or ()).difference(CONTENDERS[given.framework]):
        parser.error(f"{given.framework} has no contender {', '.join(sorted(unknown))}")
    for workload in given.workloads:
        field = given.only or FUSED_OR_NOT + RIVALS.get((given.framework, workload), [])
        work = workloads.WORKLOADS[workload]
        if (work.asha or work.folds) and not all(name.startswith("cerebro") for name in field):
            parser.error(f"only Cerebro runs {workload}")
        if "hand-batched" in field and workload != "F":
            parser.error("hand-batched runs only F")
        with tempfile.TemporaryDirectory() as folder:
            workloads.prepare(workload, folder, given.rows)
            run_one = partial(run, workload=workload, folder=folder, framework=given.framework)
            last = rounds.compare(f"{workload}, {given.framework}", field, given.repeats, run_one)
            if given.plot and workload == "A":
                from cerebro.tune import load_result

                load_result(folder, last["cerebro"]["name"]).plot_timeline().savefig(given.plot)
