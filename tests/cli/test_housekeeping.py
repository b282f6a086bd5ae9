"""`cerebro show`'s sizes, `rm` and `gc`, in a folder and in a store that acts as a remote one."""

import json
import sys
from pathlib import Path

import pytest

from cerebro.cli.main import main
from cerebro.driver.follower import Follower
from cerebro.errors import Damaged
from cerebro.storage.open_store import OpenStore
from cerebro.storage.search_folder import SearchFolder
from cerebro.storage.volumes import mounts
from cerebro.tracking import Logger
from cerebro.tune import load_result
from tests import faults
from tests.linear import linear, native
from tests.models import make_table, search


@pytest.fixture
def command(store, capsys):
    def run(name, *more):
        status = main([name, store.prefix_path, *more])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def in_bucket(monkeypatch):
    monkeypatch.setattr(mounts, "is_bucket", lambda path: True)


@pytest.fixture
def run(numpy_backend, store):
    def run(name, seed=0, **options):
        table = make_table(seed=seed)
        return search(numpy_backend, store, linear, None, 1, table, name=name, **options)

    return run


def files_of(store):
    return set(store.files(store.prefix_path))


@pytest.mark.parametrize("is_remote", [False, True])
def test_removing_and_collecting_leave_only_other_searches_and_the_users_files(
    request, store, run, command, is_remote
):
    if is_remote:
        request.getfixturevalue("in_bucket")
    kept = run("kept")
    before = files_of(store)
    run("gone", seed=1)
    (table,) = {file[:21] for file in files_of(store) - before if "/train_data/" in file}
    mine = {"runs/gone/trials/0/notes.txt", f"{table}/val_data/part-00009.parquet", "data/a.csv"}
    for file in mine:
        store.write(store.absolute(file), b"mine")
    sizes = {each["name"]: each["bytes"] for each in json.loads(command("show", "--json")[1])}
    own = [f for f in files_of(store) if "/kept/" in f and not f.endswith("/lock")]
    assert sizes["kept"] == sum(Path(store.absolute(file)).stat().st_size for file in own)
    everything = files_of(store)
    assert "Nothing was deleted" in command("rm", "gone")[1]
    assert files_of(store) == everything
    assert "notes.txt" in command("rm", "gone", "--yes")[1]
    assert table in command("gc")[1]
    assert "Freed" in command("gc", "--yes")[1]
    assert files_of(store) - before == mine
    assert not any(".batches/" in file for file in files_of(store))
    assert load_result(store, "kept", linear).trials == kept.trials
    assert (
        native(kept.best_trial).get_weights()[0].tolist()
        == kept.replay(0).get_weights()[0].tolist()
    )
    assert command("gc", "--yes") == (0, "There is nothing to free.\n")
    assert command("rm", "gone", "--yes")[0] == 2


def test_a_terminal_is_asked(store, run, command, monkeypatch):
    run("s")
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    for answer, is_left in (("", True), ("Y", False)):
        monkeypatch.setattr("builtins.input", lambda question, answer=answer: answer)
        command("rm", "s")
        assert store.exists(SearchFolder(store, "s").root) == is_left


def test_a_running_search_is_left_alone_and_one_that_starts_keeps_every_table(store, run, command):
    class Meddler(Logger):
        def on_epoch_end(self, trial, epoch, logs):
            said.extend([command("rm", "busy", "--yes"), command("gc", "--yes")])

    said = []
    run("old", seed=1)
    command("rm", "old", "--yes")
    with SearchFolder(store, "starting").lock():
        assert '"starting" is starting' in command("gc", "--yes")[1]
    run("busy", loggers=[Meddler()]).replay(0)
    assert (said[0][0], "is running" in said[0][1], "Freed" in said[1][1]) == (2, True, True)
    assert len(store.folders(store.absolute("data"))) == 1
    faults.flip(SearchFolder(store, "busy").path("journal/00000000.jsonl"))
    assert "All prepared tables are kept" in command("gc", "--yes")[1]


@pytest.mark.usefixtures("in_bucket")
def test_a_reader_among_the_batches_goes_on_in_the_copy_and_damage_is_told(store, run, command):
    class Looker(Logger):
        def on_epoch_end(self, trial, epoch, logs):
            with follower.look() as state:
                statuses.append(state.status)

    folder = SearchFolder(OpenStore(store.prefix_path), "s")
    follower, statuses = Follower(folder), []
    run("s", loggers=[Looker()])
    command("gc", "--yes")
    with follower.look() as state:
        assert [*statuses, state.status] == ["running", "completed"]
    assert follower.seen == len(list(folder.journal().read()))
    faults.flip(folder.path("journal/00000000.joined"))
    with pytest.raises(Damaged, match="joined is damaged"):
        load_result(store, "s")


def test_a_table_of_a_search_that_lies_elsewhere_is_kept(numpy_backend, store, command, tmp_path):
    other = OpenStore(store.prefix_path, runs_path=tmp_path / "elsewhere")
    search(numpy_backend, other, linear, None, 1, make_table())
    assert command("gc", "--yes") == (0, "There is nothing to free.\n")
