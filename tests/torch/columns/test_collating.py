"""Whatever a `collate_fn` does, no score or prediction is wrong."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from cerebro.errors import ConfigError
from cerebro.torch.columns.comparing import keeps_order, rotate
from tests.models import search
from tests.torch.plain import make_estimator

X = np.linspace(-1, 1, 80)
TABLE = pd.DataFrame({"features": X, "label": X, "weight": X + 1, "held": [0, 0, 0, 1] * 20})


def exact(collate, width=1, **options):
    """Builds a model that gives the sum of its inputs, and never trains."""

    def build(params):
        model = nn.Linear(width, 1, bias=False)
        nn.init.ones_(model.weight)
        given = {"loss": nn.MSELoss(), "metrics": None, "collate_fn": collate, **options}
        return make_estimator(model, {"lr": 0.0}, **given)

    return build


def fit(backend, store, build, table=TABLE, **options):
    return search(backend, store, build, epochs=1, data=table, validation="held", **options)


def ordered(find_order):
    def collate(columns):
        order = find_order(columns["features"])
        return columns["features"][order, None], columns["label"][order]

    return collate


ORDERS = {
    "shuffled": lambda x: torch.randperm(len(x)),
    "reversed": lambda x: torch.arange(len(x)).flip(0),
    "rolled": lambda x: torch.arange(len(x)).roll(1),
    "one rare row first": lambda x: ((x - X[41]).abs() > 1e-4).int().argsort(stable=True),
}


@pytest.mark.parametrize("name", ORDERS)
def test_rows_in_another_order_keep_their_predictions_and_cannot_be_weighted(backend, store, name):
    result = fit(backend, store, exact(ordered(ORDERS[name])))
    assert result.best_score == 0
    np.testing.assert_allclose(result.transform(TABLE)["label__output"], X, rtol=1e-6)
    with pytest.raises(ConfigError, match="the sample weight of another"):
        fit(backend, store, exact(ordered(ORDERS[name]), sample_weight_column="weight"))


def test_an_augment_fn_may_not_reorder_weighted_rows(backend, store):
    options = {"augment_fn": lambda x, y: (x.flip(0), y.flip(0)), "sample_weight_column": "weight"}
    with pytest.raises(ConfigError, match="augment_fn changes the order"):
        fit(backend, store, exact(None, **options))


def test_a_step_fn_may_not_reorder_its_outputs(backend, store):
    def step(model, inputs, labels):
        order = inputs[:, 0].argsort(descending=True)
        outputs = model(inputs[order])
        return nn.functional.mse_loss(outputs, labels[order]), outputs

    with pytest.raises(ConfigError, match="outputs in another order"):
        fit(backend, store, exact(None, loss=None, step_fn=step))


@pytest.mark.parametrize("rows", [2, 5])
@pytest.mark.parametrize("steps_first", [False, True])
def test_padded_rows_are_seen_to_keep_their_order_unless_they_are_reversed(rows, steps_first):
    def collate(numbers):
        ids = pad_sequence([torch.arange(n + 2) for n in numbers], not steps_first)
        return {"ids": ids, "use_cache": False}

    assert keeps_order(collate(range(rows)), collate(rotate(rows)), rows)
    assert not keeps_order(collate(range(rows)[::-1]), collate(rotate(rows)[::-1]), rows)


def add_noise(columns, above=-9):
    x = columns["features"]
    return (x + torch.randn_like(x) if x.max() > above else x)[:, None], columns["label"]


@pytest.mark.parametrize("above", [-9, 0.999], ids=["always", "for one validation row"])
def test_drawing_at_random_in_validation_is_refused(backend, store, above):
    with pytest.raises(ConfigError, match="Move what is random to augment_fn"):
        fit(backend, store, exact(lambda columns: add_noise(columns, above)))


def test_a_denoiser_may_draw_and_predicts_from_its_features_alike_each_time(backend, store):
    def collate(columns):
        x = columns["features"][:, None]
        return x + torch.randn_like(x) / 100, x

    result = fit(backend, store, exact(collate), label_columns="features")
    found = result.transform(TABLE)["features__output"]
    np.testing.assert_allclose(found, X, atol=0.05)
    assert found[::-1].tolist() == result.transform(TABLE[::-1])["features__output"].tolist()


def leak(columns):
    return torch.stack([0 * columns["features"], columns["label"]], 1), columns["label"]


def test_inputs_that_are_made_from_a_label_are_refused(backend, store):
    with pytest.raises(ConfigError, match="would be shown the answer"):
        fit(backend, store, exact(leak, 2))


def test_a_model_that_a_step_fn_shows_its_labels_does_not_predict(backend, store):
    def step(model, inputs, labels):
        return nn.functional.mse_loss(model(inputs)[:, 0], labels)

    result = fit(backend, store, exact(leak, 2, loss=None, step_fn=step))
    with pytest.raises(ConfigError, match="cannot predict from features alone"):
        result.transform(TABLE)


def test_a_list_of_targets_for_each_batch_is_evaluated(backend, store):
    def collate(columns):
        return columns["features"][:, None], [{"box": each} for each in columns["label"] + 2]

    def step(model, inputs, targets):
        return (model(inputs)[:, 0] - torch.stack([each["box"] for each in targets])).abs().mean()

    result = fit(backend, store, exact(collate, loss=None, step_fn=step))
    assert result.evaluate(TABLE[:21])["value"][0] == pytest.approx(2)
