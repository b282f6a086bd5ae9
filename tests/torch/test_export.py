"""PyTorch's exports: `torch.export` archives, and what a `.safetensors` file lacks."""

import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import safetensors.torch
import torch
from torch import nn

from cerebro.cli.main import main
from cerebro.errors import ConfigError
from cerebro.models.predictions import list_predictions
from cerebro.models.saved import dump_model, load_model
from cerebro.storage import LocalStore
from cerebro.torch import Frozen
from cerebro.tracking import mlflow_model
from cerebro.training.serving.members import load_predictor
from cerebro.training.serving.standalone import make_standalone
from cerebro.tune import KFold, load_result
from cerebro.tune.trained import get_artifact
from tests.exports import MIXED, answers, assert_as_transform, mixed_table, plain, take_columns
from tests.linear import reweigh
from tests.models import make_table, search
from tests.torch.plain import make_estimator

pytestmark = pytest.mark.slow


def classifier(params):
    base = Frozen(nn.Sequential(nn.Linear(7, 5), nn.BatchNorm1d(5)))
    model = nn.Sequential(base, nn.Dropout(0.5), nn.Linear(5, 3))
    return make_estimator(model, params, loss=nn.CrossEntropyLoss())


@pytest.fixture(scope="module")
def crossed(backend, tmp_path_factory):
    """A cross-validated search, in which each fold has its own fills, and its store."""
    store = LocalStore(tmp_path_factory.mktemp("store"))
    options = {"name": "s", "validation": KFold(2), **MIXED}
    return search(backend, store, classifier, None, 1, mixed_table(), **options), store.prefix_path


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 2), nn.Linear(3, 1)

    def forward(self, ids, x):
        return self.head(torch.cat([self.embedding(ids).mean(1), x], 1)).squeeze()


def pooled(params):
    options = {"loss": nn.BCEWithLogitsLoss(), "feature_columns": {"ids": ["ids"], "x": ["x"]}}
    return make_estimator(Pooled(), params, **options)


def collated(params):
    def collate(columns):
        x = columns["features"]
        x = torch.tensor(np.tanh(x.numpy())) if params.get("numpy") else x.tanh()
        x = x.view(len(x), 4) if params.get("len") else x
        return x, columns["label"].float()[:, None]

    return make_estimator(nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), params, collate_fn=collate)


def test_archives_go_from_raw_columns_to_classes(backend, store, crossed, tmp_path):
    mixed, plain_table, rng = mixed_table(), make_table(40), np.random.default_rng(0)
    ragged = pd.DataFrame({"ids": [rng.integers(1, 9, 1 + n % 4) for n in range(40)]})
    ragged = ragged.assign(x=np.where(np.arange(40) == 4, np.nan, 0.5), label=["no", "yes"] * 20)
    models = {
        "mixed": crossed[0],
        "ragged": search(backend, store, pooled, None, 1, ragged, missing="drop").trials[0],
        "refit": search(backend, store, collated, None, 1, plain_table).refit(
            plain_table, verbose=0
        ),
    }
    for name, model in models.items():
        model.export(tmp_path / f"{name}.pt2")
    batches = {
        "all": ("mixed", mixed, MIXED["feature_columns"]),
        "one": ("mixed", mixed[:1], MIXED["feature_columns"]),
        "short": ("ragged", ragged[8::4], ["ids", "x"]),
        "long": ("ragged", ragged[:2].assign(ids=[np.arange(7)] * 2), ["ids", "x"]),
        "collated": ("refit", plain_table, ["features"]),
    }
    faulty = {
        "gap": ("mixed", mixed.assign(**{"fixed acidity": np.inf}), MIXED["feature_columns"]),
        "dropped": ("ragged", ragged[4:5], ["ids", "x"]),
    }
    calls = {
        key: (tmp_path / f"{name}.pt2", take_columns(table, columns))
        for key, (name, table, columns) in (batches | faulty).items()
    }
    found = answers(tmp_path, calls)
    for key, (name, table, _) in batches.items():
        assert_as_transform(found[key], models[name], table)
    assert 'Column "fixed acidity" has a NaN or an infinite value' in found["gap"]
    assert plain(found["dropped"]["label__class"]) == [""]
    assert np.isnan(found["dropped"]["label__output"]).all()


