"""LoRA on text, each contender timed as a whole process. Run nothing beside it."""

import tempfile

from benchmarks.harness import rounds
from benchmarks.text import contenders, scripts

FIELDS = {
    "T": ["cerebro", "cerebro-estimator", "trainer", "cerebro-grouped", "trainer-grouped"],
    "T-16": ["cerebro-asha", "hyperparameter-search"],
    "G": ["cerebro", "trainer"],
}

if __name__ == "__main__":
    parser = rounds.parser_of(__doc__, contenders.CONTENDERS)
    parser.add_argument("workload", choices=FIELDS)
    parser.add_argument("file", help="BANKING77's train.csv, or for G, GSM8K's test.jsonl")
    given = parser.parse_args()
    field = given.only or FIELDS[given.workload]
    if unknown := set(field).difference(FIELDS[given.workload]):
        parser.error(f"{given.workload} has no contender {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as folder:
        scripts.prepare(given.workload, given.file, folder, given.rows)
        rounds.compare(
            given.workload,
            field,
            given.repeats,
            lambda name: rounds.run(contenders.__name__, name, given.workload, folder),
        )
