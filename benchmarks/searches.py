"""Whole searches side by side, each timed as a whole process. Run nothing beside it."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks import workloads
from benchmarks.contenders import CONTENDERS

FIELDS = {"A": list(CONTENDERS), "B": ["cerebro", "ray-tuned", "optuna-tuned"]}
LOSS_TOLERANCE = 0.03  # of the mean over trials; the order of rows differs between contenders


def run(contender, workload, folder):
    command = [sys.executable, "-m", "benchmarks.contenders", contender, workload, folder]
    started = time.perf_counter()
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"SPARK_LOCAL_IP": "127.0.0.1"}
    )
    seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(f"{contender} failed:\n{done.stderr[-3000:]}")
    report = json.loads(
        next(line for line in reversed(done.stdout.splitlines()) if line.startswith("{"))
    )
    report |= {"seconds": seconds, "loss": statistics.mean(report["losses"])}
    print(f"  {workload} {contender}: {seconds:.1f} s, mean loss {report['loss']:.4f}", flush=True)
    return report


def compare(workload, field, repeats, plot):
    """The contenders take turns, so that a change in the machine's speed falls on all."""
    with tempfile.TemporaryDirectory() as folder:
        workloads.prepare(workload, folder)
        rounds = [{name: run(name, workload, folder) for name in field} for _ in range(repeats)]
        if plot and workload == "A":
            from cerebro.tune import load_result

            load_result(folder, rounds[-1]["cerebro"]["name"]).plot_timeline().savefig(plot)

    def each(name, key):
        return [reports[name][key] for reports in rounds if key in reports[name]]

    ours, loss = (statistics.median(each(field[0], key)) for key in ("seconds", "loss"))
    print(f"\n{workload:14} median s         range  over {field[0]}  mean loss  computing")
    for name in field:
        seconds, shares = each(name, "seconds"), each(name, "computing")
        median, own = statistics.median(seconds), statistics.median(each(name, "loss"))
        print(
            f"{name:14} {median:8.1f} {min(seconds):6.1f} {max(seconds):6.1f}",
            f"{median / ours:13.2f} {own:10.4f}",
            f"{statistics.median(shares):10.1%}" if shares else "",
            "" if abs(own / loss - 1) <= LOSS_TOLERANCE else "REACHED ANOTHER LOSS",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=FIELDS, default=list(FIELDS))
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, help="these contenders")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plot", help="a file for the timeline of Cerebro's hops on A")
    given = parser.parse_args()
    for name in given.workloads:
        compare(name, given.only or FIELDS[name], given.repeats, given.plot)
