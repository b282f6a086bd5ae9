"""Timing contenders in turns, each as a whole process.

A contender is a function in a module's `CONTENDERS`. It returns a report, whose "losses" are each
trial's last validation loss in the grid's order (under ASHA, only the best), and whose "sizes" are
bytes by name.
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

LOSS_TOLERANCE = 0.03  # of the mean over trials; the order of rows differs between contenders
LOOPBACK_ONLY = {
    "SPARK_LOCAL_IP": "127.0.0.1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def parser_of(description, contenders):
    """The flags that every comparison has."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=contenders, help="these contenders")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rows", type=int, help="in place of the workload's, for a quick try")
    return parser


def answer(contenders):
    """A contender's side of `run`: its arguments are the command line's."""
    print("\n" + json.dumps(contenders[sys.argv[1]](*sys.argv[2:])))


def compile_cerebro():
    """As installing has done for the peers, since Python may be set to write no bytecode."""
    compileall.compile_dir(Path(__file__).parents[2] / "cerebro", quiet=2)


def run(module, contender, workload, *arguments):
    """The contender's report, with its "seconds" and its mean "loss"."""
    compile_cerebro()
    command = [sys.executable, "-m", module, contender, workload, *arguments]
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | LOOPBACK_ONLY)
    seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(f"{contender} failed:\n{done.stderr[-3000:]}")
    report = json.loads(
        next(line for line in reversed(done.stdout.splitlines()) if line.startswith('{"'))
    )
    report |= {"seconds": seconds, "loss": statistics.mean(report["losses"])}
    print(f"  {workload} {contender}: {seconds:.1f} s, mean loss {report['loss']:.4f}", flush=True)
    return report


def compare(title, field, repeats, run_one):
    """Prints a table, and returns the last round's reports by contender.

    The contenders take turns, so that a change in the machine's speed falls on all.
    """
    rounds = [{name: run_one(name) for name in field} for _ in range(repeats)]

    def each(name, key):
        return [reports[name][key] for reports in rounds if key in reports[name]]

    ours, loss = (statistics.median(each(field[0], key)) for key in ("seconds", "loss"))
    print(f"\n{title:18} median s         range {'over ' + field[0]:>13}  mean loss")
    for name in field:
        seconds, sizes = each(name, "seconds"), each(name, "sizes")
        median, own = statistics.median(seconds), statistics.median(each(name, "loss"))
        notes = [
            f"{what} {statistics.median(size[what] for size in sizes) / 1e6:.1f} MB"
            for what in (sizes[0] if sizes else ())
        ]
        if shares := each(name, "computing"):
            notes.append(f"computing {statistics.median(shares):.1%}")
        if not abs(own / loss - 1) <= LOSS_TOLERANCE:
            notes.append("REACHED ANOTHER LOSS")
        print(
            f"{name:18} {median:8.1f} {min(seconds):6.1f} {max(seconds):6.1f}",
            f"{median / ours:13.2f} {own:10.4f} ",
            "; ".join(notes),
            flush=True,
        )
    return rounds[-1]
