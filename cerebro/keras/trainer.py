"""Running hops: whole state in, one step of `fit`, whole state out."""

import gc
import time
import warnings
from collections import OrderedDict
from dataclasses import replace
from functools import partial
from typing import Protocol

from cerebro.data.feed import Feed
from cerebro.errors import CerebroError, StoreError
from cerebro.events import Checkpoint, Hop, Outcome
from cerebro.keras import hops, inheritance, replica, saving, variables
from cerebro.keras.blueprint import Blueprint
from cerebro.keras.sidecar import Sidecar
from cerebro.keras.trainee import Trainee
from cerebro.parallel.protocol import Line
from cerebro.storage.checksums import checksum, checksums
from cerebro.storage.open_store import OpenStore
from cerebro.storage.search_folder import checkpoint_of, follows_earlier_run, model_folder_of
from cerebro.usercode.tracebacks import users_traceback

MAX_CACHED_MODELS = 32
MAX_CACHED_BYTES = 2 << 30


class Files(Protocol):
    def read(self, checkpoint: Checkpoint, file: str) -> bytes: ...
    def write(self, file: str, content: bytes) -> None: ...


class Trainer:
    """Keeps the models of the trials that it ran lately, so that each is traced once."""

    def __init__(self, blueprint: Blueprint, store: OpenStore, feed: Feed) -> None:
        self._blueprint = blueprint
        self._store = store
        self._feed = feed
        self._trainees: OrderedDict[int, Trainee] = OrderedDict()
        self._writers: dict[str, int] = {}

    def forget(self, trial: int) -> None:
        if self._trainees.pop(trial, None):
            gc.collect()  # a model is full of cycles, and holds memory that Python cannot see

    def forget_all(self) -> None:
        self._trainees.clear()
        gc.collect()

    def run(self, hop: Hop, files: Files, line: Line | None = None) -> tuple[Outcome, float]:
        """Also returns the seconds spent on the hop's own work. A share needs a `line`."""
        try:
            return self._run(hop, files, line)
        except BaseException:
            self.forget(hop.trial)  # its state is that of no checkpoint
            raise

    def _run(self, hop: Hop, files: Files, line: Line | None) -> tuple[Outcome, float]:
        trainee = self._begin(hop, files) if hop.kind == "begin" else self._resume(hop, files)
        before = None if hop.kind in ("begin", "train") else trainee.values()
        started, self._feed.waited = time.perf_counter(), 0.0
        work = partial(replica.train, line) if line else hops.BY_KIND[hop.kind]
        findings = work(trainee, self._feed, hop, self._blueprint.settings)
        seconds = time.perf_counter() - started
        if hop.share and hop.share.rank:  # the leader writes the checkpoint
            trainee.checkpoint = None
            return Outcome(checkpoint_of(hop)), seconds
        findings["waited"] = round(self._feed.waited, 4) or None

        checkpoint = trainee.checkpoint = _checkpointed(trainee, hop, files, before)
        if hop.parent_point is not None:
            findings |= {
                "point": trainee.point,
                "params": trainee.space.stored_params(trainee.point),
            }
        if hop.kind == "finish":
            findings["rescore"] &= bool(trainee.progress.logs)
            if trainee.progress.logs:  # it has had an epoch of its own
                findings["model"] = folder = model_folder_of(hop)
                saved = saving.save(trainee, self._feed, hop, self._store)
                findings["model_checksums"] = checksums(saved)
                for name, content in saved.items():
                    files.write(f"{folder}/{name}", content)
        return Outcome(checkpoint, **findings), seconds

    def _begin(self, hop: Hop, files: Files) -> Trainee:
        if hop.parent_point is None or hop.checkpoint is None:
            return self._build(hop)
        sidecar, point = _sidecar(hop.checkpoint, files), hop.point
        if hop.exact:
            inheritance.require_fit(self._blueprint, hop, hop.parent_point, sidecar)
        else:
            point = inheritance.point_that_fits(self._blueprint, hop, hop.parent_point)
        child = self._build(replace(hop, point=point))
        inheritance.inherit(child, sidecar, _values(hop.checkpoint, files))
        return child

    def _resume(self, hop: Hop, files: Files) -> Trainee:
        """A trial that trained before must not fail, and lose its model, for what changed since."""
        try:
            return self._restored(hop, files)
        except Exception as error:
            if isinstance(error, StoreError) or not follows_earlier_run(hop):
                raise
            cause = str(error) if isinstance(error, CerebroError) else users_traceback(error)
            raise StoreError(
                f"Trial {hop.trial} trained in an earlier run, but cannot be taken up here. Its "
                "checkpoint is kept: run the search again with the libraries and files that it "
                f"had then. Or delete trials/{hop.trial} in the search's folder, and it will start "
                f"afresh. The cause:\n{cause}"
            ) from error

    def _restored(self, hop: Hop, files: Files) -> Trainee:
        checkpoint, trainee = hop.checkpoint, self._trainees.get(hop.trial)
        assert checkpoint is not None
        if trainee is None or trainee.checkpoint != checkpoint:
            sidecar = _sidecar(checkpoint, files)
            if trainee is None or trainee.point != hop.point or not trainee.can_reach(sidecar):
                trainee = self._build(hop)
            held = trainee.checkpoint and trainee.checkpoint.variables == checkpoint.variables
            trainee.restore(sidecar, None if held else _values(checkpoint, files))
        self._trainees.move_to_end(hop.trial)
        return trainee

    def _build(self, hop: Hop) -> Trainee:
        cache = self._trainees
        self.forget(hop.trial)
        while cache and (
            len(cache) >= MAX_CACHED_MODELS
            or sum(trainee.nbytes for trainee in cache.values()) > MAX_CACHED_BYTES
        ):
            self.forget(next(iter(cache)))
        cache[hop.trial] = Trainee(self._blueprint, hop)
        for file in cache[hop.trial].callbacks.files:
            if self._writers.setdefault(file, hop.trial) != hop.trial:
                warnings.warn(
                    f"The callbacks of several trials write to {file}, and will spoil each other's "
                    "work. Give the builder a parameter named trial_id, and put that in the name.",
                    stacklevel=1,
                )
        return cache[hop.trial]


def _sidecar(checkpoint: Checkpoint, files: Files) -> Sidecar:
    return Sidecar.loads(files.read(checkpoint, checkpoint.sidecar))


def _values(checkpoint: Checkpoint, files: Files) -> variables.Values:
    return variables.loads(files.read(checkpoint, checkpoint.variables))


def _checkpointed(
    trainee: Trainee, hop: Hop, files: Files, before: variables.Values | None
) -> Checkpoint:
    """Variables that are as they were `before` the hop keep their file."""

    def written(file: str, content: bytes) -> str:
        files.write(file, content)
        return checksum(content)

    names, values = checkpoint_of(hop), trainee.values()
    if before and hop.checkpoint and _unchanged(before, values):
        file, digest = hop.checkpoint.variables, hop.checkpoint.variables_checksum
    else:
        file, digest = names.variables, written(names.variables, variables.dumps(values))
    return Checkpoint(file, names.sidecar, digest, written(names.sidecar, trainee.sidecar()))


def _unchanged(before: variables.Values, after: variables.Values) -> bool:
    return all(variables.same(before[group], after[group]) for group in after)