def test_columns_converted_side_by_side_keep_their_own_fills_and_names(backend, store, tmp_path):
    def build(params):
        return make_estimator(nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), params)

    names, path = [*"abcd"], tmp_path / "model.pt2"
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 4)), columns=names)
    table = table.assign(label=[0, 1] * 20)
    table.loc[3, ["c", "d"]] = np.nan
    options = {"feature_columns": names, "missing": {"c": "mean", "d": 5.0}}
    result = search(backend, store, build, None, 1, table, **options)
    result.export(path)
    tables = {"sound": table, "gap": table.assign(b=np.nan), "large": table.assign(d=1e300)}
    found = answers(tmp_path, {k: (path, take_columns(each, names)) for k, each in tables.items()})
    assert_as_transform(found["sound"], result, table)
    assert 'Column "b" has a NaN' in found["gap"]
    assert 'Column "d" has a value that float32' in found["large"]


@pytest.mark.parametrize("fault", ["numpy", "len"])
def test_a_collate_fn_that_cannot_be_traced_is_refused(backend, store, tmp_path, fault):
    result = search(backend, store, collated, {fault: True}, 1, make_table(40))
    with pytest.raises(ConfigError, match="cannot trace it with its collate_fn"):
        result.export(tmp_path / "out" / "best.pt2")
    assert list(tmp_path.glob("out/*")) == []


def test_the_command_writes_either_form_of_all_folds(crossed, tmp_path, capsys, monkeypatch):
    (result, store), builder = crossed, f"{__file__}:classifier"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr("warnings.showwarning", None)  # so that the command's own is undone
    assert main(["export", store, "s", "-o", "s.safetensors"]) == 0
    said = capsys.readouterr().err
    assert 'lacks the fill for missing values in "Ratio", "count", "pair"' in said
    assert said.endswith("pass -o s.pt2\n")
    stored = safetensors.torch.load_file("s.safetensors")
    torch.testing.assert_close(stored, dict(result.torch().state_dict()), rtol=0, atol=0)
    assert main(["export", store, "s"]) == 2
    assert "--estimator" in capsys.readouterr().err
    assert main(["export", store, "s", "-o", "s.pt2", "--estimator", builder]) == 0
    assert (tmp_path / "s.pt2").is_file()


def test_mlflows_pytorch_flavor_averages_the_folds(crossed, tmp_path):
    result, x = crossed[0], torch.randn(5, 7)
    mlflow_model.save(get_artifact(result.get_best_model()), str(tmp_path / "model"))
    torch.save((x, result.torch()(x).detach()), tmp_path / "expected.pt")
    script = """
import sys
sys.modules["cerebro"] = None
import torch, mlflow.pytorch
x, expected = torch.load("expected.pt")
torch.testing.assert_close(mlflow.pytorch.load_model("model")(x), expected)
"""
    ran = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert ran.returncode == 0, ran.stderr.decode()


def test_weighted_members_leave_the_store_when_the_prepared_rows_are_gone(crossed, tmp_path):
    store, table = shutil.copytree(crossed[1], tmp_path / "store"), mixed_table()
    shutil.rmtree(store / "data")
    model = reweigh(load_result(store, "s", classifier), 1.0, 3.0)
    model.export(tmp_path / "best.pt2")
    columns = take_columns(table, MIXED["feature_columns"])
    found = answers(tmp_path, {"all": (tmp_path / "best.pt2", columns)})
    assert_as_transform(found["all"], model, table)
    saved = load_model(*dump_model(make_standalone(get_artifact(model))), "")
    predicted = load_predictor(saved).predict(
        pa.table(table), list_predictions(saved.card.signature)
    )
    assert predicted["label__output"].equals(model.transform(pa.table(table))["label__output"])
