"""Whole searches from scratch, side by side."""

from benchmarks.harness import rounds
from benchmarks.workloads import WORKERS


def run(contender, workload, folder, framework="keras"):
    """The contender's report. Cerebro's has the share of its workers' time that is "computing"."""
    report = rounds.run(f"{__name__}.with_{framework}", contender, workload, folder)
    if "name" in report:
        report["computing"] = _computing(folder, report["name"])
    return report


def _computing(folder, name):
    from cerebro.events import HopFinished
    from tests.faults import journalled

    hops = journalled(folder, name, HopFinished)
    seconds = sum(
        hop.seconds - (hop.outcome.waited or 0) for hop in hops if hop.kind in ("train", "validate")
    )
    return seconds / WORKERS / (hops[-1].at - hops[0].sent)
