import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pyspark

from tests.cli.running import COMMAND, cerebro
from tests.integration.serving import home_in

JOB = """
name = "points"
estimator = "slow.py:build"
store = "experiments"
data = {{ path = "points.csv", features = ["x", "y"], labels = ["side"] }}
search = {{ method = "random", models = 2, epochs = {epochs}, metric = "accuracy" }}
space = {{ lr = {lr}, note = "plain", nap = {nap} }}
backend = {{ kind = "{kind}", workers = 2 }}
"""


def job_in(folder, epochs=3, lr="[0.1, 0.05]", nap=0, kind="local"):
    file = home_in(folder) / "job.toml"
    file.write_text(JOB.format(epochs=epochs, lr=lr, nap=nap, kind=kind))
    return file


def test_a_preempted_job_exits_75_is_shown_meanwhile_and_resumes(tmp_path):
    def status():
        shown = cerebro("show", "experiments", "points", "--json", cwd=tmp_path)
        return json.loads(shown.stdout)["status"]

    command = [*COMMAND, "run", job_in(tmp_path, epochs=20, nap=0.5), "--json"]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as job:
        next(line for line in job.stderr if "epoch 2:" in line)
        job.send_signal(signal.SIGSTOP)
        try:
            assert status() == "running"
        finally:
            job.terminate()
            job.send_signal(signal.SIGCONT)
        out, errors = job.communicate()
    assert (job.returncode, json.loads(out)["status"], status()) == (75, "paused", "paused")
    assert "Run it again to resume" in errors
    (tmp_path / "hurry").touch()
    again = cerebro("run", "job.toml", cwd=tmp_path)
    assert (again.returncode, status()) == (0, "completed")
    assert 'Resuming search "points"' in again.stdout


def test_a_job_whose_trials_all_fail_exits_1_with_the_users_line(tmp_path):
    run = cerebro("run", job_in(tmp_path, lr='"fast"'), "--quiet", cwd=tmp_path)
    assert run.returncode == 1
    assert "model.py, line" in run.stderr
    assert "Traceback" not in run.stderr
    assert (
        "Traceback" in cerebro("show", "experiments", "points", "--trial", 0, cwd=tmp_path).stdout
    )


def test_a_job_runs_under_spark_submit(tmp_path):
    home, script = Path(pyspark.__file__).parent, cerebro("script", cwd=tmp_path).stdout.strip()
    job = job_in(tmp_path, kind="spark")
    command = [home / "bin/spark-submit", "--master", "local[2]", script, "run", job, "--json"]
    environment = os.environ | {"SPARK_HOME": str(home), "PYSPARK_PYTHON": sys.executable}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    # spark-submit joins its program's two streams.
    assert json.loads(run.stdout.splitlines()[-1])["best_score"] > 0.9
