"""Where a search's time goes, from its journal; and what XLA and shared graphs save."""

import statistics
import tempfile
import time
from collections import Counter, defaultdict

import numpy as np
import pandas as pd

from benchmarks import searches, workloads
from benchmarks.visits import visits
from cerebro.backend import LocalBackend
from cerebro.events import HopFinished
from cerebro.keras import Estimator
from cerebro.tune import GridSearch, hp_choice, load_result
from tests.faults import journalled


def span_of(hops):
    return hops[-1].at - min(hop.sent for hop in hops)


def spending(hops, whole):
    """The parts of a process's `whole` seconds, as the mean over workers."""
    spent = Counter()
    for visit in visits(hops):
        hop, waited = visit.hop, visit.hop.outcome.waited or 0
        if hop.kind == "finish":
            spent["storing finished models"] += visit.occupied
        else:
            spent["validating" if hop.kind == "validate" else "training"] += hop.seconds - waited
            spent["waiting for rows"] += waited
            spent["building and tracing" if visit.builds else "moving state"] += visit.beside
    span = span_of(hops)
    parts = {part: seconds / workloads.WORKERS for part, seconds in spent.items()}
    return parts | {"idle": span - sum(parts.values()), "start and exit": whole - span}


def training_by_shape(hops, grid):
    """The median seconds of a training hop, and what the first took beyond it."""
    seconds = defaultdict(list)
    for hop in hops:
        if hop.kind == "train":
            seconds[grid[hop.trial]["width"], grid[hop.trial]["batch"]].append(hop.seconds)
    return {
        shape: (statistics.median(each), each[0] - statistics.median(each))
        for shape, each in sorted(seconds.items())
    }


def explain(workload):
    with tempfile.TemporaryDirectory() as folder:
        workloads.prepare(workload, folder)
        reports = [searches.run(name, workload, folder) for name in ("cerebro", "cerebro-jit")]
        runs = [journalled(folder, report["name"], HopFinished) for report in reports]
        grid = [trial.params for trial in load_result(folder, reports[0]["name"]).trials]
    for part, seconds in spending(runs[0], reports[0]["seconds"]).items():
        print(f"{workload} {part:24} {seconds:5.1f} s {seconds / reports[0]['seconds']:6.1%}")
    plain, compiled = (training_by_shape(hops, grid) for hops in runs)
    for (width, batch), (seconds, first) in compiled.items():
        print(
            f"{workload}, width {width}, batch {batch}: with XLA a training hop takes "
            f"{seconds / plain[width, batch][0]:.2f} of the time, and the first {first:.1f} s more",
            flush=True,
        )


def tracing_seconds(shared):
    """A's grid on so few rows that training takes no time."""

    def build(params):
        model = workloads.build_model("A", params)
        if not shared:
            model.marker = time.time  # a model that holds anything foreign is like no other
        return Estimator(model=model, batch_size=params["batch"])

    table = pd.DataFrame({"features": list(np.eye(64)), "label": np.arange(64) % 10})
    space = {name: hp_choice(each) for name, each in workloads.WORKLOADS["A"].space.items()}
    with tempfile.TemporaryDirectory() as folder:
        backend = LocalBackend(workloads.WORKERS)
        result = GridSearch(backend, folder, build, space, 1, verbose=0).fit(table)
        return span_of(journalled(folder, result.name, HopFinished))


if __name__ == "__main__":
    for workload in ("A", "B"):
        explain(workload)
    rounds = [(tracing_seconds(True), tracing_seconds(False)) for _ in range(3)]
    shared, apart = map(statistics.median, zip(*rounds, strict=True))
    print(f"A's grid on 64 rows: {shared:.1f} s with shared graphs, {apart:.1f} s without")
