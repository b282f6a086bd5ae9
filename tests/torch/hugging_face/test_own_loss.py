"""A model of transformers under an `Estimator`: its own loss, and the labels that it shifts."""

import pytest
import torch
from torch import nn

from cerebro.errors import ConfigError
from cerebro.torch import Estimator
from cerebro.tune import hp_choice
from tests.models import search
from tests.tables import put
from tests.torch.stepping import tokens
from tests.torch.stepping.tokens import WORDS, make_rows, mean_loss, pad

transformers = pytest.importorskip("transformers")


def estimate(**options):
    torch.manual_seed(0)
    sizes = {"n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 1, "initializer_range": 0.5}
    unused = {"bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(vocab_size=WORDS, **sizes, **unused, **rates)
    model = transformers.GPT2LMHeadModel(config).double()
    return Estimator(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.05), **options)


def collate(columns):
    ids = pad(columns["features"], 0)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}, pad(columns["label"], -100)


def collate_as_keywords(columns):
    inputs, labels = collate(columns)
    return inputs, {"labels": labels}


def collate_shifted(columns):
    inputs, labels = collate(columns)
    return inputs, nn.functional.pad(labels[:, 1:], (0, 1), value=-100)


def predict(model, rows):
    inputs, labels = collate_shifted(rows)
    return model(**inputs).logits, labels


def step(model, inputs, labels):
    outputs = model(**inputs, labels=labels)
    return outputs.loss, outputs


WAYS = {
    "its loss, with no collate_fn": {"loss": "model"},
    "its loss, with keywords": {"loss": "model", "collate_fn": collate_as_keywords},
    "a step_fn": {"step_fn": step, "collate_fn": collate},
    "shifted labels": {"loss": nn.CrossEntropyLoss(), "collate_fn": collate_shifted},
}


@pytest.mark.parametrize("way", WAYS)
def test_a_causal_model_is_trained_and_scored_by_each_next_token(backend, store, way):
    def build(params):
        return estimate(metrics=["accuracy"], **WAYS[way], **params)

    rows = make_rows(28)
    put(f"{store.train_path}/0.parquet", rows[:14])
    put(f"{store.train_path}/1.parquet", rows[14:])
    put(f"{store.val_path}/0.parquet", rows)
    space = {"batch_size": hp_choice([2, 14]), "accumulate_grad_batches": 3}
    for trial in search(backend, store, build, space, 1).trials:
        judge = tokens.fit(build(trial.params), trial, store, predict)
        ours = trial.torch().state_dict()  # its own loss is in float32
        torch.testing.assert_close(ours, judge.state_dict(), rtol=0, atol=1e-6)
        found = [trial.score, trial.history["val_accuracy"][0]]
        assert found == pytest.approx(tokens.score(judge, rows, predict), 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": nn.CrossEntropyLoss()}, "would learn to copy"),
        ({"loss": nn.CrossEntropyLoss(), "collate_fn": collate}, "would learn to copy"),
        ({"loss": mean_loss, "collate_fn": collate}, "would learn to copy"),
        ({"loss": "model", "collate_fn": collate_shifted}, "shifted twice"),
    ],
)
def test_a_loss_that_teaches_another_token_than_the_next_is_refused(
    backend, store, options, message
):
    rows = make_rows()  # whose first labels do not count
    with pytest.raises(ConfigError, match=message):
        search(backend, store, lambda params: estimate(**options), data=rows)
