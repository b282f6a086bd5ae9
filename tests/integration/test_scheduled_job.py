import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pyspark

from tests.cli.running import COMMAND, cerebro, example_job


def test_a_preempted_job_exits_75_is_shown_meanwhile_and_resumes(tmp_path):
    def status():
        return json.loads(cerebro("show", "experiments", "rings", "--json", cwd=tmp_path).stdout)[
            "status"
        ]

    command = [*COMMAND, "run", example_job(tmp_path, epochs=150), "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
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
    again = cerebro("run", "job.toml", cwd=tmp_path)
    assert (again.returncode, status()) == (0, "completed")
    assert 'Resuming search "rings"' in again.stdout


def test_a_job_whose_trials_all_fail_exits_1_with_the_users_line(tmp_path):
    run = cerebro("run", example_job(tmp_path, width='"wide"'), "--quiet", cwd=tmp_path)
    assert run.returncode == 1
    assert "model.py, line" in run.stderr
    assert "Traceback" not in run.stderr
    assert "Traceback" in cerebro("show", "experiments", "rings", "--trial", 0, cwd=tmp_path).stdout


def test_a_job_runs_under_spark_submit(tmp_path):
    home, script = Path(pyspark.__file__).parent, cerebro("script", cwd=tmp_path).stdout.strip()
    job = example_job(tmp_path, kind='"spark"')
    command = [home / "bin/spark-submit", "--master", "local[2]", script, "run", job, "--json"]
    environment = os.environ | {"SPARK_HOME": str(home), "PYSPARK_PYTHON": sys.executable}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    # spark-submit joins its program's two streams.
    assert json.loads(run.stdout.splitlines()[-1])["best_score"] > 0.9
