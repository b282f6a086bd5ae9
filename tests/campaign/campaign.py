"""Injects faults into searches, and judges how each ends: python -m tests.campaign.campaign

The seed decides which faults there are. Where each strikes also depends on the processes' timing.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from tests.campaign.injection import KINDS, WRITES, Fault, struck
from tests.campaign.scripts import SCRIPTS, Run
from tests.integration import servers

STORES = ("folder", "minio", "hdfs")
FAULTS_A_SEARCH = 6
MOST_RUNS = 25
LONGEST_RUN_S = 240


@dataclass(frozen=True)
class Ending:
    """`verdict` is "exact", "named" for an error that names the damage, or else what went wrong."""

    store: str
    verdict: str
    faults: list
    notes: Path


class Campaign:
    """`places` gives each kind of store's root and options."""

    def __init__(self, places, scratch):
        self._places, self._scratch = places, Path(scratch)
        self._processes = multiprocessing.get_context("forkserver")
        self._processes.set_forkserver_preload(["tests.campaign.scripts"])
        self._unbroken = {}

    def run(self, faults, seed):
        """Searches until that many faults have struck, on each store and script in turn."""
        endings, numbers = [], itertools.count()
        stores = list(self._places)

        def work():
            while sum(len(ending.faults) for ending in endings) < faults:
                number = next(numbers)
                turn, place = divmod(number, len(stores))
                rng = random.Random(f"{seed} {number}")
                endings.append(
                    self._ending(stores[place], SCRIPTS[(turn + place) % len(SCRIPTS)], rng)
                )

        with ThreadPoolExecutor(2) as threads:
            for lane in [threads.submit(work) for _ in range(2)]:
                lane.result()
        return endings

    def _ending(self, store, script, rng):
        expected, labels = self._reference(store, script)
        run = self._new(store, script, tuple(_fault(rng, labels) for _ in range(FAULTS_A_SEARCH)))
        outcome = self._until_the_end(run)
        faults = struck(run.notes)
        verdict = _verdict(outcome, [expected], faults)
        if any(fault["victim"] == str(run.source) for fault in faults):
            # Either version of the table is right, but a later search must get its own.
            verdict = _verdict(outcome, [expected, self._reference(store, script, 1)[0]], faults)
            run.rewrite_source(0)
            later = self._until_the_end(replace(run, name="later", faults=()))
            verdict = (
                verdict if _verdict(later, [expected], faults) == "exact" else f"later {later}"
            )
        return Ending(store, verdict, faults, run.notes)

    def _reference(self, store, script, version=0):
        """An unbroken run's trials, and how often it performs each operation."""
        key = store == "folder", script, version
        if key not in self._unbroken:
            run = self._new(store, script, (), version)
            outcome = self._once(run)
            assert "trials" in outcome, outcome
            labels = Counter((run.notes / "labels").read_text().splitlines())
            self._unbroken[key] = outcome["trials"], labels
        return self._unbroken[key]

    def _new(self, store, script, faults, version=0):
        name, (root, options) = f"{script}-{uuid.uuid4().hex[:8]}", self._places[store]
        notes = self._scratch / f"{name}-notes"  # outside the store, whose bits are flipped
        run = Run(script, f"{root}/{name}", options, notes, faults)
        run.notes.mkdir()
        run.rewrite_source(version)
        return run

    def _until_the_end(self, run):
        """Runs it again until it has a result, or fails twice alike with no new fault."""
        last = None
        for _ in range(MOST_RUNS):
            outcome = self._once(run)
            if "already running" in outcome.get("message", ""):  # a torn lock has yet to expire
                time.sleep(1)
                continue
            if outcome.get("error") in (None, "a bug", "a hang"):
                break
            if last == (last := (outcome, struck(run.notes))):
                break
        return outcome

    def _once(self, run):
        file = run.notes / "outcome"
        file.unlink(missing_ok=True)
        process = self._processes.Process(target=run.main)
        process.start()
        process.join(LONGEST_RUN_S)
        if process.is_alive():
            process.kill()
            return {"error": "a hang"}
        return json.loads(file.read_text()) if file.exists() else {"error": "killed"}


def _fault(rng, labels):
    """Each operation on each kind of file is as likely as any other, however often it comes."""
    kind, choices = rng.choice(KINDS), sorted(labels)
    if kind == "torn":
        choices = [label for label in choices if label.split()[1] in WRITES]
    label = rng.choice(choices)
    return Fault(kind, label, rng.randint(1, labels[label]), rng.getrandbits(32))


def _verdict(outcome, right, faults):
    if outcome.get("trials") in right:
        return "exact"
    message, victims = outcome.get("message", ""), [f["victim"] for f in faults if f["victim"]]
    if outcome.get("error") in ("Damaged", "DamagedData", "StoreError"):
        if any(victim in message for victim in victims):
            return "named"
    elif "differs from it in the data" in message and any(".parquet" in v for v in victims):
        return "named"
    return f"wrong: {outcome}"


def summary(endings):
    lines = []
    for store in [*dict.fromkeys(ending.store for ending in endings), "all"]:
        own = [ending for ending in endings if store in (ending.store, "all")]
        kinds = Counter(fault["kind"] for ending in own for fault in ending.faults)
        verdicts = Counter(ending.verdict.partition(" ")[0] for ending in own)
        lines.append(f"{store}: {kinds.total()} faults {dict(kinds)} in {dict(verdicts)}")
    labels = {fault["label"] for ending in endings for fault in ending.faults}
    lines.append(f"They struck at {len(labels)} kinds of operation.")
    lines += [f"{e.notes}: {e.verdict[:2000]}\n  {e.faults}" for e in failures(endings)]
    return "\n".join(lines)


def failures(endings):
    return [ending for ending in endings if ending.verdict not in ("exact", "named")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    arguments = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    scratch = Path(tempfile.mkdtemp(prefix="cerebro-faults-"))
    with ExitStack() as stack:
        places = {}
        for store in arguments.stores:
            (home := scratch / store).mkdir()
            if store == "minio":
                places[store] = "s3://tests", stack.enter_context(servers.minio(home))
            else:
                places[store] = (
                    stack.enter_context(servers.hdfs(home)) if store == "hdfs" else home,
                    {},
                )
        endings = Campaign(places, scratch).run(arguments.faults, arguments.seed)
    print(summary(endings))
    if failures(endings):  # their notes and logs stay
        sys.exit(1)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
