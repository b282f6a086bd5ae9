"""Each example, as a user runs it. The demo, the notebook and job.toml are run elsewhere."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import mlflow
import numpy as np

from cerebro.tune import load_result
from tests.linear import assert_same_weights

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def run(command, cwd, environment=Path(sys.prefix), **settings):
    """With that environment active, as `activate` makes it."""
    path = f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}"
    # An earlier test's Spark session leaves these set.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYSPARK", "SPARK_HOME"))}
    done = subprocess.run(
        command, cwd=cwd, env=inherited | settings | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def percentages(output, start):
    line = next(line for line in output.splitlines() if line.startswith(start))
    print(line)
    return [float(number) for number in re.findall(r"([\d.]+)%", line)]


def test_occupancy_is_told_from_the_light_and_as_well_without_cerebro(real_data, tmp_path):
    output = run(["python", EXAMPLES / "occupancy.py", real_data / "occupancy"], tmp_path)
    assert re.search(r"Best of .*features=light", output)
    f1, low, high = percentages(output, "On later days, f1")
    assert 90 < low < 96 < f1 < high  # it resamples blocks of time, so it is points wide
    accuracy = percentages(output, "On later days, accuracy")[0]
    assert percentages(output, "Without Cerebro")[0] == accuracy > 95  # always "empty" gets 79


def test_spam_is_told_with_text_vectorization(real_data, tmp_path):
    command = ["python", EXAMPLES / "spam/with_keras.py", real_data / "sms_spam/SMSSpamCollection"]
    assert percentages(run(command, tmp_path), "Accuracy on 1,128 held-out")[0] > 97


def test_spam_is_told_with_spark_nlp(real_data, tmp_path):
    jars = sorted(ROOT.glob(".tools/spark-nlp/*.jar"))
    assert jars, "run `make tools`"
    options = ["--master", "local[2]", "--conf", "spark.ui.enabled=false"]
    options += ["--jars", ",".join(map(str, jars))]
    script = [EXAMPLES / "spam/with_spark_nlp.py", real_data / "sms_spam/SMSSpamCollection"]
    on_spark_3 = Path(os.environ.get("CEREBRO_TEST_OLD_VENV", ROOT / ".venv-petastorm"))
    output = run(["spark-submit", *options, *script], tmp_path, on_spark_3)
    assert percentages(output, "Accuracy on 1,128 held-out")[0] > 97


def test_fine_tuning_unfreezes_the_pretrained_base_when_told_and_logs_to_mlflow(tmp_path):
    assert percentages(run(["python", EXAMPLES / "fine_tuning.py"], tmp_path), "Winner")[0] > 95
    store = tmp_path / "experiments"
    result = load_result(store, next(store.glob("runs/asha-*")).name)
    pretrained = load_result(store, "pretrained").keras().get_layer("base").get_weights()[0]
    rested = [
        np.array_equal(trial.keras().get_layer("base").get_weights()[0], pretrained)
        for trial in result.trials
    ]
    assert rested == [t.params["frozen_epochs"] >= len(t.visits) for t in result.trials]
    assert set(rested) == {True, False}
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("fine-tuning").experiment_id])
    assert len(runs) == 1 + len(result.trials)
    assert max(run.data.metrics.get("best_score", 0) for run in runs) == result.best_trial.score


def test_the_nightly_jobs_lines_search_once_a_day_and_publish_the_winner(tmp_path):
    job = shutil.copytree(EXAMPLES / "job", tmp_path / "job", ignore=lambda *_: ["experiments"])
    run(["python", "make_data.py"], job)
    entries = re.findall(r"^(?:# )?(?:[\d*]+ ){5}(.*)", (job / "crontab").read_text(), re.MULTILINE)
    noon = f"NOON{time.gmtime().tm_hour - 12:+d}"  # a zone in which no midnight comes between them
    for command in entries:
        assert not re.search(r"(?<!\\)%", command), "cron would end the command there"
        run(
            ["sh", "-c", command.replace(r"\%", "%")], job, JOB=str(job), MASTER="local[2]", TZ=noon
        )
    log = (job / "nightly.log").read_text().splitlines()
    submitted, plain = (json.loads(line) for line in log if line.startswith("{"))
    assert submitted == plain
    assert (plain["status"], plain["best_score"] > 0.9) == ("completed", True)
    assert re.fullmatch(r"rings-\d{4}-\d\d-\d\d", plain["name"])
    import keras

    published, stored = map(keras.saving.load_model, (job / "rings.keras", plain["model_path"]))
    assert_same_weights(published, stored)
