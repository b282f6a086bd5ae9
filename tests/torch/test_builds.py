"""Trials whose builds cannot share a search, and builds that stay the same from run to run."""

import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

from cerebro.errors import ConfigError
from cerebro.training.builds.identity import digest_loss
from cerebro.tune import GridSearch, hp_choice, load_result
from tests.linear import assert_same_weights
from tests.models import make_table, search, tiny
from tests.torch.plain import Net, make_estimator


def weighted(params):
    model = Net(nn.Linear(4, 1))
    nn.init.constant_(model[0].weight, params.get("start", 0.0))
    loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([params.get("weight", 1.0)]))
    return make_estimator(model, params, loss=loss)


class Robust(nn.Module):
    def __init__(self, params):
        super().__init__()
        self.params = params

    def forward(self, outputs, labels):
        return functional.huber_loss(outputs, labels, delta=self.params["delta"])


def holding_params(params):
    model = Net(nn.Linear(4, params["width"]), nn.Linear(params["width"], 1))
    return make_estimator(model, params, loss=Robust(params), metrics=None)


def stepping(params):
    """Its loss lies in its model. Its penalty is only in training."""
    body, head = nn.Linear(4, params["width"]), nn.Linear(params["width"], 1)
    model = nn.ModuleDict({"body": body, "head": head, "loss": nn.HuberLoss(delta=params["delta"])})
    model.forward = lambda inputs: head(body(inputs))

    def step(model, inputs, labels):
        outputs = head(body(inputs))
        penalty = params["penalty"] * outputs.square().mean() if model.training else 0
        return model["loss"](outputs, labels.view_as(outputs).float()) + penalty, outputs

    return make_estimator(model, params, loss=None, step_fn=step, metrics=None)


def giving_no_outputs(params):
    def step(model, inputs, labels):
        outputs = model(inputs)
        return functional.huber_loss(
            outputs, labels.view_as(outputs).float(), delta=params["delta"]
        )

    model = Net(nn.Linear(4, 1), nn.LeakyReLU(params["penalty"]))
    return make_estimator(model, params, loss=None, step_fn=step, metrics=None)


def smoothing(params):
    def collate(columns):
        return columns["features"], (columns["label"].float()[:, None] - 0.5) * params[
            "delta"
        ] + 0.5

    return make_estimator(
        Net(nn.Linear(4, 1), nn.Sigmoid()), params, collate_fn=collate, metrics=None
    )


@pytest.mark.parametrize("build", [holding_params, stepping, giving_no_outputs, smoothing])
def test_of_a_users_own_loss_only_settings_that_change_its_value_are_refused(
    backend, prepared, build
):
    points = [{"width": 2, "lr": 0.1, "penalty": 0.0}, {"width": 3, "lr": 0.01, "penalty": 1.0}]
    space = {name: hp_choice([each[name] for each in points]) for name in points[0]}
    assert len(search(backend, prepared, build, space | {"delta": 1.0}, 1).get_all_models()) == 8
    with pytest.raises(ConfigError, match='differ in "delta" have losses'):
        search(backend, prepared, build, space | {"delta": hp_choice([1.0, 0.01])}, 1)


def test_a_librarys_loss_counts_by_its_settings():
    assert digest_loss(weighted({})) == digest_loss(weighted({"start": 1.0}))
    assert digest_loss(weighted({})) != digest_loss(weighted({"weight": 1.5}))


def test_an_added_trial_with_another_loss_fails_alone(backend, prepared):
    live = GridSearch(backend, prepared, weighted, {"weight": 1.0}, 1, verbose=0).start()
    live.result()
    other = live.add({"weight": 0.01})
    result = live.result()
    assert (result.status, result.best_trial.id) == ("completed", 0)
    assert "have losses of another kind or setting" in result.trials[other].error


def test_a_clone_trains_with_its_own_class_weight_and_cannot_change_its_start(backend, prepared):
    options = {"evaluation_metric": "accuracy", "verbose": 0}
    space = {"weight": 1.0, "start": 0.0, "lr": 0.1}
    live = GridSearch(backend, prepared, weighted, space, 1, **options).start()
    live.result()
    for change in ({}, {"weight": 100.0}, {"start": 9.0}):
        live.clone(0, change, epochs=3)
    result = live.result()
    _, same, heavy, idle = result.trials
    assert heavy.torch()[0].bias > same.torch()[0].bias + 0.5
    assert_same_weights(result.replay(heavy.id), heavy.torch())
    assert 'change of "start" sets only how weights start' in idle.error


def test_an_adapted_transformer_is_known_again_after_it_has_predicted(backend, store, tmp_path):
    from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification

    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}

    def publish():
        config = BertConfig(intermediate_size=8, **sizes)
        BertForSequenceClassification(config).save_pretrained(tmp_path / "base")

    def collate(columns):
        inputs = tokenizer(list(columns["text"]), padding=True, return_tensors="pt")
        return dict(inputs), columns.get("label")

    def build(params):
        from peft import LoraConfig, get_peft_model

        base = BertForSequenceClassification.from_pretrained(tmp_path / "base")
        model = get_peft_model(base, LoraConfig(r=params["r"], target_modules=["query", "value"]))
        return make_estimator(model, params, loss=nn.CrossEntropyLoss(), collate_fn=collate)

    def run(epochs):
        options = {"feature_columns": ["text"], "name": "s"}
        return search(backend, store, build, {"r": hp_choice([1, 2])}, epochs, table, **options)

    table = make_table(40).assign(text=lambda rows: rows["label"].map({0: "no", 1: "oh yes"}))
    publish()
    run(1).transform(table)
    assert len(run(2).refit(table, verbose=0).getHistory()["train_loss"]) == 2
    assert load_result(store, "s", build).replay(0).peft_config["default"].r == 1
    publish()
    with pytest.raises(ConfigError, match=r"builder builds \(for trial \d: model\.base_model"):
        run(2)


def test_a_keras_search_names_the_extra_that_it_lacks(backend, prepared, monkeypatch):
    monkeypatch.setitem(sys.modules, "keras", None)
    with pytest.raises(ConfigError, match=r"pip install .cerebro-hopper\[keras\]"):
        search(backend, prepared, tiny)
