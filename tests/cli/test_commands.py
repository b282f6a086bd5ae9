import io
import json
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

from cerebro.cli.main import main
from cerebro.tune import load_result
from tests.cli.running import cerebro, example_job
from tests.reference import assert_same_weights


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    run = cerebro("run", example_job(folder), "--json", "--name", "monday", cwd="/")
    assert run.returncode == 0, run.stderr
    return folder, run


@pytest.fixture
def command(ran, monkeypatch, capfd):
    """Runs in this process, which has Keras loaded. Gives the status, the output and the errors."""
    monkeypatch.chdir(ran[0])
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda *arguments: (main(list(map(str, arguments))), *capfd.readouterr())


def test_json_is_alone_on_standard_output_and_progress_is_plain(ran):
    folder, run = ran
    report, result = json.loads(run.stdout), load_result(folder / "experiments", "monday")
    assert (report["name"], report["status"]) == ("monday", "completed")
    assert (report["best_params"], report["best_score"]) == (
        result.best_params,
        result.best_trial.score,
    )
    assert_same_weights(keras.saving.load_model(report["model_path"]), result.keras())
    assert "trial 1 epoch 3: val_accuracy" in run.stderr
    assert "\x1b" not in run.stderr


def test_run_again_it_returns_the_finished_result(ran):
    again = cerebro("run", "job.toml", "--json", "--name", "monday", "--quiet", cwd=ran[0])
    assert (again.returncode, again.stdout, again.stderr) == (0, ran[1].stdout, "")


def test_a_dry_run_checks_everything_and_writes_nothing(command, tmp_path):
    search = {"method": '"asha"', "models": 27, "epochs": 9}
    assert "2 trials (" in command("run", example_job(tmp_path, **search), "--dry-run")[1]
    job = example_job(tmp_path, **search, width="{ quniform = [1, 99, 1] }")
    status, out, _ = command("run", job, "--dry-run")
    assert status == 0
    assert "1,500 training and 500 validation rows" in out
    assert "27 trials (27 to epoch 1, 15 to epoch 3, 5 to epoch 9): about 87 epochs" in out
    assert "trial 19: lr=0.05, width=" in out
    assert not (tmp_path / "experiments").exists()
    assert "return its result" in command("run", "job.toml", "--dry-run", "--name", "monday")[1]


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"features": '["x", "rign"]'}, 2, 'no column "rign". Did you mean "ring"'),
        ({"metric": '"acuracy"'}, 2, 'Did you mean "accuracy"'),
        ({"path": '"absent.csv"'}, 2, "no file or folder"),
        ({"width": '"wide"'}, 1, 'keras.layers.Dense(params["width"], "relu")'),
    ],
)
def test_a_mistake_gets_one_message_and_its_status(command, tmp_path, change, status, message):
    found, out, errors = command("run", example_job(tmp_path, **change), "--dry-run")
    assert (found, out, errors.count("cerebro: ")) == (status, "", 1)
    assert message in errors
    assert "Traceback" not in errors


def test_a_bad_job_still_gives_json(tmp_path):
    run = cerebro("run", "absent.toml", "--json", cwd=tmp_path)
    report = json.loads(run.stdout)
    assert (run.returncode, report["status"]) == (2, "failed")
    assert {report[key] for key in ("best_trial", "best_params", "best_score")} == {None}
    assert (
        run.stderr
        == "cerebro: The job file absent.toml cannot be read: No such file or directory.\n"
    )


def test_show_lists_searches_and_ranks_trials(command, ran):
    best = json.loads(ran[1].stdout)
    assert command("show", "experiments")[1].splitlines()[2].split()[:2] == ["monday", "completed"]
    (listed,) = json.loads(command("show", "experiments", "--json")[1])
    assert (listed.pop("bytes") > 0, listed) == (True, best)
    assert command("show", "experiments", "monday")[1].splitlines()[3].split()[0] == str(
        best["best_trial"]
    )
    trials = json.loads(command("show", "experiments", "monday", "--json")[1])["trials"]
    assert trials[0]["score"] == best["best_score"] >= trials[1]["score"]
    assert "val_accuracy" in command("show", "experiments", "monday", "--trial", 1)[1]


