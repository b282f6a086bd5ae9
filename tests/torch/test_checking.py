"""Mistakes that are named before a trial's first step, in PyTorch's terms."""

import contextlib
import io

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from torch import nn

from cerebro.errors import ConfigError, DataError, SearchFailed
from cerebro.torch import Callback
from cerebro.tune import GridSearch, hp_choice
from tests.linear import assert_same_weights
from tests.models import make_table, search
from tests.torch import plain
from tests.torch.plain import Net, make_estimator, stateful


def as_they_are(columns):
    return columns["features"], columns["label"]


def linear(units, loss, **options):
    return lambda p: make_estimator(
        nn.Linear(4, units), p, **{"metrics": None, **options}, loss=loss
    )


def squared(outputs, labels):
    return ((outputs - labels) ** 2).mean()


def two_a_row(columns):
    return columns["features"], torch.ones(len(columns["label"]), 2)


COLLATED = {"collate_fn": as_they_are}


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (linear(1, nn.CrossEntropyLoss(), **COLLATED), DataError, "from 0 to 1, but .* 1 classes"),
        (
            linear(3, nn.BCEWithLogitsLoss(), **COLLATED),
            DataError,
            r"labels of int64 \(rows\) with outputs of float32 \(rows, 3\)",
        ),
        (linear(3, nn.CrossEntropyLoss(), collate_fn=two_a_row), DataError, "collate_fn returns"),
        (linear(1, squared, **COLLATED), ConfigError, "pairs every output with every label"),
        (linear(1, lambda o, y: squared(o[:, 0], y)), ConfigError, "pairs every output"),
        (linear(1, nn.MSELoss(), metrics=["accuracy"]), ConfigError, '"accuracy" needs'),
        (linear(3, nn.BCEWithLogitsLoss()), DataError, r"use nn.CrossEntropyLoss\(\)\.$"),
        (lambda p: stateful(p, batch_size=37), ConfigError, "of 75 rows .* Use batch_size=36"),
        (lambda p: stateful(p, batch_size=1), ConfigError, "Use batch_size=3"),
    ],
)
def test_before_the_first_hook(backend, prepared, tmp_path, build, error, message):
    def watched(params):
        estimator = build(params)
        estimator.model.register_forward_pre_hook(
            lambda module, _: (tmp_path / "trained").touch() if module.training else None
        )
        return estimator

    with pytest.raises(error, match=message):
        search(backend, prepared, watched)
    assert not (tmp_path / "trained").exists()


def test_text_classes_that_a_collate_fn_passes_on_must_fit_the_units(backend, store):
    table = make_table(60).assign(text="1.5", label=["a", "b", "c"] * 20)

    def parse(columns):
        return torch.tensor([[float(text)] * 4 for text in columns["text"]]), columns["label"]

    build = linear(2, nn.CrossEntropyLoss(), collate_fn=parse)
    with pytest.raises(DataError, match=r"have 3 classes, but .* the model has 2"):
        search(backend, store, build, data=table, feature_columns=["text"])


def test_a_lone_row_that_a_filter_leaves_is_named_when_it_comes(backend, store):
    def build(params):
        return stateful(params, batch_size=1, row_filter=pc.field("label") >= 0)

    with pytest.raises(ConfigError, match="with batch_size=1 it got such a batch"):
        search(backend, store, build, data=make_table(40))


class Calibrated(Net):
    """It takes a scale from the first batch that it sees, counts its calls, and observes."""

    def forward(self, x):
        if not hasattr(self, "scale"):
            self.scale = x.std()
        if self.training or not self.highest.numel():  # as a quantization observer resizes
            highest = x.amax(0) if not self.highest.numel() else self.highest + x.amax(0)
            self.highest.resize_(4).copy_(highest)
        self.calls += torch.is_grad_enabled()
        return super().forward(x / (self.scale + self.calls / 9))


@pytest.mark.parametrize("options", [{}, COLLATED], ids=["as they are", "collated"])
def test_the_rows_that_are_tried_leave_no_trace(backend, prepared, options):
    def build(params):
        torch.manual_seed(0)
        model = Calibrated(nn.Linear(4, 1), nn.Sigmoid())
        model.calls = 0
        model.register_buffer("highest", torch.tensor([]))
        return make_estimator(model, params, **options)

    result = search(backend, prepared, build)
    assert_same_weights(result.replay(0), plain.fit(build, result.best_trial, prepared))


