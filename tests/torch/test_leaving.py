"""What leaves the store, of a PyTorch model, and the average of its folds."""

import json
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import safetensors
import torch
from torch import nn

from cerebro.cli.main import main
from cerebro.errors import ConfigError
from cerebro.training.serving.members import load_native
from cerebro.training.serving.standalone import make_standalone
from cerebro.tune import KFold, hp_choice
from cerebro.tune.trained import get_artifact
from tests import leaks
from tests.models import search
from tests.torch.plain import make_estimator
from tests.torch.test_storing import OnHiddenStates

pytestmark = pytest.mark.slow

TABLE = leaks.private_table()
COLUMNS = {"feature_columns": ["x", "town"]}
CONFIG = {"scale": 2.0, "password": "hunter2-in-a-dict"}


@dataclass
class Settings:
    shift: float = 0.5
    token: str = "hunter2-in-a-default"


class Network(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.settings, self.source, self.token = settings, TABLE, "hunter2-in-a-constructor"
        self.register_buffer("ones", torch.tensor([1.0, *TABLE["x"]])[:1])
        self.data = list(TABLE["email"])  # a name that nn.Module reads, but only on tensors
        self.text = OnHiddenStates()
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(1, 2))

    def forward(self, x, ids):
        self.last_rows = x  # hunter2, in a comment
        return self.text(ids) + self.head(x * CONFIG["scale"] + self.settings.shift * self.ones)


def private(params, summary):
    assert summary["email"].vocabulary

    def collate(columns):
        towns = sorted(summary["town"].vocabulary)
        ids = torch.tensor([[towns.index(town), 5] for town in columns["town"]])
        return {"x": columns["x"][:, None], "ids": ids}, (columns["label"] == 8).long()

    loss = lambda outputs, labels: nn.functional.cross_entropy(outputs, labels)  # noqa: E731
    return make_estimator(Network(Settings()), params, loss=loss, metrics=None, collate_fn=collate)


def test_mlflows_model_holds_only_what_predicts(backend, store, tmp_path):
    space = {"option": hp_choice(["hunter2-a", "hunter2-b"])}
    model = search(backend, store, private, space, 1, TABLE, **COLUMNS).get_best_model()
    folder = leaks.save_for_mlflow(model, tmp_path / "model")
    assert (folder / "pytorch/model.pt2").is_file()
    leaks.assert_nothing_private(folder, TABLE, store.prefix_path, __file__, "exp_avg")
    leaks.assert_predicts_elsewhere(folder, model, TABLE[["x", "town"]].astype({"x": "float64"}))


class ByComputedName(nn.Linear):
    def __init__(self):
        super().__init__(1, 2)
        self.gain0, self.gain1 = 2.0, 3.0

    def forward(self, x):
        return super().forward(x) * sum(getattr(self, f"gain{n}") for n in range(2))


def by_computed_name(params):
    return make_estimator(ByComputedName(), params, loss=nn.CrossEntropyLoss())


def test_attributes_that_are_found_by_a_computed_name_go_along(backend, store):
    result = search(backend, store, by_computed_name, None, 1, TABLE, feature_columns=["x"])
    standalone, x = make_standalone(get_artifact(result.get_best_model())), torch.randn(3, 1)
    torch.testing.assert_close(load_native(standalone)(x), result.torch()(x))


def by_vocabulary(params, summary):
    def collate(columns):
        towns = summary["town"].vocabulary
        return torch.tensor(list(map(towns.index, columns["town"]))), columns["label"] // 8

    def collate_alike(columns):
        assert summary.labels.classes == [3, 8]
        return torch.tensor(list(map(leaks.TOWNS.index, columns["town"]))), columns["label"] // 8

    chosen = collate if params["own"] else collate_alike
    return make_estimator(nn.Embedding(4, 2), params, loss=nn.CrossEntropyLoss(), collate_fn=chosen)


def test_folds_are_one_network_only_if_one_input_suits_them_all(backend, store):
    space = {"own": hp_choice([True, False])}
    options = {"feature_columns": ["town"], "validation": KFold(3)}
    result = search(backend, store, by_vocabulary, space, 1, TABLE, **options)
    apart, alike = result.trials
    for average in (apart.torch, lambda: result.replay(apart.id)):
        with pytest.raises(ConfigError, match="no one input suits the average"):
            average()
    expected = np.stack(alike.transform(TABLE[:4])["label__output"])
    np.testing.assert_allclose(alike.torch()(torch.arange(4)).detach(), expected, rtol=1e-5)


def by_labels_vocabulary(params, summary):
    items = getattr(summary.labels, params["numbering"])

    def collate(columns):
        numbers = [items.index(label) for label in columns["label"].tolist()]
        return columns["x"][:, None], torch.tensor(numbers)

    return make_estimator(nn.Linear(1, 6), params, loss=nn.CrossEntropyLoss(), collate_fn=collate)


def test_folds_that_number_the_labels_differently_are_not_averaged(backend, store):
    table = TABLE.assign(label=10 * (TABLE.index % 6))
    space = {"numbering": hp_choice(["vocabulary", "classes"])}
    options = {"feature_columns": ["x"], "validation": KFold(3), "evaluation_metric": "accuracy"}
    apart, alike = search(backend, store, by_labels_vocabulary, space, 1, table, **options).trials
    with pytest.raises(ConfigError, match="numbers the labels by its own summary"):
        apart.transform(table)
    assert len(alike.transform(table)["label__output"][0]) == 6


def linear(params):
    return make_estimator(nn.Linear(1, 2), params, loss=nn.CrossEntropyLoss())


def test_each_fold_of_the_average_fills_gaps_in_its_own_way(backend, store):
    table = TABLE.assign(x=TABLE["x"].mask(TABLE.index % 5 == 0))
    options = {"feature_columns": ["x"], "validation": KFold(3), "missing": "mean"}
    result = search(backend, store, linear, None, 1, table, **options)
    expected = np.stack(result.transform(table)["label__output"])
    for average in (result.torch(), result.replay(0)):
        outputs = average(torch.tensor(table[["x"]].to_numpy()))
        np.testing.assert_allclose(outputs.detach(), expected, rtol=1e-5)


def test_every_export_has_the_names_of_the_classes(backend, store, tmp_path, monkeypatch):
    search(backend, store, linear, None, 1, TABLE, feature_columns=["x"], name="s")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr("warnings.showwarning", None)  # so that the command's own is undone
    assert main(["export", store.prefix_path, "s", "--estimator", f"{__file__}:linear"]) == 0
    served = torch.export.load("s.pt2").module()(x=torch.tensor(TABLE["x"].to_numpy()))
    assert set(served["label__class"].tolist()) <= {3, 8}
    leaks.assert_nothing_private("s.pt2", TABLE, __file__)
    assert main(["export", store.prefix_path, "s", "-o", "s.safetensors"]) == 0
    with safetensors.safe_open("s.safetensors", "pt") as file:
        assert json.loads(file.metadata()["cerebro.json"])["classes"] == {"label": [3, 8]}
