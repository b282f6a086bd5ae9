"""The padding of ragged labels counts in no loss or metric, and is in no result."""

from functools import partial

import numpy as np
import pytest
import torch
import torchmetrics
from scipy.special import softmax
from sklearn.metrics import accuracy_score, log_loss
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from cerebro.errors import ConfigError
from cerebro.tune import Scorer
from tests.models import search
from tests.samples import sentences, steps
from tests.torch.plain import make_estimator

TABLE = sentences()
HELD = TABLE[TABLE["held"]]


class Tagger(nn.Module):
    def __init__(self, units=3, steps_last=False):
        super().__init__()
        torch.manual_seed(1)
        self.table, self.steps_last = nn.Embedding(10, units), steps_last

    def forward(self, words):
        return self.table(words).transpose(1, 2) if self.steps_last else self.table(words)


def collate(columns):
    return pad_sequence(columns["features"], True), pad_sequence(columns["tags"], True)


def collate_with_minus_one(columns):
    return pad_sequence(columns["features"], True), pad_sequence(columns["tags"], True, -1)


def own_loss(outputs, labels, ignored=-100):
    return nn.functional.cross_entropy(outputs.transpose(1, 2), labels, ignore_index=ignored)


def trained(backend, store, build, **options):
    result = search(backend, store, build, data=TABLE, validation="held", **options)
    return result, result.transform(HELD[["features"]])


@pytest.mark.parametrize(
    ("steps_last", "options"),
    [
        (False, {}),
        (True, {}),
        (False, {"collate_fn": collate}),
        (True, {"collate_fn": collate}),
        (False, {"loss": own_loss}),
        (False, {"collate_fn": collate_with_minus_one, "loss": partial(own_loss, ignored=-1)}),
    ],
)
def test_tags_are_scored_and_predicted_on_their_own_steps(backend, store, steps_last, options):
    def build(params):
        metrics = {"f1": torchmetrics.F1Score("multiclass", num_classes=3), "accuracy": "accuracy"}
        given = {"loss": nn.CrossEntropyLoss(), "metrics": metrics, "batch_size": 2, **options}
        return make_estimator(Tagger(3, steps_last), params, **given)

    scorer = Scorer(lambda y, p: log_loss(y, softmax(p, 1), labels=[0, 1, 2]), "min", "own")
    result, found = trained(backend, store, build, label_columns="tags", evaluation_metric=scorer)
    assert [*map(len, found["tags__class"])] == [*map(len, HELD["tags"])]
    accuracy = accuracy_score(steps(HELD["tags"]), steps(found["tags__class"]))
    loss = log_loss(steps(HELD["tags"]), softmax(steps(found["tags__output"]), 1))
    expected = {"loss": loss, "own": loss, "accuracy": accuracy, "f1": accuracy}
    history, values = result.get_history(), result.evaluate(HELD).set_index("metric")["value"]
    assert {name: history[f"val_{name}"][-1] for name in expected} == pytest.approx(expected, 1e-5)
    assert values.to_dict() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("steps_last", [False, True])
def test_as_many_classes_as_steps_are_told_apart_in_an_export_too(
    backend, store, tmp_path, steps_last
):
    def build(params):
        return make_estimator(Tagger(6, steps_last), params, loss=nn.CrossEntropyLoss())

    result, found = trained(backend, store, build)
    words = HELD["features"].iloc[0]
    expected = result.torch().table(torch.tensor(words)).detach()
    np.testing.assert_allclose(np.stack(found["label__output"].iloc[0]), expected, rtol=1e-6)
    result.export(tmp_path / "model.pt2")
    served = torch.export.load(tmp_path / "model.pt2").module()(features=torch.tensor(words)[None])
    np.testing.assert_allclose(served["label__output"][0].detach(), expected, rtol=1e-6)


@pytest.mark.parametrize("weights", ["weights", "weight"])
def test_weights_by_step_or_by_row_weigh_a_regressions_own_steps(backend, store, weights):
    def build(params):
        options = {"loss": nn.L1Loss(), "metrics": None, "sample_weight_column": weights}
        return make_estimator(
            nn.Sequential(Tagger(1), nn.Flatten()), params, batch_size=5, **options
        )

    result, found = trained(backend, store, build, label_columns="scores")
    errors = np.abs(steps(found["scores__output"]) - steps(HELD["scores"]))
    pairs = zip(HELD[weights], HELD["scores"], strict=True)
    expected = np.mean(errors * steps(weight * np.ones(len(row)) for weight, row in pairs))
    assert result.best_score == pytest.approx(expected, rel=1e-5)


def loss_of(result):
    """The mean over the real steps of the rows that validate."""
    logits = result.torch().table(torch.tensor(steps(HELD["features"]))).detach()
    return log_loss(steps(HELD["tags"]), softmax(logits.numpy(), 1))


@pytest.mark.parametrize("descending", [False, True])
def test_a_collate_fn_that_sorts_its_rows_keeps_their_labels(backend, store, descending):
    def by_length(columns):
        rows = (sorted(columns[name], key=len, reverse=descending) for name in ("features", "tags"))
        return pad_sequence(next(rows), True), pad_sequence(next(rows), True, -100)

    def build(params):
        options = {"loss": nn.CrossEntropyLoss(), "collate_fn": by_length}
        return make_estimator(Tagger(steps_last=True), params, **options)

    result = search(backend, store, build, data=TABLE, validation="held", label_columns="tags")
    assert result.best_score == pytest.approx(loss_of(result), rel=1e-5)


