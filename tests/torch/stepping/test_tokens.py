"""A trial's scores and steps go by its counted tokens, however its rows are batched."""

from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional

from cerebro.errors import ConfigError
from cerebro.torch import Estimator
from cerebro.tune import hp_choice
from tests.models import search
from tests.tables import partitions, put
from tests.torch.stepping import tokens
from tests.torch.stepping.tokens import WORDS, make_rows, mean_loss, pad


class Tagger(nn.Embedding):
    def forward(self, words, labels=None):
        logits = super().forward(words)
        if labels is None:
            return logits
        return SimpleNamespace(loss=mean_loss(logits, labels), logits=logits)


def collate(columns):
    return pad(columns["features"], 0), pad(columns["label"], -100)


def collate_with_zeros(columns):
    words, labels = collate(columns)
    return words, labels.clamp(min=0)


def collate_as_keywords(columns):
    words, labels = collate(columns)
    return {"words": words, "labels": labels}, None


def step(model, words, labels):
    """With no counted token, its gradients are NaN too."""
    logits = model(words)
    losses = functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    counted = labels != -100
    return (losses * counted / counted.sum()).sum(), logits


def counting_step(model, words, labels):
    loss = functional.cross_entropy(model(words).transpose(1, 2), labels, ignore_index=0)
    return loss, None, int(labels.count_nonzero())


WAYS = {
    "a cross-entropy": {"loss": nn.CrossEntropyLoss()},
    "a step_fn": {"step_fn": step, "collate_fn": collate},
    "a count": {"step_fn": counting_step, "collate_fn": collate_with_zeros, "metrics": None},
    "the model's loss": {"loss": "model"},
    "labels among the inputs": {"loss": "model", "collate_fn": collate_as_keywords},
}


def predict(model, rows):
    words, labels = collate(rows)
    return model(words), labels


@pytest.mark.parametrize("way", WAYS)
def test_steps_and_scores_are_those_of_joined_batches(backend, store, way):
    def build(params):
        torch.manual_seed(0)
        model = Tagger(WORDS, WORDS, dtype=torch.float64)
        optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
        return Estimator(
            model=model, optimizer=optimizer, **{"metrics": ["accuracy"]} | WAYS[way] | params
        )

    rows = make_rows()
    put(f"{store.train_path}/0.parquet", rows[:28])
    put(f"{store.train_path}/1.parquet", rows[28:])
    put(f"{store.val_path}/0.parquet", rows)
    sizes = [(1, 1), (2, 3), (5, 4), (28, 1)]  # some steps span a hop, and in some nothing counts
    space = hp_choice([{"batch_size": size, "accumulate_grad_batches": n} for size, n in sizes])
    result = search(backend, store, build, space)
    for trial in result.trials:
        judge = tokens.fit(build(trial.params), trial, store, predict)
        torch.testing.assert_close(trial.torch().weight, judge.weight, rtol=0, atol=1e-12)
        loss, accuracy = tokens.score(judge, pd.concat(partitions(store.val_path)), predict)
        assert trial.score == pytest.approx(loss, 1e-12)
        assert trial.history.get("val_accuracy", [accuracy])[-1] == pytest.approx(accuracy)
    assert result.evaluate(rows)["value"][0] == pytest.approx(result.best_score)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step_fn": lambda *a: (*step(*a), torch.ones(2))}, "third value .* must be one number"),
        ({"loss": "model", "collate_fn": lambda c: (collate(c)[0], None)}, "whose .loss is one"),
    ],
)
def test_a_loss_or_a_count_that_is_no_number_is_refused(backend, store, options, message):
    def build(params):
        model = Tagger(WORDS, WORDS)
        return Estimator(model=model, optimizer=torch.optim.SGD(model.parameters()), **options)

    with pytest.raises(ConfigError, match=message):
        search(backend, store, build, data=make_rows())
