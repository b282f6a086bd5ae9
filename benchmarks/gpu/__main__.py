"""PyTorch on one GPU, beside plain loops and `Trainer`. Each contender is a whole process.

The models have random weights and the rows are made up, so it needs no network.
"""

import tempfile
from functools import partial

from benchmarks.gpu import contenders
from benchmarks.harness import rounds

if __name__ == "__main__":
    parser = rounds.parser_of(__doc__, contenders.CONTENDERS)
    names = list(contenders.WORKLOADS)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--trials", default="256", help="at most so many, for a quick try")
    parser.set_defaults(repeats=1)
    given = parser.parse_args()
    for workload in given.workloads:
        with tempfile.TemporaryDirectory() as folder:
            contenders.prepare(workload, folder, given.rows)
            run = partial(rounds.run, contenders.__name__)
            rounds.compare(
                workload,
                given.only or list(contenders.CONTENDERS),
                given.repeats,
                lambda name: run(name, workload, folder, given.trials),  # noqa: B023
            )
