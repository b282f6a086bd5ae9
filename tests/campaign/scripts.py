"""What a user runs again and again until it ends. Each run is a process of its own."""

import hashlib
import io
import json
import logging
import os
import traceback
from dataclasses import dataclass
from pathlib import Path

from cerebro.errors import CerebroError
from cerebro.storage import Store, checkpoint_files, lease, retry, segments
from cerebro.storage.store import opened
from cerebro.tune import ASHASearch, GridSearch, PBTSearch, RandomSearch, hp_choice, hp_loguniform
from cerebro.worker import service  # noqa: F401  # loaded once, for all forks
from tests.campaign.forks import ForkedBackend
from tests.campaign.injection import Injector, subject_of
from tests.linear import linear, native
from tests.models import make_table

SCRIPTS = ("grid", "asha", "pbt", "groups")


def table(version=0):
    return make_table(80, version)


@dataclass(frozen=True)
class Run:
    """ "grid" fits a file, and is then extended; "asha" prepares first; "pbt" fits a DataFrame.

    The trials of "groups" hop in threes.
    """

    script: str
    uri: str
    options: dict
    notes: Path
    faults: tuple = ()
    name: str = "s"

    @property
    def source(self):
        return self.notes / "source.parquet"

    def main(self):
        """Leaves its outcome among the notes, unless it is killed."""
        with (self.notes / "log").open("a") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        logging.basicConfig(level=logging.WARNING, force=True)
        retry.BACK_OFF_S, lease.LIFE_S, segments.BATCHES = (0.01,) * 6, 6.0, 8
        in_turns = self.script == "groups" and self.faults and self.faults[0].seed % 2
        if self.script in ("grid", "asha") or in_turns:  # all writes then go in the background
            checkpoint_files.LARGE_BYTES = 0
        store = Store(self.uri, **self.options)
        Injector(self.faults, self.notes, opened(store), self._replace).install()
        spares = 2 + sum(fault.label.startswith("worker") for fault in self.faults)
        try:
            with ForkedBackend(2, spares, memory_cache_gb=0, disk_cache_size_gb=0) as backend:
                outcome = {"trials": list(map(_seen, self._search(backend, store).trials))}
        except (CerebroError, KeyboardInterrupt) as error:
            outcome = {"error": type(error).__name__, "message": str(error)}
        except Exception:
            outcome = {"error": "a bug", "message": traceback.format_exc()}
        (self.notes / "outcome").write_text(json.dumps(outcome))
        os._exit(0)

    def _search(self, backend, store):
        options = {"name": self.name, "visit_order": "fixed", "verbose": 0, "max_retries": 9}
        space = {"lr": hp_loguniform(low=0.01, high=0.5)}
        if self.script == "asha":
            backend.prepare_data(store, table(), 0.25)
            options |= {"reduction_factor": 2, "checkpoint_every": "epoch"}
            return ASHASearch(backend, store, linear, space, 2, 2, **options).fit_on_prepared_data()
        if self.script == "pbt":
            return PBTSearch(backend, store, linear, space, 2, 2, **options).fit(table())
        if self.script == "groups":
            return RandomSearch(backend, store, _in_groups, space, 6, 2, **options).fit(table())
        space, extending = {"lr": hp_choice([0.1, 0.2, 0.3])}, self.notes / f"extending-{self.name}"
        if not extending.exists():
            GridSearch(backend, store, linear, space, 1, **options).fit(self.source)
            extending.touch()
        return GridSearch(backend, store, linear, space, 2, **options).fit(self.source)

    def _replace(self, rng):
        """Puts other rows in the place of a prepared file, or of the source before it is read."""
        store = opened(Store(self.uri, **self.options))
        files = [store.absolute(file) for file in store.files(store.prefix_path)]
        if not any(subject_of(file) == "journal" for file in files):
            return self.script == "grid" and self.rewrite_source(1)
        parts = [file for file in files if file.endswith(".parquet") and "staging" not in file]
        if not parts:
            return None
        path = rng.choice(parts)
        rows = make_table(rng.choice([10, 30]), 2).to_parquet()
        store.volume.write(path, io.BytesIO(rows))
        return path

    def rewrite_source(self, version):
        self.source.write_bytes(table(version).to_parquet())
        return str(self.source)


def _in_groups(params):
    return linear(params, group="all")


def _seen(trial):
    weights = native(trial).get_weights() if trial.score is not None else []
    digest = hashlib.sha256(b"".join(weight.tobytes() for weight in weights)).hexdigest()
    return [trial.params, trial.status, trial.error, trial.score, trial.history, digest]
