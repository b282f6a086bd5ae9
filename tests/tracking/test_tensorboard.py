"""Read back by TensorBoard's own loader."""

from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.hparams import metadata

from cerebro import events
from cerebro.storage.search_folder import SearchFolder
from cerebro.tracking.tensorboard import TensorBoard
from tests import faults
from tests.tracking import stepping
from tests.tracking.replaying import get_journal, tell


@pytest.fixture
def folder(store):
    return SearchFolder(store, "s")


def logged(folder, trial, tag):
    files = sorted(Path(folder.logs_path, str(trial)).glob("*tfevents*"))
    found = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
    return [
        (event.step, value) for event in found for value in event.summary.value if value.tag == tag
    ]


def assert_exported(folder, state):
    for trial in state.trials:
        expected = [(n, pytest.approx(e.logs["val_loss"])) for n, e in enumerate(trial.epochs)]
        assert [
            (step, v.simple_value) for step, v in logged(folder, trial.id, "val_loss")
        ] == expected
        assert len(logged(folder, trial.id, metadata.SESSION_START_INFO_TAG)) == 1


def test_parameters_keep_their_types(folder):
    state = tell(
        TensorBoard(folder), folder, get_journal(opt={"name": "sgd", "fast": True}, sizes=(1, 2))
    )
    ((_, start),) = logged(folder, 0, metadata.SESSION_START_INFO_TAG)
    params = metadata.parse_session_start_info_plugin_data(
        start.metadata.plugin_data.content
    ).hparams
    assert params["x"].number_value == state.trials[0].params["x"]
    assert (params["opt.name"].string_value, params["opt.fast"].bool_value) == ("sgd", True)
    assert params["sizes"].string_value == "(1, 2)"


@pytest.mark.parametrize("unlogged", [0, 15])
def test_a_resumed_search_has_each_point_once(folder, unlogged):
    journal = get_journal()
    half = len(journal) // 2
    tell(TensorBoard(folder), folder, journal, stop=half - unlogged)
    assert_exported(folder, tell(TensorBoard(folder), folder, journal, start=half))


def test_a_torn_record_is_written_again(folder):
    journal = get_journal(1)
    tell(TensorBoard(folder), folder, journal, stop=len(journal) // 2)
    (file,) = Path(folder.logs_path).glob("0/*")
    file.write_bytes(file.read_bytes()[:-3])
    assert_exported(folder, tell(TensorBoard(folder), folder, journal, start=len(journal)))


def test_old_points_go_when_a_trial_or_a_search_starts_again_but_others_files_stay(folder):
    journal = get_journal()
    folder.store.write(f"{folder.logs_path}/0/notes.txt", b"mine")
    tell(TensorBoard(folder), folder, journal)
    rewound = [*journal, events.TrialRewound(0, "start")]
    assert_exported(folder, tell(TensorBoard(folder), folder, rewound, start=len(journal)))
    assert_exported(
        folder, tell(TensorBoard(folder), folder, get_journal(epochs=2, created_at=1.8e9))
    )
    assert folder.store.read(f"{folder.logs_path}/0/notes.txt") == b"mine"


def test_trials_of_two_searches_are_in_groups_of_their_own(store):
    groups = set()
    for folder in (SearchFolder(store, "s"), SearchFolder(store, "t")):
        tell(TensorBoard(folder), folder, get_journal(2))
        for trial in range(2):
            ((_, start),) = logged(folder, trial, metadata.SESSION_START_INFO_TAG)
            content = start.metadata.plugin_data.content
            groups.add(metadata.parse_session_start_info_plugin_data(content).group_name)
    assert groups == {"s/0", "s/1", "t/0", "t/1"}


def test_a_remote_store_gets_only_new_files_and_damaged_ones_are_replaced(folder, monkeypatch):
    written, real, journal = [], folder.store.write, get_journal(1)
    monkeypatch.setattr(type(folder.store), "is_local", False)
    monkeypatch.setattr(
        folder.store, "write", lambda *given: written.append(given[0]) or real(*given)
    )
    tell(TensorBoard(folder), folder, journal, stop=len(journal) // 2)
    faults.flip(written[0])
    assert_exported(folder, tell(TensorBoard(folder), folder, journal, start=len(journal) // 2))
    assert len(set(written)) == len(written)


@pytest.mark.parametrize(("stop", "start"), [(20, 20), (20, 45), (45, 45), (2, 60)])
def test_a_curve_has_each_step_once_after_a_retry_and_a_resume(folder, stop, start):
    journal = stepping.run(fate=stepping.losing_once(0))
    tell(TensorBoard(folder), folder, journal, stop=stop)
    assert_exported(folder, tell(TensorBoard(folder), folder, journal, start=start))
    losses = [(step, value.simple_value) for step, value in logged(folder, 0, "steps/loss")]
    assert losses == [(step, pytest.approx(10 / step)) for step in range(10, 201, 10)]


def test_each_fold_has_its_curves_before_an_epoch_has_ended(folder):
    tell(TensorBoard(folder), folder, stepping.until(stepping.run(1, folds=2), 17))
    for fold in range(2):
        left = logged(folder, 0, f"steps/seconds_left/fold_{fold}")
        assert [(step, value.simple_value) for step, value in left] == [
            (10, 95),
            (20, 90),
            (30, 85),
        ]