def test_a_step_fn_gets_the_padding_of_its_collate_fn(backend, store):
    def step(model, words, tags):
        outputs, counted = model(words), words > 0
        assert not tags[~counted].any()
        return nn.functional.cross_entropy(outputs[counted], tags[counted]), outputs

    def build(params):
        return make_estimator(Tagger(), params, loss=None, step_fn=step, collate_fn=collate)

    result, found = trained(backend, store, build, label_columns="tags")
    accuracy = accuracy_score(steps(HELD["tags"]), steps(found["tags__class"]))
    assert result.get_history()["val_accuracy"][-1] == pytest.approx(accuracy)


def pad_by(pad):
    return lambda columns: (pad(columns["features"]), pad(columns["tags"]))


def pad_to_nine(rows):
    return torch.stack([nn.functional.pad(row, (0, 9 - len(row))) for row in rows])


def pad_in_front(rows):
    return pad_sequence([row.flip(0) for row in rows], True).flip(1)


def test_padding_to_a_fixed_length_does_not_count(backend, store):
    def build(params):
        options = {"loss": nn.CrossEntropyLoss(), "collate_fn": pad_by(pad_to_nine)}
        return make_estimator(Tagger(), params, **options)

    result, found = trained(backend, store, build, label_columns="tags")
    assert result.best_score == pytest.approx(loss_of(result), rel=1e-5)
    assert [*map(len, found["tags__class"])] == [*map(len, HELD["tags"])]


def step_with_padding(model, words, tags):
    return own_loss(model(words), tags)


@pytest.mark.parametrize(
    "options",
    [
        {"loss": own_loss, "collate_fn": collate},
        {"loss": None, "step_fn": step_with_padding, "collate_fn": collate},
        {"loss": lambda outputs, tags: own_loss(outputs, tags.clamp(min=0))},
        {"loss": nn.CrossEntropyLoss(), "collate_fn": pad_by(pad_in_front)},
    ],
)
def test_a_loss_that_would_count_the_padding_is_refused(backend, store, options):
    def build(params):
        return make_estimator(Tagger(), params, metrics=None, **options)

    with pytest.raises(ConfigError, match=r"counts the padding|the loss would count"):
        trained(backend, store, build, label_columns="tags")


def test_integer_labels_that_hold_minus_100_reach_an_own_loss_as_integers(backend, store):
    def build(params):
        return make_estimator(Tagger(10), params, loss=own_loss, metrics=None)

    table = TABLE.assign(label=[[-100, *words[1:]] for words in TABLE["features"]])
    result = search(backend, store, build, epochs=1, data=table, validation="held")
    words = torch.tensor(steps(row[1:] for row in HELD["features"]))
    expected = nn.functional.cross_entropy(result.torch().table(words), words).item()
    assert result.best_score == pytest.approx(expected, rel=1e-5)


def test_a_collate_fn_may_look_words_up_in_a_vocabulary_without_the_empty_text(backend, store):
    def looked_up(columns):
        numbers = [torch.tensor([*map(int, words)]) for words in columns["features"]]
        return collate(columns | {"features": numbers})

    def build(params):
        return make_estimator(Tagger(), params, loss=nn.CrossEntropyLoss(), collate_fn=looked_up)

    table = TABLE.assign(features=[[*map(str, words)] for words in TABLE["features"]])
    result = search(backend, store, build, data=table, validation="held", label_columns="tags")
    assert result.best_score == pytest.approx(loss_of(result), rel=1e-5)


def test_predictions_stay_with_their_rows_if_a_collate_fn_sorts_them(backend, store):
    def by_length(columns):
        order = np.argsort([-len(words) for words in columns["features"]])
        return pad_sequence(columns["features"], True)[order], columns["weight"][order]

    def build(params):
        model = nn.EmbeddingBag(10, 1, padding_idx=0)
        return make_estimator(model, params, loss=nn.MSELoss(), metrics=None, collate_fn=by_length)

    result, found = trained(backend, store, build, label_columns="weight")
    expected = [result.torch()(torch.tensor(words)[None]).item() for words in HELD["features"]]
    assert found["weight__output"].tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("sorts", [False, True])
def test_sample_weights_are_refused_if_a_collate_fn_sorts_its_rows(backend, store, sorts, as_text):
    def by_length(columns):
        rows = columns["features"]
        rows = [torch.tensor([1, *map(len, row.split())]) for row in rows] if as_text else rows
        order = np.argsort([-len(row) * sorts for row in rows], stable=True)
        return pad_sequence(rows, True)[order], columns["score"][order]

    def build(params):
        options = {"loss": nn.MSELoss(), "metrics": None, "sample_weight_column": "weight"}
        return make_estimator(nn.EmbeddingBag(10, 1), params, collate_fn=by_length, **options)

    texts = [" ".join(map(str, words)) for words in TABLE["features"]]
    table = TABLE.assign(score=TABLE["weight"] / 2, **{"features": texts} if as_text else {})
    run = partial(search, backend, store, build, data=table, label_columns="score")
    if sorts:
        with pytest.raises(ConfigError, match="collate_fn sorts a batch's rows"):
            run()
    else:
        assert np.isfinite(run().best_score)
