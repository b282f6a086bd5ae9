"""A PyTorch job from the command line and over REST, and what it leaves with the trackers."""

import json
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cerebro.cli.main import main
from cerebro.errors import ConfigError
from cerebro.jobs.builders import load_builder
from cerebro.tune import load_result
from tests.cli.running import cerebro
from tests.integration.serving import await_status, server

pytestmark = pytest.mark.slow

MODEL = """
from torchmetrics import AUROC

from cerebro.torch import Estimator


def build(params, summary):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = {word: n for n, word in enumerate(["[PAD]", *summary["text"].words])}
    tokenizer = Tokenizer(models.WordLevel(words, "[PAD]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_padding()

    def collate(columns):
        ids = [each.ids for each in tokenizer.encode_batch(columns["text"])]
        return torch.tensor(ids), columns["mood"]

    model = torch.nn.EmbeddingBag(len(words), 2, padding_idx=0)
    return Estimator(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), params["lr"]),
        loss=torch.nn.CrossEntropyLoss(),
        metrics={"auroc": AUROC("multiclass", num_classes=2)},
        collate_fn=collate,
    )
"""
JOB = """
name = "moods"
estimator = "model.py:build"
store = "experiments"
data = { path = "texts.csv", features = ["text"], labels = ["mood"] }
search = { method = "grid", epochs = 3, metric = "auroc", mode = "max", visit_order = "fixed" }
space = { lr = [0.001, 0.3] }
backend = { workers = 1 }
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder in which the job has run, and logged to MLflow."""
    home, rng = tmp_path_factory.mktemp("home"), np.random.default_rng(0)
    moods = rng.choice(["glad", "sad"], 200)
    texts = [" ".join([*rng.choice(["so", "very"], rng.integers(4)), mood]) for mood in moods]
    pd.DataFrame({"text": texts, "mood": moods}).to_csv(home / "texts.csv", index=False)
    (home / "model.py").write_text(MODEL)
    (home / "job.toml").write_text(f'{JOB}mlflow.tracking_uri = "sqlite:///{home}/mlflow.db"')
    done = cerebro("run", "job.toml", "--json", cwd=home)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["best_params"] == {"lr": 0.3}
    return home


@pytest.fixture(scope="module")
def result(home):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", sys.path.copy())
        return load_result(home / "experiments", "moods", load_builder("model.py:build", home))


def assert_predicted_alike(file, result, home):
    expected, found = result.transform(pd.read_csv(home / "texts.csv")), pd.read_parquet(file)
    assert found["mood__class"].tolist() == expected["mood"].tolist()
    np.testing.assert_allclose(*(np.stack(each["mood__output"]) for each in (found, expected)))


def assert_same_state(content, result):
    torch.testing.assert_close(
        safetensors.torch.load(content), dict(result.torch().state_dict()), rtol=0, atol=0
    )


def test_predict_needs_the_builder_and_says_how_to_give_it(home, result, capsys, monkeypatch):
    monkeypatch.delenv("LD_PRELOAD", raising=False)  # conda's torch must load as a user has it
    command = ["predict", f"{home}/experiments", "moods", f"{home}/texts.csv"]
    assert main(command) == 2
    assert "--estimator" in capsys.readouterr().err
    done = cerebro(*command, "--estimator", "model.py:build", "-o", "out.parquet", cwd=home)
    assert done.returncode == 0, done.stderr
    assert_predicted_alike(home / "out.parquet", result, home)


def test_export_writes_the_state_dict_and_names_the_classes(home, result, capsys):
    assert main(["export", f"{home}/experiments", "moods", "-o", f"{home}/best.safetensors"]) == 0
    assert '"glad", "sad"' in capsys.readouterr().out
    assert_same_state((home / "best.safetensors").read_bytes(), result)


def test_an_export_refuses_text_by_name(result, tmp_path):
    with pytest.raises(ConfigError, match='collate_fn takes "text" as Python lists'):
        result.export(tmp_path / "best.pt2")


def test_tensorboard_has_each_trials_curves(home, result):
    for trial in result.trials:
        logs = EventAccumulator(f"{home}/experiments/runs/logs/moods/{trial.id}").Reload()
        for name in ("train_loss", "val_loss", "train_auroc", "val_auroc"):
            assert [each.value for each in logs.Scalars(name)] == pytest.approx(trial.history[name])


def test_mlflows_model_names_its_libraries_and_predicts_alike_elsewhere(home, result, tmp_path):
    client = mlflow.MlflowClient(f"sqlite:///{home}/mlflow.db")
    experiment = client.get_experiment_by_name("cerebro").experiment_id
    runs = {run.info.run_name: run for run in client.search_runs([experiment])}
    assert runs["moods/1"].data.metrics["val_auroc"] == result.best_trial.score
    folder = client.download_artifacts(runs["moods"].info.run_id, "model", str(tmp_path))
    needed = Path(folder, "requirements.txt").read_text().split()
    libraries = [
        f"{name}=={version(name)}" for name in ("cloudpickle", "numpy", "tokenizers", "torch")
    ]
    assert (
        sorted(each for each in needed if not each.startswith(("mlflow", "cerebro"))) == libraries
    )
    script = f"""
import mlflow, pandas
rows = pandas.read_csv("{home}/texts.csv")[["text"]]
mlflow.pyfunc.load_model("model").predict(rows).to_parquet("out.parquet")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_predicted_alike(tmp_path / "out.parquet", result, home)
    network, ids = mlflow.pytorch.load_model(folder), torch.ones(3, 9, dtype=torch.int64)
    torch.testing.assert_close(network(ids), result.torch()(ids))


def test_the_same_job_over_rest_gives_the_same_model(home, result):
    job = {key: value for key, value in tomllib.loads(JOB).items() if key != "store"}
    with server(home) as (_, client):
        assert client.post("/searches", json=job).status_code == 202
        assert await_status(client, "moods", "completed")["best_params"] == result.best_params
        reply = client.get("/searches/moods/model")
    assert ".safetensors" in reply.headers["content-disposition"]
    assert_same_state(reply.content, result)


@pytest.mark.parametrize("package", ["storage", "torch", "tune"])
def test_torch_loads_after_whichever_package_a_script_imports_first(package, monkeypatch):
    monkeypatch.delenv("LD_PRELOAD", raising=False)
    ran = subprocess.run([sys.executable, "-c", f"import cerebro.{package}, torch"])
    assert ran.returncode == 0
