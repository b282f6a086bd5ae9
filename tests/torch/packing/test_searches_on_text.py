"""A search skips padding, and ends with the weights and scores that it would have with it."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from cerebro.errors import ConfigError
from cerebro.torch import Callback, Estimator
from cerebro.torch.packing.cutting import group_rows
from cerebro.tune import Scorer
from tests.models import make_table, search
from tests.torch.hugging_face import trainers
from tests.torch.plain import make_estimator


def make_rows(rows=160):
    """One row is far longer than all others."""
    rng = np.random.default_rng(0)
    words = [rng.integers(1, 9, rng.integers(1, 12)).tolist() for _ in range(rows)]
    words[3] = [1] * 40
    return pd.DataFrame({"features": words, "label": [row[0] % 2 for row in words]})


class Bag(nn.Module):
    """Notes the shapes of its batches. With `ignores_padding`, it averages over real words."""

    def __init__(self, ignores_padding=True):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.ignores_padding = nn.Embedding(9, 2, dtype=torch.float64), ignores_padding
        self.widths = {True: [], False: []}

    def forward(self, ids):
        self.widths[self.training].append(ids.shape[1])
        counted = ids != 0 if self.ignores_padding else torch.ones_like(ids)
        return (self.words(ids) * counted[..., None]).sum(1) / counted.sum(1, keepdim=True)


def collate(columns):
    return pad_sequence(columns["features"], True), columns["label"]


def build_bag(params):
    options = dict(params)
    model = Bag(options.pop("ignores_padding", True))
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    loss = nn.CrossEntropyLoss()
    return Estimator(model=model, optimizer=optimizer, loss=loss, batch_size=8, **options)


def predict_alone(model, rows, width=0):
    padded = [[*row, *[0] * (width - len(row))] for row in rows["features"]]
    return torch.cat([model(torch.tensor([row])) for row in padded]).detach()


@pytest.mark.parametrize("options", [{}, {"collate_fn": collate}], ids=["padded", "collated"])
def test_batches_have_their_own_width_and_are_validated_by_length(backend, store, options):
    rows = make_rows()

    def error(labels, outputs):
        return float(np.abs(outputs[:, 1] - labels).mean())

    scorer = Scorer(error, "min")
    result = search(backend, store, build_bag, options, 1, rows, evaluation_metric=scorer)
    model, held_out = result.torch(), rows[120:]
    trained, validated = model.widths[True], model.widths[False][:6]
    assert sorted(trained)[-2] <= 11 < max(trained)
    assert sum(validated) < 0.8 * 11 * len(validated)
    outputs = predict_alone(model, held_out)
    assert result.best_score == pytest.approx(error(held_out["label"], outputs.numpy()))
    loss = nn.functional.cross_entropy(outputs, torch.tensor(held_out["label"].to_numpy()))
    assert result.get_history()["val_loss"] == pytest.approx([loss.item()])
    found = np.stack(result.transform(rows)["label__output"])
    np.testing.assert_allclose(found, predict_alone(model, rows), rtol=1e-5)


def test_a_model_that_sees_padding_keeps_the_tables_width(backend, store):
    rows = make_rows()
    result = search(backend, store, build_bag, {"ignores_padding": False}, 1, rows)
    assert set(result.torch().widths[True]) == {40}
    found = np.stack(result.transform(rows[4:])["label__output"])
    np.testing.assert_allclose(found, predict_alone(result.torch(), rows[4:], 40), rtol=1e-5)


def test_grouped_batches_hold_each_row_once_with_less_padding(backend, store):
    rows, widths = make_rows(), {}
    for grouped in (False, True):
        options = {"collate_fn": collate, "group_by_length": grouped}
        result = search(backend, store, build_bag, options, 1, rows, shuffle=True)
        widths[grouped] = result.torch().widths[True]
    assert len(widths[True]) == len(widths[False])
    assert sum(widths[True]) < 0.9 * sum(widths[False])
    lengths = np.random.default_rng(0).integers(1, 99, 1000)
    order = group_rows(lengths, 8, 1000)
    assert sorted(order) == list(range(1000))
    assert lengths[order[0]] == lengths.max()


def test_grouping_rows_that_have_no_length_is_refused(backend, store):
    def build(params):
        return make_estimator(nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), {}, **params)

    with pytest.raises(ConfigError, match="group_by_length needs rows that have a length"):
        search(backend, store, build, {"group_by_length": True}, 1, make_table())


def pack_small_models():
    """Workers are shared, so this lasts until the trial's end."""
    from cerebro.torch.hugging_face.packing import savings

    savings.LEAST_SPARED = 0


def pack_as_usual():
    from cerebro.torch.hugging_face.packing import savings

    savings.LEAST_SPARED = 1e7


def note_types(model):
    """Has a layer note the types of tensor that it gets in training."""

    def note(layer, inputs):
        if layer.training:
            model.types = {*getattr(model, "types", ()), type(inputs[0]).__name__}

    layers = [each for each in model.modules() if isinstance(each, nn.LayerNorm)]
    layers[-1].register_forward_pre_hook(note)
    return model


class Packing(transformers.TrainerCallback):
    def on_step_begin(self, *_, **__):
        pack_small_models()

    def on_step_end(self, *_, **__):
        pack_as_usual()


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_trainer_skips_padding_and_ends_as_train_does(backend, store, checkpointing):
    def build(params):
        model = note_types(trainers.make_bert())
        return trainers.classifier(params, model=model, callbacks=[Packing()])

    space = {"gradient_accumulation_steps": 2, "activation_checkpointing": checkpointing}
    trial = trainers.search(backend, store, build, space).best_trial
    assert "Packed" in trial.torch().types
    trainers.assert_as_trained(trial, build)


class PackingInTraining(Callback):
    def on_epoch_begin(self, epoch, logs):
        pack_small_models()

    def on_epoch_end(self, epoch, logs):
        pack_as_usual()


def test_an_estimator_skips_padding_unless_fusing_is_off(backend, store):
    tokenizer, rows = trainers.make_tokenizer(), trainers.make_sentences(40).to_pandas()

    def tokenize(columns):
        return tokenizer(columns["text"], padding=True, return_tensors="pt"), columns["label"]

    def build(params):
        model = note_types(trainers.make_bert())
        return Estimator(
            model=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.1),
            loss="model",
            metrics=["accuracy"],
            batch_size=8,
            collate_fn=tokenize,
            callbacks=[PackingInTraining()],
        )

    options = {"feature_columns": ["text"], "shuffle": "never"}
    packed, plain = (
        search(backend, store, build, {}, 2, rows, fuse=fuse, **options) for fuse in ("auto", False)
    )
    assert "Packed" in packed.torch().types
    assert plain.torch().types == {"Tensor"}
    torch.testing.assert_close(packed.state_dict(), plain.state_dict())
    assert packed.best_score == pytest.approx(plain.best_score, rel=1e-5)
