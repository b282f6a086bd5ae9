"""Starting local workers before a search has read its table."""

import threading

import pytest

from cerebro.backend import LocalBackend, engine
from cerebro.backend.base import get_engine
from cerebro.backend.local import LocalEngine
from cerebro.errors import DataError
from cerebro.tune import GridSearch
from tests.linear import linear
from tests.models import make_table

SETUP = {"numpy": {}}


@pytest.fixture
def steps(monkeypatch):
    """What has happened to the pools and to the table, in order."""
    happened, source = [], LocalEngine.source

    class Noted(engine.Pool):
        def __init__(self, *arguments):
            happened.append("started")
            super().__init__(*arguments)

        def close(self):
            super().close()
            happened.append("stopped")

    monkeypatch.setattr(engine, "Pool", Noted)
    monkeypatch.setattr(LocalEngine, "source", lambda *a: happened.append("read") or source(*a))
    return happened


def search(store, **options):
    return GridSearch(LocalBackend(1), store, linear, {"lr": 0.1}, 1, verbose=0, **options)


def test_workers_start_before_the_table_is_read_unless_the_search_is_stored(store, steps):
    search(store, name="once").fit(make_table())
    assert steps == ["started", "read", "stopped"]
    search(store, name="once").fit(make_table())
    assert steps[3:] == ["read", "started", "stopped"]  # to build a witness


def test_the_workers_that_build_a_witness_also_extend_the_search(store, steps):
    search(store, name="once").fit(make_table())
    GridSearch(LocalBackend(1), store, linear, {"lr": 0.1}, 2, name="once").fit(make_table())
    assert steps[3:] == ["read", "started", "stopped"]


def test_workers_stop_when_the_table_is_refused(store, steps):
    with pytest.raises(DataError, match="absent"):
        search(store, label_columns=["absent"]).fit(make_table())
    assert steps == ["started", "read", "stopped"]


def test_a_head_start_neither_waits_for_nor_stops_a_search_that_has_the_workers(steps):
    local = get_engine(LocalBackend(1))
    has_them, may_end = threading.Event(), threading.Event()

    def other_search():
        with local.workers(local.plan(), SETUP):
            has_them.set()
            may_end.wait(60)

    other = threading.Thread(target=other_search)
    with local.head_start(SETUP):
        other.start()
        assert has_them.wait(60)
    with local.head_start(SETUP):
        assert steps == ["started"]
    may_end.set()
    other.join()
    assert steps == ["started", "stopped"]
