"""The hops that made a trial what it is, read back from the state."""

from dataclasses import replace

from cerebro.events import Hop, HopKind
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord


def lineage(state: SearchState, trial: TrialRecord) -> list[TrialRecord]:
    """The trial's ancestors, oldest first, and then itself."""
    line = [trial]
    while line[0].origin:
        line.insert(0, state.trials[line[0].origin.parent])
    return line


def itinerary(state: SearchState, trial: TrialRecord) -> list[Hop]:
    """The hops that would train this trial or fold again, its ancestors' included, in order.

    Under `keep="best"` they end with its best epoch.
    """
    line = [member.of_fold(trial.fold) for member in lineage(state, state.trials[trial.id])]
    hops = []
    for member, end in zip(
        line, [*(t.inherited for t in line[1:]), trial.kept_epochs], strict=True
    ):
        begin = Hop("", member.id, "begin", member.inherited, 0, member.point)
        hops.append(replace(begin, constants=member.origin.constants) if member.origin else begin)
        for number in range(member.inherited, end):
            epoch = trial.epochs[number]
            passes: dict[HopKind, list[int]] = {"train": epoch.trained, "validate": epoch.validated}
            for kind, visits in passes.items():
                for partition in visits:
                    hop = Hop("", member.id, kind, number, partition, member.point)
                    first, last = partition == visits[0], partition == visits[-1]
                    hops.append(replace(hop, first=first, last=last))
    if not (state.trials[trial.id].error or trial.best):
        hops.append(Hop("", trial.id, "finish", len(trial.epochs), 0, trial.point))
    return [replace(hop, fold=trial.fold) for hop in hops]
