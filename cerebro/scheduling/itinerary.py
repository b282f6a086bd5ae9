"""The hops that made a trial what it is, read back from the state."""

from dataclasses import replace

from cerebro.events import Hop, HopKind, get_split
from cerebro.scheduling.model_record import ModelRecord
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord


def lineage(state: SearchState, trial: TrialRecord) -> list[TrialRecord]:
    """The trial's ancestors, oldest first, and then itself."""
    line = [trial]
    while line[0].origin:
        line.insert(0, state.trials[line[0].origin.parent])
    return line


def itinerary(state: SearchState, model: ModelRecord) -> list[Hop]:
    """The hops that would train this model again, its ancestors' included, in order.

    Under `keep="best"` they end with its best epoch, and for a failed trial with its error.
    """
    trials = lineage(state, state.trials[model.trial])
    records = [trial.get_model(model.fold) for trial in trials]
    ends = [*(record.inherited for record in records[1:]), model.kept_epochs]
    hops = []
    for trial, record, end in zip(trials, records, ends, strict=True):
        begin = Hop("", trial.id, "begin", record.inherited, 0, trial.point, fold=model.fold)
        own = model.epochs[record.inherited : end]
        planned = own[0].planned_epochs if own else None
        hops.append(replace(begin, constants=record.constants, planned_epochs=planned))
        for number in range(record.inherited, end):
            epoch = model.epochs[number]
            passes: dict[HopKind, list[int]] = {"train": epoch.trained, "validate": epoch.validated}
            for kind, visits in passes.items():
                for partition in visits:
                    hop = replace(begin, kind=kind, epoch=number, partition=partition)
                    first, last = partition == visits[0], partition == visits[-1]
                    hop = replace(hop, first=first, last=last, planned_epochs=epoch.planned_epochs)
                    hops.append(hop)
    if trial.error and trial.blame != "diverged":
        hops += _list_last_hops(state, trial, model, replace(begin, epoch=len(model.epochs)))
    elif not (trial.error or model.best):
        hops.append(replace(begin, kind="finish", epoch=len(model.epochs)))
    return hops


def _list_last_hops(
    state: SearchState, trial: TrialRecord, model: ModelRecord, begin: Hop
) -> list[Hop]:
    """The hops of the epoch that a trial failed in, up to the one that failed.

    Where the journal does not say which that was, they are the whole epoch's.
    """
    last_kind, last, _ = trial.failed_hop or ("validate", None, None)
    if last_kind in ("begin", "finish", "rescore"):
        return [] if last_kind == "begin" else [replace(begin, kind="finish")]
    hops, begin = [], replace(begin, planned_epochs=state.count_all_epochs(trial))
    passes: dict[HopKind, list[int]] = {"train": model.current.trained}
    passes |= {"validate": model.current.validated} if last_kind == "validate" else {}
    for kind, met in passes.items():
        count = len(state.layout.split(get_split(kind)).partitions)
        rest = [n for n in range(count) if n not in met]
        if last is not None:
            rest = [last] if kind == last_kind else []
        for place, partition in enumerate([*met, *rest]):
            hop = replace(begin, kind=kind, partition=partition)
            hops.append(replace(hop, first=place == 0, last=place == count - 1))
    return hops
