"""Whole searches side by side, each timed as a whole process. Run nothing beside it."""

import tempfile
from functools import partial

from benchmarks import workloads
from benchmarks.harness import rounds
from benchmarks.searches import run, with_keras, with_torch

FIELDS = {
    "keras": {"A": list(with_keras.CONTENDERS), "B": ["cerebro", "ray-tuned", "optuna-tuned"]},
    "torch": {"A": list(with_torch.CONTENDERS), "B": ["cerebro", "bare-loop"]},
}

if __name__ == "__main__":
    parser = rounds.parser_of(__doc__, with_keras.CONTENDERS)
    parser.add_argument("--framework", choices=FIELDS, default="keras")
    parser.add_argument("--workloads", nargs="+", choices=("A", "B"), default=("A", "B"))
    parser.add_argument("--plot", help="a file for the timeline of Cerebro's hops on A")
    given = parser.parse_args()
    if unknown := set(given.only or ()).difference(FIELDS[given.framework]["A"]):
        parser.error(f"{given.framework} has no contender {', '.join(sorted(unknown))}")
    for workload in given.workloads:
        field = given.only or FIELDS[given.framework][workload]
        with tempfile.TemporaryDirectory() as folder:
            workloads.prepare(workload, folder, given.rows)
            run_one = partial(run, workload=workload, folder=folder, framework=given.framework)
            last = rounds.compare(f"{workload}, {given.framework}", field, given.repeats, run_one)
            if given.plot and workload == "A":
                from cerebro.tune import load_result

                load_result(folder, last["cerebro"]["name"]).plot_timeline().savefig(given.plot)
