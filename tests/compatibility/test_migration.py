"""Migrating the stored searches: what is refused, what is written, and which scores are ranked."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cerebro import events
from cerebro.data.prepare.partitions import scan
from cerebro.driver.actions import steer_stored
from cerebro.driver.follower import Follower
from cerebro.errors import ConfigError
from cerebro.scheduling.steering import Prolong
from cerebro.space.tree import Space
from cerebro.storage.open_store import OpenStore
from cerebro.storage.search_folder import SearchFolder
from cerebro.storage.store import opened
from cerebro.tune import GridSearch, hp_choice, load_result
from tests.compatibility import program, program_with_objects
from tests.compatibility.outcomes import nearly, outcome_of

HERE = Path(__file__).parent


def copy_store(name, tmp_path):
    return shutil.copytree(HERE / name / "store", tmp_path / "store")


@pytest.fixture(params=["format_1", "format_2"])
def store(request, tmp_path):
    return copy_store(request.param, tmp_path)


def contents(store):
    files = (path for path in store.rglob("*") if path.is_file() and "logs" not in path.parts)
    return {path: path.read_bytes() for path in files if path.name != "lock"}


def edit_journal(folder, edit):
    """Passes the records of a journal of format 1, which has no checksums, through `edit`."""
    segment = folder / "journal" / "00000000.jsonl"
    header, *records = map(json.loads, segment.read_text().splitlines())
    lines = [json.dumps(each, separators=(",", ":")) for each in [header, *edit(records)]]
    segment.write_text("\n".join([*lines, ""]))


@pytest.mark.slow
def test_reading_and_running_a_finished_search_again_write_nothing(backend, store):
    before = contents(store)
    loaded = outcome_of(load_result(store, "grid"))
    assert outcome_of(program.grid(backend, store, 2).fit(program.table())) == loaded
    assert contents(store) == before


def rewrite_program(tmp_path, monkeypatch, old, new):
    """The stored searches' program, as its user has edited it."""
    source = Path(program.__file__).read_text()
    assert source.count(old) == 1
    name = f"edited_{tmp_path.name}"
    (tmp_path / f"{name}.py").write_text(source.replace(old, new))
    monkeypatch.syspath_prepend(tmp_path)
    return __import__(name)


@pytest.mark.parametrize(
    ("old", "new", "epochs", "difference"),
    [
        ('{"lr": 0.03, "layer": layers}', '{"lr": 0.02, "layer": layers}', 3, "the search space"),
        ("kind = np.where(a + b > c", "kind = np.where(a + b > c + 0.5", 3, "the data"),
        ("on_epoch_end=change if", "on_epoch_end=None if", 3, "builder's code.*change"),
        ("Dense(width, activation,", "Dense(width + 1, activation,", 3, "what the builder builds"),
        ("Dense(width, activation,", 'Dense(width, "softmax",', 3, "what the builder builds"),
        ("Dense(width, activation,", 'Dense(width, "softmax",', 2, "what the builder builds"),
    ],
    ids=["space", "table", "global", "width", "activation", "finished"],
)
@pytest.mark.slow
def test_another_search_is_refused_and_the_stored_one_is_untouched(
    backend, store, tmp_path, monkeypatch, old, new, epochs, difference
):
    edited, before = rewrite_program(tmp_path, monkeypatch, old, new), contents(store / "runs")
    with pytest.raises(ConfigError, match=difference):
        edited.grid(backend, store, epochs).fit(edited.table())
    assert contents(store / "runs") == before


@pytest.mark.slow
def test_another_builder_with_no_name_starts_a_new_search(backend, tmp_path, monkeypatch):
    store = copy_store("format_2", tmp_path)
    (folder,) = store.glob("runs/asha-*")
    before = contents(folder)
    edit = "Dense(width, activation,", 'Dense(width, "softmax",'
    result = rewrite_program(tmp_path, monkeypatch, *edit).asha(backend, store).fit(program.table())
    assert result.name != folder.name
    assert contents(folder) == before