def test_only_real_rows_reach_the_model_and_the_collate_fn(backend, prepared, tmp_path):
    def note(rows):
        if not (rows != 0).all():
            (tmp_path / "made up").touch()
        return rows

    def build(params):
        collate = (lambda c: (note(c["features"]), c["label"])) if params["collates"] else None
        estimator = stateful(params, collate_fn=collate)
        estimator.model.register_forward_pre_hook(lambda module, args: note(args[0]))
        return estimator

    result = search(backend, prepared, build, {"collates": hp_choice([False, True])}, 1)
    assert [trial.error for trial in result.trials] == [None, None]
    assert not (tmp_path / "made up").exists()


class Directions(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.classes = nn.Linear(width, 2)

    def forward(self, outputs, labels):
        return nn.functional.cross_entropy(self.classes(outputs), labels)


def own_loss(outputs, labels):
    return nn.functional.cross_entropy(outputs, labels)


@pytest.mark.parametrize(
    ("build", "are_classes"),
    [
        (linear(2, own_loss), True),
        (linear(5, own_loss, metrics=["accuracy"]), True),
        (linear(5, own_loss), False),
        (linear(5, own_loss, **COLLATED), False),
        (linear(2, Directions(2)), False),
    ],
)
def test_under_an_own_loss_an_embedding_gets_no_class(backend, prepared, build, are_classes):
    found = search(backend, prepared, build, epochs=1).transform(make_table(4))
    assert ("label__class" in found) == are_classes


class Still(Callback):
    def on_epoch_begin(self, epoch, logs):
        self.model[1].eval()


def images(params):
    layers = nn.Unflatten(1, (1, 2, 2)), nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(4, 1)
    return make_estimator(nn.Sequential(*layers, nn.Sigmoid()), params, batch_size=37)


def pinball(outputs, labels):
    return ((outputs - torch.tensor([0.1, 0.5, 0.9])) * labels).mean()


SOUND = {
    "batch norm over an image's pixels": images,
    "batch norm that a callback holds still": lambda p: stateful(
        p, batch_size=37, callbacks=[Still()]
    ),
    "a constant as long as the rows tried": linear(1, pinball),
    "all pairs, on purpose": linear(1, lambda o, y: ((o - o[:, 0]) * (y - y[:, 0])).mean()),
    "labels that collate_fn renumbers": linear(
        1, nn.CrossEntropyLoss(), collate_fn=lambda c: (c["features"], c["label"] * 0)
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_what_only_looks_like_a_mistake_trains(backend, prepared, name):
    assert np.isfinite(search(backend, prepared, SOUND[name], epochs=1).best_trial.score)


@pytest.mark.parametrize(
    ("labels", "units", "loss"),
    [
        (["a", "b", "c"], 2, nn.CrossEntropyLoss()),
        ([0, 1, 7], 1, nn.BCEWithLogitsLoss()),
        ([[0, 1], [1, 0], [0, 1]], 3, nn.CrossEntropyLoss()),
    ],
)
def test_no_advice_is_in_kerass_terms(backend, store, labels, units, loss):
    with pytest.raises(DataError, match="The labels") as raised:
        search(backend, store, linear(units, loss), data=make_table(30).assign(label=labels * 10))
    assert not [word for word in ("crossentropy", "sparse", "keras") if word in str(raised.value)]


def test_a_mismatch_of_the_models_own_layers_is_no_fault_of_the_data(backend, store):
    def build(params):
        model = nn.Sequential(nn.Linear(params["inputs"], 8), nn.ReLU(), nn.Linear(9, 1))
        return make_estimator(model, params, metrics=None, loss=nn.MSELoss())

    grid = GridSearch(backend, store, build, {"inputs": 4}, 1, verbose=0)
    with pytest.raises(DataError, match="cannot take rows"):
        grid.debug(make_table(), {"inputs": 3})
    with pytest.raises(SearchFailed, match=r"(?s)Traceback.*multiplied.*out_features=8.* the last"):
        grid.fit(make_table())


def test_debug_takes_a_few_steps_through_the_users_own_classes(backend, store):
    class Counting(Callback):
        def on_step_end(self, step, logs):
            print("step")

    def build(params):
        return stateful(params, callbacks=[Counting()], batch_size=4)

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        logs = GridSearch(backend, store, build, {}, 9).debug(make_table())
    assert (printed.getvalue().count("step"), logs["val_loss"] > 0) == (5, True)