def test_predict_and_export(command, tmp_path):
    table = pd.read_csv("rings.csv")
    table[["y", "x"]].rename(columns=str.upper).to_csv(tmp_path / "new.csv", sep=";", decimal=",")
    printed = pd.read_csv(
        io.StringIO(command("predict", "experiments", "monday", tmp_path / "new.csv")[1])
    )
    assert (printed["ring__class"] == table["ring"]).mean() > 0.9
    table[["y", "x"]].to_csv(tmp_path / "bare.txt", sep=":", header=False, index=False)
    stated = "--sep", ":", "--names", "y,x", "-o", tmp_path / "scored.parquet"
    command("predict", "experiments", "monday", tmp_path / "bare.txt", *stated)
    scored = np.stack(pd.read_parquet(tmp_path / "scored.parquet")["ring__output"])
    np.testing.assert_allclose(scored, [*map(json.loads, printed["ring__output"])], atol=1e-6)
    rows = [row | {"notes": [{f"k{n % 2}": n}]} for n, row in enumerate(table.to_dict("records"))]
    (tmp_path / "new.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command("predict", "experiments", "monday", tmp_path / "new.jsonl", "-o", tmp_path / "o.jsonl")
    written = [*map(json.loads, (tmp_path / "o.jsonl").read_text().splitlines())]
    np.testing.assert_allclose([row.pop("ring__output") for row in written], scored, atol=1e-6)
    assert [row.pop("ring__class") for row in written] == printed["ring__class"].tolist()
    assert written == rows

    out = command("export", "experiments", "monday", "-o", tmp_path / "best.keras")[1]
    assert '"inner", "middle", "outer"' in out
    model = keras.saving.load_model(tmp_path / "best.keras")
    np.testing.assert_allclose(model(table[["x", "y"]].to_numpy()), scored, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("show absent", "no store at"),
        ("show experiments mondy", 'Did you mean "monday"'),
        ("show experiments monday --trial 2", "from 0 to 1"),
        ("predict experiments monday rings.csv -o rings.csv", "would change the data"),
        ("predict experiments monday other.csv -o kept.csv", 'no column "y"'),
        ("export experiments monday -o best.h5", "must end in .keras"),
        ("export experiments monday -o absent/best.keras", "folder that exists"),
    ],
)
def test_a_bad_argument_harms_no_file(command, arguments, message):
    Path("kept.csv").write_text("kept")
    Path("other.csv").write_text("x,z\n1,2\n")
    status, _, errors = command(*arguments.split())
    assert (status, Path("kept.csv").read_text()) == (2, "kept")
    assert message in errors


def test_help_loads_nothing_heavy():
    script = "import sys, cerebro.cli.main as m; m._parser(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "pyarrow", "pydantic", "rich"} & set(loaded)


@pytest.mark.slow
def test_a_job_cross_validates_by_its_own_scorer_and_learns_from_the_night_before(command):
    Path("on_numpy.py").write_text(
        "from cerebro_numpy import Estimator, Linear\n"
        "def build(params): return Estimator(Linear(1), params['lr'])\n"
    )
    rows = pd.DataFrame({"x": np.tile([-1, 1, np.nan], 20), "label": [0, 1, 0] * 20})
    rows.assign(day=pd.date_range("2026-01-01", periods=60)).to_csv("days.csv", index=False)
    job = """
    estimator = "on_numpy.py:build"
    store = "nights"
    space = { lr = { uniform = [0.01, 1] } }
    [search]
    method = "random"
    models = 2
    epochs = 2
    scorer = "sklearn.metrics:log_loss"
    mode = "min"
    keep = "best"
    [data]
    path = "days.csv"
    features = "x"
    missing = "median"
    """
    Path("folds.toml").write_text(job + 'validation = { k = 2, time = "day" }')
    Path("two.toml").write_text(job + 'validation_data = "days.csv"')
    assert "40 training and 20 validation rows" in command("run", "folds.toml", "--dry-run")[1]
    first = json.loads(cerebro("run", "folds.toml", "--name", "first", "--json", cwd=".").stdout)
    assert (first["model_path"], len(first["fold_model_paths"])) == (None, 2)
    shown = json.loads(command("show", "nights", "first", "--json")[1])["trials"][0]
    assert (np.mean(shown["fold_scores"]), shown["best_epoch"]) == (first["best_score"], 2)
    assert command("run", "two.toml", "--name", "second", "--warm-start", "first")[0] == 0
    second = load_result("nights", "second").trials[0]
    assert (second.params, second.val_rows) == (first["best_params"], 60)
    assert "val_log_loss" in second.history
