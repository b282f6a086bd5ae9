"""Validating an earlier format's checkpoints again, by today's rules and with today's builder.

That serves twice. A builder that makes another network cannot reproduce the journal's results.
And a score that those formats defined otherwise, such as a loss with penalties, is replaced.
"""

import io
import math
import pickle
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from cerebro.data.tensors.wiring import PADDING
from cerebro.driver.resuming.fingerprints import refuse_changes
from cerebro.driver.worker_group import WorkerGroup
from cerebro.errors import SearchFailed
from cerebro.events import Checkpoint, Event, Hop, HopFinished, Outcome
from cerebro.layout import SplitName, column_names
from cerebro.scheduling import signals
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.storage.search_folder import SearchFolder
from cerebro.training.sidecar import Sidecar
from cerebro.worker.messages import RunGroup

_ROUNDING = 1e-4
_NOISE = 0.02  # as of another device, or of a function that draws at random

Measured = dict[str, Outcome | None]
"""By the name of its sidecar, what validating a checkpoint gave; None if nothing did."""


class _Pass(NamedTuple):
    """A validation of `source`, with its next hop and the files that it has in memory."""

    source: str
    hop: Hop
    files: dict[str, bytes]


def measure(
    workers: WorkerGroup, state: SearchState, trials: list[TrialRecord], max_retries: int
) -> Measured:
    """Validate each checkpoint that a score of these trials rests on. It writes nothing."""
    count = len(state.layout.of_fold(0).val.partitions)
    partitions = frozenset[tuple[SplitName, int]](("val", number) for number in range(count))
    passes = {each.source: each for trial in trials for each in _plan_passes(trial)}
    waiting = deque(passes.values())
    measured: Measured = dict.fromkeys(passes)
    running: dict[int, _Pass] = {}
    losses = 0
    while waiting or running:
        for worker in workers.idle[: len(waiting)]:
            source, hop, files = running[worker] = waiting.popleft()
            attempt = f"{PurePosixPath(source).stem}.{hop.partition}"
            first, last = hop.partition == 0, hop.partition == count - 1
            hop = replace(hop, attempt=attempt, first=first, last=last)
            workers.run(worker, RunGroup((hop,), partitions, files, False, stores=False))
        signal = workers.next_signal(math.inf)
        if isinstance(signal, signals.WorkerLost) and signal.worker in running:
            losses += 1
            if losses > max_retries:
                raise SearchFailed(f'"{state.name}" was not migrated: a worker {signal.reason}')
            waiting.append(running.pop(signal.worker))
        if not isinstance(signal, signals.GroupEnded):
            continue
        (worker,) = running.keys() & workers.idle
        source, hop, files = running.pop(worker)
        match signal.replies[hop.key]:
            case signals.HopRaised(error, blame) if blame != "data":
                cause = f"trial {hop.trial} cannot be taken up: {error}"
                refuse_changes(state.name, [f"what the builder builds ({cause})"])
            case signals.HopSucceeded(outcome) if hop.partition == count - 1:
                measured[source] = outcome
            case signals.HopSucceeded(outcome, _, made):
                hop = replace(hop, partition=hop.partition + 1, checkpoint=outcome.checkpoint)
                waiting.appendleft(_Pass(source, hop, files | made))
    return measured


def _plan_passes(trial: TrialRecord) -> Iterator[_Pass]:
    for record in filter(None, (trial.fallback, trial)):
        # Once the best epoch's model is stored, a new score must not put the last epoch ahead.
        is_settled = record.best_epoch and any(model.folder for model in record.models)
        for model in record.models:
            checkpoints: list[Checkpoint | None] = [model.best.checkpoint] if model.best else []
            if not is_settled:
                checkpoints.append(model.epoch_checkpoint)
            if model.rescored or model.current.logs:
                checkpoints.append(model.checkpoint)
            for each in filter(None, checkpoints):
                hop = Hop("", trial.id, "rescore", len(model.epochs), 0, trial.point, each)
                yield _Pass(each.sidecar, replace(hop, fold=model.fold), {})


def require_same_network(
    folder: SearchFolder, state: SearchState, history: list[Event], measured: Measured
) -> None:
    """Refuse the builder if most checkpoints give results that no change of rules explains."""
    columns = state.layout.columns
    labels = [columns[name] for name in column_names(state.layout.labels) if name in columns]
    if any(column.ragged or column.low == PADDING for column in labels):
        return  # how padding counts has changed, in losses and in metrics
    pairs = _pair_results(history, measured)
    in_keras = "keras_backend" in state.fingerprint
    contradictions = (_find_contradiction(folder, hop, new, in_keras) for hop, new in pairs)
    found = list(filter(None, contradictions))
    if 2 * len(found) > len(pairs):
        refuse_changes(state.name, [f"what the builder builds ({found[0]})"])


