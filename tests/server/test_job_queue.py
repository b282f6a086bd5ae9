"""Actions that reach the server's queue while their search's process is being started."""

import threading

import pytest

from cerebro.errors import Untimely
from cerebro.jobs import schema
from cerebro.scheduling.steering import Add, Resume
from cerebro.server import job_queue, kept_builder
from cerebro.server.admission import Admission
from cerebro.server.catalogue import Catalogue
from cerebro.storage.open_store import OpenStore
from tests.faults import wait_until
from tests.integration.serving import home_in, job

ADD = Add({"lr": 0.05})


class SlowAdmission(Admission):
    """Keeps the queue's thread, for a moment, at its last step before it starts a process."""

    def __init__(self, home):
        super().__init__(home, [], [])
        self.reached = threading.Event()

    def admit(self, *arguments):
        super().admit(*arguments)
        if threading.current_thread() is not threading.main_thread() and not self.reached.is_set():
            self.reached.set()
            threading.Event().wait(0.5)


@pytest.fixture
def starting(tmp_path):
    """A queue that is about to start the search "s", and a function that gives its ended trials."""
    uri, admission = str(tmp_path / "store"), SlowAdmission(home_in(tmp_path))
    catalogue = Catalogue(OpenStore(uri))

    def completed():
        with catalogue.look("s") as snapshot:
            return snapshot.status == "completed"

    def learning_rates():
        assert wait_until(completed, 120)
        with catalogue.look("s") as snapshot:
            return [trial.params["lr"] for trial in snapshot.state.trials]

    with job_queue.JobQueue(catalogue, admission, uri) as queue:
        queue.submit(schema.Order.model_validate(job("s", 1)))
        assert admission.reached.wait(60)
        yield queue, learning_rates


def test_an_action_waits_for_the_search_to_start(starting):
    queue, learning_rates = starting
    queue.act("s", ADD, client_has_gone=lambda: False)
    assert learning_rates() == [0.01, 0.001, 0.05]


def test_an_action_is_not_taken_once_its_client_or_its_time_has_gone(starting, monkeypatch):
    queue, learning_rates = starting
    with pytest.raises(Untimely, match="hung up"):
        queue.act("s", ADD, client_has_gone=lambda: True)
    monkeypatch.setattr(job_queue, "STARTING_S", 0.01)
    with pytest.raises(Untimely, match="still starting"):
        queue.act("s", ADD, client_has_gone=lambda: False)
    assert learning_rates() == [0.01, 0.001]


@pytest.mark.slow
def test_under_another_python_a_search_goes_on_from_its_unchanged_files(tmp_path, monkeypatch):
    uri, home = str(tmp_path / "store"), home_in(tmp_path)
    catalogue, builder = Catalogue(OpenStore(uri)), home / "slow.py"

    def ending():
        with catalogue.look("s") as snapshot:
            return snapshot.status in ("completed", "failed") and (snapshot.error or "completed")

    with job_queue.JobQueue(catalogue, Admission(home, [], []), uri) as queue:
        queue.submit(schema.Order.model_validate(job("s", 1)))
        assert wait_until(ending) == "completed"
        assert wait_until(lambda: catalogue.running is None)
        monkeypatch.setattr(kept_builder, "python_version", lambda: "4.0")
        (tmp_path / "store/runs/s" / kept_builder.FILE).write_bytes(b"another Python's")
        source = builder.read_text()
        builder.write_text(source.replace("cannot build", "will not build"))
        queue.act("s", ADD, client_has_gone=lambda: False)
        assert "the builder's code" in wait_until(ending)
        builder.write_text(source)
        queue.act("s", Resume(), client_has_gone=lambda: False)
        assert wait_until(ending) == "completed"
        with catalogue.look("s") as snapshot:
            assert [trial.status for trial in snapshot.state.trials] == ["completed"] * 3
