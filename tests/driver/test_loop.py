"""The real driver, journal and store, with a stand-in for the workers."""

import itertools
import json
import os
from collections import deque
from contextlib import suppress

import pytest

from cerebro import events
from cerebro.driver.loop import Driver
from cerebro.events import Limits, Place, Settings
from cerebro.scheduling import signals
from cerebro.scheduling.policies.asha import ASHA
from cerebro.scheduling.policies.full import FullTraining, random_sampler
from cerebro.scheduling.policies.pbt import PBT
from cerebro.scheduling.policies.tpe import TPESampler
from cerebro.scheduling.scheduler import Scheduler
from cerebro.scheduling.state import SearchState
from cerebro.space.tree import Space
from cerebro.storage.search_folder import SearchFolder
from cerebro.tune import hp_uniform
from tests.simulation import layout_of, pretend, reply_to

SPACE = Space({"x": hp_uniform(0, 1)})


class Killed(BaseException):
    pass


class Workers:
    """A checkpoint is the list of partitions trained on, so it can be compared with the visits."""

    def __init__(self, folder):
        self.folder = folder
        self.replies = deque(signals.WorkerJoined(Place(n)) for n in range(2))

    def next_signal(self, until):
        return self.replies.popleft()

    def run(self, worker, order):
        [hop], trained = order.group, []
        if hop.checkpoint:
            name = hop.checkpoint.variables
            trained = json.loads(order.files.get(name) or self.folder.read(name))
        trained += [hop.partition] * (hop.kind == "train")
        outcome = pretend(hop, hop.point["x"] + 1 / (hop.epoch + 1))
        files = dict.fromkeys(vars(outcome.checkpoint).values(), json.dumps(trained).encode())
        within_epoch = hop.kind == "train"
        for name in list(files) if order.store_every_hop or not within_epoch else ():
            self.folder.write(name, files.pop(name))
        self.replies.append(reply_to(hop, signals.HopSucceeded(outcome, 1.0, files)))

    def nudge(self):
        pass

    def tell_all(self, order):
        pass


def drive(folder, policy, every_hop, records=None):
    """With `records`, the driver is killed, with no time to tidy, when it has written so many."""
    journal = folder.journal()
    if not journal.exists():
        journal.append([events.SearchCreated("s", {}, Settings(), layout_of(2, 1))])
    state, append = SearchState.fold(journal.read()), journal.append

    def append_until_killed(batch):
        nonlocal records
        append(batch[:records])
        records -= len(batch)
        if records <= 0:
            raise Killed

    if records is not None:
        journal.append = append_until_killed
    scheduler = Scheduler(state, SPACE, policy, 2, 3)
    Driver(folder, journal, scheduler, Workers(folder), [], every_hop).run(Limits(4, 2), True)
    return state


@pytest.mark.parametrize(
    ("policy", "every_hop"),
    [
        (FullTraining(random_sampler(SPACE)), True),
        (FullTraining(random_sampler(SPACE)), False),
        (ASHA(TPESampler(SPACE), 1, 2, 1), True),
        (PBT(SPACE, 1, 0.5, 0.25), True),
    ],
)
def test_a_search_resumes_from_every_prefix_of_its_journal(store, monkeypatch, policy, every_hop):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr("cerebro.driver.checkpoints.Checkpoints.store_in_memory", lambda self: None)
    for records in itertools.count(1):
        folder = SearchFolder(store, f"s{records}")
        with suppress(Killed):
            drive(folder, policy, every_hop, records)
            break
        state = drive(folder, policy, every_hop)
        assert state.status == "completed"
        assert sum(trial.reason != "replaced" for trial in state.trials) == 4
        for trial in state.trials:
            visits = [partition for epoch in trial.epochs for partition in epoch.trained]
            assert json.loads(folder.read(trial.models[0].checkpoint.variables)) == visits
        needed = {file for trial in state.trials for file in trial.files() if ".model" not in file}
        assert {f"trials/{file}" for file in store.files(folder.path("trials"))} == needed
    assert records > 30


def test_a_trial_whose_checkpoints_are_gone_starts_again(store):
    folder, policy = SearchFolder(store, "s"), FullTraining(random_sampler(SPACE))
    with pytest.raises(Killed):
        drive(folder, policy, True, 20)
    folder.delete("trials")
    for trial in drive(folder, policy, True).trials:
        assert len(json.loads(folder.read(trial.models[0].checkpoint.variables))) == 4