def _find_contradiction(
    folder: SearchFolder, hop: HopFinished, new: Outcome, in_keras: bool
) -> str | None:
    """A result that differs, as a phrase.

    An epoch's checkpoint is taken after its hooks, which may have changed the weights or the loss.
    Keras's has a log of their other changes.
    """
    old_logs, new_logs = hop.outcome.logs or {}, new.logs or {}
    losses = old_logs.get("val_loss"), new_logs.get("val_loss")
    if _agree(hop.outcome.score, new.score, _ROUNDING) or _agree(*losses, _ROUNDING):
        return None
    sidecar = Sidecar.loads(folder.read(hop.outcome.checkpoint.sidecar))
    if hop.kind == "validate" and (sidecar.progress.stale or sidecar.extras.get("edits")):
        return None
    has_hooks = _has_hooks(sidecar)
    for name, now in new_logs.items():
        then = old_logs.get(name)
        if not (isinstance(then, float) and isinstance(now, float)) or _agree(then, now, _NOISE):
            continue
        had_penalties = in_keras and now < then
        if not (name.endswith("_loss") and (had_penalties or has_hooks)):
            return f"trial {hop.trial} had a {name} of {then:.4g}, and with it has {now:.4g}"
    return None


def _has_hooks(sidecar: Sidecar) -> bool:
    """Whether the trial has callbacks or an `on_epoch_end`. PyTorch's are in a pickle."""
    if "hooks" not in sidecar.extras:
        return sidecar.extras.get("callbacks") is not None or bool(sidecar.progress.epoch_weights)
    try:
        callbacks, functions, _ = _PlainUnpickler(io.BytesIO(sidecar.extras["hooks"])).load()
    except pickle.UnpicklingError:  # some function keeps objects
        return True
    return bool(callbacks or functions.get("on_epoch_end"))


class _PlainUnpickler(pickle.Unpickler):
    """Loads plain data, with a key in place of each object of the build."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(name)

    def persistent_load(self, key: Any) -> Any:
        return key


def confirm_network(history: list[Event], measured: Measured) -> bool:
    """Whether at least half of the checkpoints give some result just as the journal has it."""
    pairs, confirmed = _pair_results(history, measured), 0
    for hop, new in pairs:
        old_logs, new_logs = hop.outcome.logs or {}, new.logs or {}
        confirmed += any(_agree(old_logs.get(name), new_logs[name], _ROUNDING) for name in new_logs)
    return 2 * confirmed >= len(pairs)


def are_reproduced(history: list[Event], measured: Measured) -> bool:
    pairs = _pair_results(history, measured)
    return all(_agree(hop.outcome.score, new.score, _ROUNDING) for hop, new in pairs)


def amend(state: SearchState, history: list[Event], measured: Measured) -> list[Event]:
    """The history, in which scores have today's `row_set` only if they follow today's rules.

    If all scores are reproduced, those of earlier epochs are taken to follow them too. If not, an
    earlier epoch keeps its score and `row_set`, and so competes only with others of its kind.
    """
    reproduced = are_reproduced(history, measured)
    pairs = _pair_results(history, measured)
    by_rows = {hop.outcome.row_set: new.row_set for hop, new in pairs}
    by_model = {(hop.trial, hop.fold): new.row_set for hop, new in pairs}

    def amend_outcome(hop: HopFinished) -> Outcome:
        old, source = hop.outcome, hop.outcome.checkpoint.sidecar
        row_set = by_model.get((hop.trial, hop.fold)) or by_rows.get(old.row_set, old.row_set)
        if reproduced:
            return replace(old, row_set=row_set)
        if new := measured.get(source):
            logs = {**(old.logs or {}), **(new.logs or {})}
            return replace(old, score=new.score, logs=logs, row_set=row_set)
        if source in measured or state.settings.keep == "best":  # it would be ranked
            return replace(old, score=math.nan, row_set=row_set)
        return old

    return [
        replace(event, outcome=amend_outcome(event))
        if isinstance(event, HopFinished) and event.outcome.logs is not None
        else event
        for event in history
    ]


def _pair_results(history: list[Event], measured: Measured) -> list[tuple[HopFinished, Outcome]]:
    """Each validation in the journal whose checkpoint has been measured, with the new result."""
    pairs = []
    for event in history:
        if isinstance(event, HopFinished) and event.outcome.logs is not None:
            new = measured.get(event.outcome.checkpoint.sidecar)
            if new is not None:
                pairs.append((event, new))
    return pairs


def _agree(then: object, now: object, tolerance: float) -> bool:
    if not (isinstance(then, float) and isinstance(now, float)):
        return False
    return (math.isnan(then) and math.isnan(now)) or math.isclose(then, now, rel_tol=tolerance)
