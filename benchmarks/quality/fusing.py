"""What it does to regret on LCBench that more trials are active, so that they fill groups.

Points with equally many layers count as one shape, which makes five. A group of n takes
0.2 + 0.2 n times as long as its members' mean plain hop.
"""

import argparse
import tempfile
from functools import partial
from itertools import product

from benchmarks.harness import grids
from benchmarks.quality import lcbench, report
from benchmarks.quality.contest import find_task
from cerebro.backend import LocalBackend
from cerebro.seeds import derive_seed
from cerebro.tune import ASHASearch, PBTSearch, TPESearch
from cerebro.tune.search import get_definition
from tests.simulation import Simulation

WORKERS = 2
SEARCHERS = {
    "asha": partial(ASHASearch, num_models=150, sampler="random"),
    "asha-tpe": partial(ASHASearch, num_models=150, sampler="tpe"),
    "asha-model": partial(ASHASearch, num_models=150, sampler="model"),
    "tpe": partial(TPESearch, num_models=48),
    "pbt": partial(PBTSearch, num_models=16, perturbation_interval=3),
}
RULES = ("unfused", "as-few", "default", "unlimited")
"""`fuse=False`; groups of as few active trials as that has; the default; and no limit on them."""


def run(folder, searcher, key):
    """Run a whole search, and return the time and the accuracy of each epoch."""
    rule, code, seed = key
    task = find_task("lcbench", folder, code)
    with tempfile.TemporaryDirectory() as store:
        search = SEARCHERS[searcher](
            LocalBackend(), store, lambda params: None, lcbench.SPACE, num_epochs=lcbench.EPOCHS
        )
    request, trace = get_definition(search).request, []
    if rule in ("as-few", "unlimited"):
        request.policy.limit_fused = lambda *_: 0 if rule == "as-few" else 10**6

    def seconds(hop):
        return task.duration(request.space.params(hop.point)) / WORKERS * (hop.kind == "train")

    def findings(params, hop):
        has_key = hop.kind == "begin" and rule != "unfused"
        return {"group_key": str(params["num_layers"])} if has_key else {}

    def note(simulation):
        results = simulation.state.results[len(trace) :]
        trace.extend((simulation.now, -result.cost) for result in results)

    Simulation(
        request.policy,
        request.space,
        request.limits,
        workers=WORKERS,
        partitions=(WORKERS, 1),
        objective=lambda params, epochs: -task.accuracy(params, min(epochs, lcbench.EPOCHS)),
        seconds=seconds,
        findings=findings,
        fused=lambda members: 0.2 + 0.2 * members,
        seed=derive_seed(seed, code),
    ).run(note)
    return {"rule": rule, "task": code, "best": task.best, "trace": trace}


def print_table(searcher, runs, rules):
    """Print each rule's length and regret. Time is a share of the first rule's mean length."""
    by_rule = {rule: [each for each in runs if each["rule"] == rule] for rule in rules}
    ends = {rule: sum(r["trace"][-1][0] for r in own) / len(own) for rule, own in by_rule.items()}
    shares = 0.1, 0.2, 0.4, float("inf")
    print(f"\n{searcher:12} length", *(f"{f'regret at {share}':>14}" for share in shares))
    for rule, own in by_rule.items():
        at = [share * ends[rules[0]] for share in shares]
        cells = zip(*report.summary(own, "time", at), strict=True)
        length = ends[rule] / ends[rules[0]]
        print(f"{rule:12} {length:6.2f}", *(f"{m:7.2f} ± {e:4.2f}" for m, e in cells), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="the surrogate's, with model.onnx and encoding.json")
    parser.add_argument("--tasks", choices=("held-out", "tuning"), default="held-out")
    parser.add_argument("--only", nargs="+", choices=SEARCHERS, default=SEARCHERS)
    parser.add_argument("--rules", nargs="+", choices=RULES, default=RULES)
    parser.add_argument("--seeds", type=int, default=2)
    given = parser.parse_args()
    tasks = lcbench.tasks_of(given.folder, given.tasks)
    keys = list(product(given.rules, tasks, range(given.seeds)))
    with grids.processes() as pool:
        for name in given.only:
            print_table(name, pool.map(partial(run, given.folder, name), keys), given.rules)