@pytest.mark.slow
def test_losses_that_had_penalties_are_measured_again_before_they_are_ranked(backend, tmp_path):
    store = copy_store("format_1", tmp_path)
    true = load_result(store, "grid")

    def penalise_the_best(records):
        for record in records:
            if record.get("trial") == true.best_trial.id and "logs" in record.get("outcome", {}):
                record["outcome"]["score"] += 1
                record["outcome"]["logs"]["val_loss"] += 1
            yield record

    edit_journal(store / "runs/grid", penalise_the_best)
    assert load_result(store, "grid").best_trial.id != true.best_trial.id
    other = 1 - true.best_trial.id
    steer_stored(SearchFolder(opened(store), "grid"), Space({}), Prolong(other, 1))
    result = program.grid(backend, store, 2).fit(program.table())
    assert result.comparable
    assert len(result.trials[other].history["val_loss"]) == 3
    kept = result.trials[true.best_trial.id]
    assert kept.score == pytest.approx(true.best_score, rel=1e-4)
    first, last = true.best_trial.history["val_loss"]
    assert kept.history["val_loss"] == pytest.approx([first + 1, last], rel=1e-4)


@pytest.mark.slow
def test_a_loss_that_a_callback_may_have_changed_is_no_reason_to_refuse(backend, tmp_path):
    store = copy_store("format_1", tmp_path)

    def halve_losses(records):
        for record in records:
            if "logs" in record.get("outcome", {}):
                record["outcome"]["score"] /= 2
                record["outcome"]["logs"]["val_loss"] /= 2
            yield record

    edit_journal(store / "runs/grid", halve_losses)
    expected = json.loads((HERE / "format_1/expected.json").read_text())["extended"]
    assert program.grid(backend, store, 3).fit(program.table()).best_trial.id == expected["best"]


@pytest.mark.slow
def test_a_search_whose_results_cannot_confirm_its_builder_must_be_named(backend, tmp_path, caplog):
    store = copy_store("objects_in_format_1", tmp_path)
    (folder,) = store.glob("runs/grid-*")

    def penalise(records):
        for record in records:
            if "logs" in record.get("outcome", {}):
                record["outcome"]["score"] = record["outcome"]["logs"]["val_loss"] = 9.0
            yield record

    edit_journal(folder, penalise)
    afresh = program_with_objects.on_table(backend, store)
    assert afresh.name != folder.name
    assert f'pass name="{folder.name}"' in caplog.text
    named = program_with_objects.on_table(backend, store, name=folder.name)
    assert named.best_score == pytest.approx(afresh.best_score, rel=1e-4)


@pytest.mark.slow
def test_a_search_whose_shuffle_false_shuffled_once_goes_on_with_its_rows(backend, tmp_path):
    store = copy_store("objects_in_format_1", tmp_path)
    (folder,) = store.glob("runs/grid-*")

    def without_shuffling(records):
        records[0]["settings"]["shuffle"], records[0]["fingerprint"]["shuffle"] = False, "False"
        return records

    edit_journal(folder, without_shuffling)
    rows = load_result(store, folder.name)._state.layout.val.folder
    result = program_with_objects.on_table(backend, store, shuffle=False)
    assert (result.name, result.status) == (folder.name, "completed")
    wider, space = program.table().assign(added=1), {"lr": hp_choice([0.1, 0.3])}
    options = program.OPTIONS | {"name": folder.name, "shuffle": False}
    search = GridSearch(backend, store, program_with_objects.narrow, space, 4, **options)
    assert search.fit(wider)._state.layout.val.folder == rows


