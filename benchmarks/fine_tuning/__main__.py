"""Workload D side by side, each contender timed as a whole process. Run nothing beside it."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import workloads
from benchmarks.fine_tuning import bases, with_keras
from benchmarks.harness import grids, rounds


def run(framework, workload, folder, contender):
    """What a search stored is deleted after it, so that the next gains nothing from it."""
    before = set(Path(folder).iterdir())
    report = rounds.run(f"{__package__}.with_{framework}", contender, workload, folder)
    if made := set(Path(folder).iterdir()) - before:
        prepared = grids.bytes_under(f"{folder}/train_data", f"{folder}/val_data")
        report["sizes"] = {"stored": grids.bytes_under(*made), "prepared data": prepared}
    for each in made:
        shutil.rmtree(each)
    return report


if __name__ == "__main__":
    parser = rounds.parser_of(__doc__, with_keras.CONTENDERS)
    parser.add_argument("--framework", choices=("keras", "torch"), default="keras")
    parser.add_argument(
        "--resnet", action="store_true", help=f"{bases.RESNET}, whose last block thaws halfway"
    )
    given = parser.parse_args()
    workload = "D-resnet" if given.resnet else "D"
    field = given.only or (["cerebro", "ray-tuned"] if given.resnet else [*with_keras.CONTENDERS])
    if given.resnet and (given.framework != "torch" or "hand-made" in field):
        parser.error("--resnet needs --framework torch, and has no hand-made loop")
    with tempfile.TemporaryDirectory() as folder:
        workloads.prepare(workload, folder, given.rows)
        bases.write(workload, folder)
        run_one = partial(run, given.framework, workload, folder)
        last = rounds.compare(f"{workload}, {given.framework}", field, given.repeats, run_one)
    if {"cerebro-fixed", "cerebro-unshared"} <= last.keys():
        pairs = zip(
            last["cerebro-fixed"]["losses"], last["cerebro-unshared"]["losses"], strict=True
        )
        print(f"Sharing changes a trial's loss by at most {max(abs(a - b) for a, b in pairs):.1e}")
