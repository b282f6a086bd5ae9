"""The faults that `Backend.check` finds. The contract suite has its report of a sound backend."""

import json
import socket
import sys
from dataclasses import replace

import pytest

from cerebro.backend import LocalBackend, checkup
from cerebro.backend.local import LocalEngine
from cerebro.cli.main import main
from cerebro.errors import ConfigError, SearchFailed
from cerebro.storage.open_store import OpenStore
from cerebro.worker.process import WorkerProcess
from tests.cli.running import cerebro
from tests.linear import linear

JOB = """
estimator = "tests.linear:linear"
store = "store"
data = {}
search = { method = "grid", epochs = 1 }
backend = { workers = 1 }
"""


def launching(monkeypatch, launch):
    plan = LocalEngine.plan
    monkeypatch.setattr(LocalEngine, "plan", lambda *given: replace(plan(*given), launch=launch))


def test_a_worker_that_cannot_reach_the_driver_is_told_with_the_fix(store, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1]
        launching(monkeypatch, lambda ticket: WorkerProcess(replace(ticket, port=port)))
        report = LocalBackend(2).check(store, linear)
    assert [worker.reaches_driver for worker in report.workers] == [False, False]
    (fault,) = report.faults
    assert fault.startswith("Workers 0, 1: It exited")
    assert "cannot reach the driver at 127.0.0.1" in fault
    assert "Set the backend's nics" in fault


def test_a_store_that_workers_do_not_share_is_a_fault(numpy_backend, store, monkeypatch):
    monkeypatch.setattr(OpenStore, "write", lambda *_: None)  # the driver's files are elsewhere
    report = numpy_backend.check(store, linear)
    assert [(w.reaches_driver, w.reaches_store) for w in report.workers] == [(True, False)] * 2
    assert "does not see the driver's files" in report.faults[0]
    assert "reaches the driver, but not the store" in str(report)


def test_another_python_than_the_drivers_is_a_fault(numpy_backend, store, monkeypatch):
    monkeypatch.setattr(checkup.platform, "python_version", lambda: "3.99.0")
    (fault,) = numpy_backend.check(store, linear).faults
    assert f"It has python 3.{sys.version_info.minor}." in fault
    assert "and the driver 3.99.0" in fault


def test_the_command_reports_and_its_status_tells_of_faults(tmp_path, capfd, monkeypatch):
    class Pending:
        def ending(self, wait_s):
            return None

        def stop(self):
            pass

    monkeypatch.setattr(sys, "path", list(sys.path))
    (job := tmp_path / "job.toml").write_text(JOB)
    assert main(["check", str(job)]) == 0
    assert f"Worker 0 on {socket.gethostname()}: cpu:" in capfd.readouterr().out

    launching(monkeypatch, lambda ticket: Pending())
    assert main(["check", str(job), "--timeout", "0.1"]) == 1
    out, errors = capfd.readouterr()
    assert "did not start in time. Free some of the cluster, or lower num_workers" in out
    assert 'In a job, num_workers is "backend.workers".' in out
    assert errors == "cerebro: The check found 1 fault.\n"
    assert list((tmp_path / "store").iterdir()) == []


@pytest.mark.slow
def test_a_cluster_that_gives_no_session_is_a_fault_that_shows_no_token(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        master = f"sc://127.0.0.1:{deaf.getsockname()[1]}/;token=hush"
        spark = f'kind = "spark", master = "{master}", workers'
        (tmp_path / "job.toml").write_text(JOB.replace("workers", spark))
        checked = cerebro("check", tmp_path / "job.toml", "--json", cwd=None)
    assert checked.returncode == 1, checked.stderr
    assert "gave no session" in json.loads(checked.stdout)["faults"][0]
    assert "hush" not in checked.stdout + checked.stderr


def test_a_cluster_that_is_slow_is_met_with_the_checks_own_timeout(store, monkeypatch):
    def plan(engine, wait_s):
        raise SearchFailed(f"Spark ran no task in {wait_s} s.")

    monkeypatch.setattr(LocalEngine, "plan", plan)
    (fault,) = LocalBackend(1).check(store, linear, timeout_s=7).faults
    assert fault == "Spark ran no task in 7 s."


def test_bad_arguments_are_refused(store):
    with pytest.raises(ConfigError, match="timeout_s must be above 0"):
        LocalBackend(1).check(store, timeout_s=0)
    with pytest.raises(ConfigError, match="estimator_gen_fn must be the function"):
        LocalBackend(1).check(store, 60)
