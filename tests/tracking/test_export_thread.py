import threading

import pytest

from cerebro.storage.search_folder import SearchFolder
from cerebro.tracking.export_thread import ExportThread
from cerebro.tracking.exporter import Exporter, Refused
from tests.tracking.replaying import get_journal, tell


class Record(Exporter):
    title = key = "record"

    def __init__(self, trouble=lambda trial: None):
        self.trouble, self.epochs, self.status, self.recalled = trouble, {}, None, False

    def open(self, state):
        pass

    def update(self, trial):
        self.trouble(trial)
        self.epochs[trial.id] = len(trial.epochs)

    def close(self, status, best):
        self.status = status

    def recall(self, receipt):
        self.recalled = True


@pytest.fixture
def folder(store):
    return SearchFolder(store, "s")


def run_again(folder, state):
    record = Record()
    export_thread = ExportThread(record, folder)
    export_thread.catch_up(state)
    export_thread.end()
    export_thread.flush()
    return record


def test_a_passing_error_loses_nothing_and_a_refusal_only_its_own_part(folder, caplog):
    errors = [ConnectionError("down")]

    def trouble(trial):
        if errors:
            raise errors.pop()
        if trial.id == 1:
            raise Refused("too long")

    record = Record(trouble)
    state = tell(record, folder, get_journal())
    assert (record.epochs, record.status) == ({0: 4, 2: 4}, "completed")
    assert "record failed, and the search goes on: down" in caplog.text
    assert run_again(folder, state).epochs[1] == 4
    assert run_again(folder, state).recalled


def test_an_exporter_that_hangs_is_left_behind_and_caught_up_later(folder, monkeypatch, caplog):
    monkeypatch.setattr("cerebro.tracking.export_thread.PATIENCE_S", 0.2)
    release = threading.Event()
    hanging = Record(lambda trial: release.wait())
    state = tell(hanging, folder, get_journal())
    assert (hanging.epochs, hanging.status) == ({}, None)
    assert 'record lacks the end of "s"' in caplog.text
    release.set()
    monkeypatch.undo()
    record = run_again(folder, state)
    assert (record.epochs, record.status) == ({0: 4, 1: 4, 2: 4}, "completed")