@pytest.mark.slow
def test_a_table_whose_timestamps_format_1_read_in_other_units_is_known_by_its_rows(
    backend, tmp_path
):
    store = copy_store("objects_in_format_1", tmp_path)
    (folder,), (rows,) = store.glob("runs/grid-*"), store.glob("data/*")
    for file in rows.rglob("*.parquet"):
        table = pq.read_table(file)
        pq.write_table(
            table.append_column("at", pa.array([1000] * len(table), "timestamp[ns]")), file
        )

    def with_timestamps(records):
        records[0]["fingerprint"]["data"] = "as nanoseconds"
        for split in (records[0]["layout"][name] for name in ("train", "val")):
            split["digest"] = scan(opened(store), f"{store}/{split['folder']}", 2).digest
        return records

    def resume(microseconds):
        table = pa.table(program.table()).append_column(
            "at", pa.array(microseconds, "timestamp[us]")
        )
        space, options = {"lr": hp_choice([0.1, 0.3])}, program.OPTIONS | {"name": folder.name}
        return GridSearch(backend, store, program_with_objects.narrow, space, 3, **options).fit(
            table
        )

    edit_journal(folder, with_timestamps)
    with pytest.raises(ConfigError, match="the data"):
        resume([1] * 79 + [2])
    assert resume([1] * 80).status == "completed"


def test_an_extension_of_format_1_has_lost_its_model_as_its_journal_says(tmp_path):
    store = copy_store("format_1", tmp_path)
    extended = [{"$": "TrialExtended", "trial": trial, "epochs": 3} for trial in (0, 1)]
    failed = {"$": "TrialFailed", "trial": 0, "error": "It broke.", "blame": "code"}
    edit_journal(store / "runs/grid", lambda records: [*records, *extended, failed])
    result = load_result(store, "grid")
    assert (result.trials[0].status, result.trials[0].error) == ("failed", "It broke.")
    assert not result._state.rankings()


@pytest.mark.parametrize("is_local", [True, False])
def test_a_restart_counts_only_if_it_is_complete(store, monkeypatch, is_local):
    monkeypatch.setattr(OpenStore, "is_local", is_local)
    folder, added = SearchFolder(opened(store), "grid"), events.SearchCancelled()
    history, follower = list(folder.journal().read()), Follower(folder)
    with follower.look() as state:
        assert len(state.trials) == 3
    folder.journal().restart(history[:3])
    segment = store / "runs/grid/journal/00000001.jsonl"
    complete = segment.read_bytes()
    for size in (0, 20, complete.index(b"\n") + 1, len(complete) - 1):
        segment.write_bytes(complete[:size])
        folder.journal().append([added])
        assert list(folder.journal().read()) == [*history, added]
        segment.with_name("00000002.jsonl").unlink()
    segment.write_bytes(complete)
    folder.journal().append([added])
    assert list(folder.journal().read()) == [*history[:3], added]
    with follower.look() as state:
        assert (len(state.trials), state.cancelled) == (1, True)


KILLED = """
import os, signal, sys
from cerebro.backend import LocalBackend
from cerebro.storage.journal import Journal
from tests.compatibility import program

restart = Journal.restart

def die(journal, history):
    if sys.argv[2] == "after":
        restart(journal, history)
    os.kill(os.getpid(), signal.SIGKILL)

Journal.restart = die
program.asha(LocalBackend(1), sys.argv[1]).fit(program.table())
"""


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_killed_migration_has_changed_one_file_or_none(backend, tmp_path, moment):
    store = copy_store("format_2", tmp_path)
    (folder,) = store.glob("runs/asha-*")
    before, paths = contents(store), os.pathsep.join(sys.path)
    command = [sys.executable, "-c", KILLED, store, moment]
    ended = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, check=False)
    assert ended.returncode == -signal.SIGKILL
    after = contents(store)
    if moment == "after":
        del after[folder / "journal/00000001.jsonl"]
    assert after == before
    expected = nearly(json.loads((HERE / "format_2/expected.json").read_text()))
    assert outcome_of(program.asha(backend, store).fit(program.table())) == expected["resumed"]
