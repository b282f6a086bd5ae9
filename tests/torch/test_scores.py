"""What a PyTorch trial's score and metrics are, and which trials' scores compare."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn
from torch.nn import functional
from torchmetrics import ClasswiseWrapper, MaxMetric, classification

from cerebro.torch import DataParallel
from cerebro.tune import hp_choice
from tests.models import features, make_table, search
from tests.torch.plain import make_estimator, predict

TABLE = make_table(120).assign(held=[0, 1] * 60)
HELD = TABLE[TABLE["held"] == 1]


def tagger(**options):
    torch.manual_seed(0)
    return make_estimator(nn.Embedding(5, 5), {"lr": 0.0}, metrics=None, **options)


def token_loss(outputs, labels, ignore_index=-100):
    return functional.cross_entropy(outputs.transpose(1, 2), labels, ignore_index=ignore_index)


@pytest.mark.parametrize("own_step", [False, True])
def test_trials_compare_only_on_the_same_counted_labels(backend, store, own_step):
    def build(params):
        steps = slice(*params["steps"])
        options = {"loss": token_loss, "batch_size": params["size"]}
        if own_step:
            options |= {"loss": None, "step_fn": lambda model, x, y: token_loss(model(x), y)}
        return tagger(
            collate_fn=lambda c: (c["features"][:, steps], c["label"][:, steps]), **options
        )

    words = np.random.default_rng(0).integers(0, 5, (48, 8))
    labels = np.where((np.arange(8) < 4) | (np.arange(48) < 24)[:, None], -100, words)
    table = pd.DataFrame({"features": list(words), "label": list(labels), "held": [0, 1] * 24})
    choices = [((0, 8), 1), ((2, 8), 7), ((4, 6), 7), ((6, 8), 7), ((0, 4), 7)]
    choices = [{"steps": steps, "size": size} for steps, size in choices]
    result = search(backend, store, build, hp_choice(choices), 1, table, validation="held")
    *scored, none = result.trials
    sets = [trial.row_set for trial in scored]
    assert (sets[0], len(set(sets))) == (sets[1], 3)
    assert scored[0].score == pytest.approx(scored[1].score, 1e-5)
    assert (none.score, none.error[:26]) == (None, "No validation label counts")
    alone = search(backend, store, build, hp_choice(choices[:1]), 1, table, validation="held")
    found = alone.evaluate(table[table["held"] == 1])["value"][0]
    assert scored[0].score == pytest.approx(found, 1e-5)


def test_padding_of_an_unknown_value_does_not_set_batch_sizes_apart(backend, store):
    def collate(columns):
        rows = [torch.tensor([ord(letter) % 4 for letter in text]) for text in columns["features"]]
        return (nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=4),) * 2

    def build(params):
        return tagger(collate_fn=collate, loss=lambda out, y: token_loss(out, y, 4), **params)

    table = pd.DataFrame({"features": ["abcdefg"[: 1 + n % 7] for n in range(40)], "label": 0})
    one, other = search(backend, store, build, {"batch_size": hp_choice([2, 9])}, 1, table).trials
    assert one.row_set == other.row_set


@pytest.mark.parametrize("own_generator", [False, True])
def test_labels_that_are_masked_at_random_do_not_set_trials_apart(backend, store, own_generator):
    def collate(columns):
        generator = np.random.default_rng() if own_generator else np.random
        words = columns["features"]
        return words, words.masked_fill(torch.tensor(generator.random(words.shape) > 0.3), -100)

    def build(params):
        return tagger(collate_fn=collate, loss=token_loss, **params)

    table = pd.DataFrame({"features": list(np.arange(960).reshape(120, 8) % 5), "label": 0})
    one, other = search(backend, store, build, {"batch_size": hp_choice([8, 9])}, 1, table).trials
    assert one.row_set == other.row_set is not None


def test_weights_and_label_columns_set_trials_apart(backend, store):
    def build(params):
        return make_estimator(nn.Linear(4, 1), {}, loss=nn.MSELoss(), metrics=None, **params)

    choices = [{"sample_weight_column": name} for name in (None, "one", "some", "zero")]
    space = hp_choice([*choices, {"label_columns": ["some"]}])
    table = TABLE.assign(one=1.0, some=np.linspace(0, 2, 120), zero=0.0)
    plain, ones, some, zeros, other = search(backend, store, build, space, 1, table).trials
    assert len({plain.row_set, ones.row_set, some.row_set, other.row_set}) == 3
    assert (plain.row_set, zeros.status) == (ones.row_set, "failed")


@pytest.mark.parametrize(
    ("units", "last", "loss"),
    [
        (1, nn.Identity, lambda out, y: functional.mse_loss(out, y.float())),
        (1, nn.Sigmoid, lambda out, y: functional.mse_loss(out, y.float())),
        (2, nn.Identity, lambda out, y: functional.cross_entropy(out, y.long().flatten())),
        (2, nn.Identity, nn.CrossEntropyLoss()),
        (1, nn.Identity, nn.BCEWithLogitsLoss()),
    ],
)
def test_a_classification_metric_is_that_of_all_rows_at_once(backend, store, units, last, loss):
    def build(params):
        metrics = {"auroc": classification.BinaryAUROC(), "f1": classification.BinaryF1Score()}
        metrics |= {"macro": classification.MulticlassF1Score(2)}
        model = nn.Sequential(nn.Linear(4, units), last())
        return make_estimator(model, {}, loss=loss, metrics=metrics, batch_size=2)

    result = search(backend, store, build, epochs=1, data=TABLE, validation="held")
    outputs = predict(result.torch(), features(HELD))
    margins = outputs[:, -1] - (outputs[:, 0] if units == 2 else 0.5 * (last is nn.Sigmoid))
    expected = [roc_auc_score(HELD["label"], margins), f1_score(HELD["label"], margins > 0)]
    expected += [f1_score(HELD["label"], margins > 0, average="macro")]
    history = result.get_history()
    assert [history[f"val_{name}"][0] for name in ("auroc", "f1", "macro")] == pytest.approx(
        expected
    )


def test_an_entry_of_a_metrics_dict_ranks_trials_and_is_evaluated(backend, store):
    def build(params):
        f1 = classification.MulticlassF1Score(2, average=None)
        metrics = {"f1": ClasswiseWrapper(f1, ["no", "yes"], prefix="of_")}
        return make_estimator(nn.Linear(4, 2), {}, loss=nn.CrossEntropyLoss(), metrics=metrics)

    options = {"validation": "held", "evaluation_metric": "f1_of_yes", "mode": "max"}
    result = search(backend, store, build, epochs=1, data=TABLE, **options)
    expected = f1_score(HELD["label"], predict(result.torch(), features(HELD)).argmax(1))
    found = result.evaluate(HELD).set_index("metric")["value"]["f1_of_yes"]
    assert [result.best_score, found] == pytest.approx([expected] * 2)


def test_copies_combine_a_maximum_and_a_list(backend, prepared):
    class Largest(MaxMetric):
        def update(self, outputs, labels):
            super().update(outputs)

    def build(params):
        torch.manual_seed(0)
        options = {"metrics": [Largest(), classification.BinaryAUROC()], **params}
        return make_estimator(nn.Linear(4, 1), {"lr": 0.0}, loss=nn.MSELoss(), **options)

    def either(params):
        return build({"data_parallel": DataParallel("average") if params["parallel"] else None})

    hopping, parallel = search(backend, prepared, either, {"parallel": hp_choice([0, 1])}, 1).trials
    for name in ("train_largest", "train_binary_auroc"):
        assert parallel.history[name] == pytest.approx(hopping.history[name])
