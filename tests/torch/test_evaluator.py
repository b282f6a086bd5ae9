"""PyTorch's models under a `Scorer`, a logged metric, `evaluate` and `KFold`."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import torchmetrics
from sklearn.metrics import log_loss, roc_auc_score
from torch import nn

from cerebro.torch import Estimator
from cerebro.training.evaluation.samples import Sampler
from cerebro.tune import KFold, Scorer, hp_choice, load_result
from cerebro.tune.trained import get_artifact
from tests.models import features, make_table, search
from tests.tables import partitions
from tests.torch import plain
from tests.torch.plain import Net, make_estimator, stateful


def test_evaluate_equals_validation_with_weights_logits_and_torchmetrics(backend, store):
    def build(params):
        metrics = {"auroc": torchmetrics.AUROC("multiclass", num_classes=3)}
        options = {"loss": nn.CrossEntropyLoss(), "sample_weight_column": "weight"}
        return make_estimator(Net(nn.Linear(4, 3)), params, metrics=metrics, **options)

    table = make_table().assign(weight=np.linspace(0, 2, 200))
    table["label"] = np.array(["c", "a", "b"])[features(table)[:, :3].argmax(axis=1)]
    backend.prepare_data(store, table, 0.25)
    result = search(backend, store, build)
    found = result.evaluate(pd.concat(partitions(store.val_path))).set_index("metric")["value"]
    expected = {name: result.get_history()[f"val_{name}"][-1] for name in ("loss", "auroc")}
    assert (found.to_dict(), result.classes) == (pytest.approx(expected, 1e-5), ["a", "b", "c"])


def test_the_runner_up_is_judged_with_no_pass_beyond_validation(
    backend, prepared, capsys, tmp_path
):
    log = tmp_path / "rows"

    class Counting(Net):
        def forward(self, x):
            if not self.training and len(x) > 8:  # more than any check takes
                with log.open("a") as file:
                    file.write("." * len(x))
            return super().forward(x)

    def build(params):
        return make_estimator(Counting(nn.Linear(4, 1), nn.Sigmoid()), params, batch_size=64)

    search(backend, prepared, build, {"lr": hp_choice([0.1, 0.01])}, 1, verbose=1)
    assert "the winner: on 50 validation rows" in capsys.readouterr().out
    assert len(log.read_text()) == 2 * 50


def test_labels_that_are_no_tensors_fail_no_trial_for_its_kept_predictions(backend, prepared):
    def collate(columns):
        return columns["features"], ["yes" if label else "no" for label in columns["label"]]

    def step(model, x, words):
        outputs, y = model(x), torch.tensor([float(word == "yes") for word in words])
        return nn.functional.binary_cross_entropy(outputs[:, 0], y), outputs

    options = {"loss": None, "metrics": None, "step_fn": step, "collate_fn": collate}
    assert search(backend, prepared, lambda p: stateful(p, **options), epochs=1).best_score > 0


def test_compare_pairs_the_rows_that_a_collate_fn_sorts(backend, prepared):
    def collate(columns):
        order = columns["features"][:, 0].argsort()
        return columns["features"][order], columns["label"].float()[order].reshape(-1, 1)

    def build(params):
        options = {"batch_size": params["size"], "collate_fn": collate}
        torch.manual_seed(0)
        return make_estimator(Net(nn.Linear(4, 1), nn.Sigmoid()), {"lr": 0.0}, **options)

    gap = search(backend, prepared, build, {"size": hp_choice([8, 32])}, 1).compare(0, 1)
    assert (gap.low, gap.high) == pytest.approx((0, 0), abs=1e-6)


def test_a_step_fns_loss_has_a_value_and_no_interval(backend, prepared):
    def step(model, x, y):
        outputs = model(x)
        return nn.functional.binary_cross_entropy(outputs[:, 0], y.float().flatten()), outputs

    options = {"loss": None, "metrics": None, "step_fn": step}
    auc = Scorer(roc_auc_score, "max")
    result = search(backend, prepared, lambda p: stateful(p, **options), evaluation_metric=auc)
    found = result.evaluate(pd.concat(partitions(prepared.val_path))).set_index("metric")
    expected = [result.get_history()["val_loss"][-1], result.best_score]
    assert found["value"].tolist() == pytest.approx(expected, 1e-5)
    assert found["low"].isna().tolist() == [True, False]


@pytest.mark.parametrize("metric", ["falling", Scorer(lambda y, p: 0.5, "max", "flat")])
def test_a_plateau_hears_a_scorer_or_a_logged_metric(backend, prepared, metric):
    def build(params):
        model = plain.network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)

        def log(model, epoch, logs):
            logs.update(falling=1 / (1 + epoch), lr=optimizer.param_groups[0]["lr"])

        return make_estimator(
            model, params, optimizer=optimizer, lr_scheduler=plateau, on_epoch_end=log
        )

    result = search(backend, prepared, build, epochs=3, evaluation_metric=metric, mode="max")
    assert result.get_history()["lr"][-1] == (0.05 if metric == "falling" else 0.025)


def test_the_folds_state_dict_fits_their_average(backend, store):
    table = make_table(180)
    result = search(backend, store, stateful, epochs=1, data=table, validation=KFold(2), name="s")
    model = result.torch()
    model.load_state_dict(load_result(store, "s").state_dict())
    loss = log_loss(table["label"], plain.predict(model, features(table)))
    assert result.evaluate(table)["value"][0] == pytest.approx(loss, 1e-4)


@pytest.mark.parametrize(
    ("loss", "units", "weighted"),
    [
        (nn.CrossEntropyLoss(), 3, False),
        (nn.CrossEntropyLoss(torch.tensor([1.0, 3, 0.5]), ignore_index=1), 3, True),
        (nn.BCEWithLogitsLoss(), 1, True),
        (nn.BCELoss(), 1, False),
        (nn.functional.huber_loss, 1, False),
        (nn.MSELoss(reduction="sum"), 1, False),
    ],
)
def test_a_resample_measured_from_its_rows_terms_is_what_the_loss_gives(
    backend, store, loss, units, weighted
):
    classifies = "MSE" not in str(loss) and "huber" not in str(loss)

    def build(params):
        options = {"loss": loss, "metrics": ["accuracy"] if classifies else None}
        options["sample_weight_column"] = "weight" if weighted else None
        return make_estimator(Net(nn.Linear(4, units), nn.Sigmoid()), params, **options)

    table = make_table().assign(weight=np.linspace(0, 2, 200))
    backend.prepare_data(store, table, 0.25)
    artifact = get_artifact(search(backend, store, build, epochs=1).get_best_model())
    sample = Sampler(artifact, lambda view: [pa.Table.from_pandas(table)]).predict(True)
    rows = np.random.default_rng(0).integers(200, size=90)
    terms = sample.evaluator.split_by_row(sample.predicted)
    found = {name: each.measure(rows) for name, each in terms.items()}
    assert found == pytest.approx(sample.evaluator.measure(sample.predicted.take(rows)), 1e-5)


def test_a_scorers_predict_gets_a_data_sets_items(backend, store):
    def build(params):
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), params["lr"])
        loss = nn.CrossEntropyLoss()
        return Estimator(model=model, optimizer=optimizer, loss=loss, metrics=["accuracy"])

    def classify(model, rows):
        return model(torch.stack(rows["features"])).argmax(1)

    x = torch.randn(80, 2, generator=torch.Generator().manual_seed(0))
    items = torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())
    hits = Scorer(lambda labels, classes: np.mean(labels == classes), "max", "hits", classify)
    space = {"lr": hp_choice([1.0, 0.0])}
    result = search(backend, store, build, space, data=items, evaluation_metric=hits)
    good, bad = result.trials
    assert good.history["val_hits"] == pytest.approx(good.history["val_accuracy"])
    assert result.compare(0, 1).difference == pytest.approx(good.score - bad.score)
    values = result.evaluate(items).set_index("metric")["value"]
    assert values["hits"] == pytest.approx(values["accuracy"])


def test_rows_with_more_tags_than_any_in_training_are_scored_whole(backend, store):
    def build(params):
        model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3))
        return make_estimator(model, params, loss=nn.CrossEntropyLoss(), metrics=None)

    words, tags = [[1, 2, 3, 4], [5, 6]], [[0, 1, 2, 0], [1, 2]]
    table = pd.DataFrame({"features": words * 8, "label": tags * 8})
    result = search(backend, store, build, None, 1, table)
    long = pd.DataFrame({"features": [[1, 2] * 10, [3]], "label": [[0, 1] * 10, [2]]})
    ids, labels = (torch.tensor([*long[name][0], *long[name][1]]) for name in long)
    loss = nn.functional.cross_entropy(result.torch()(ids), labels).item()
    assert result.evaluate(long).value[0] == pytest.approx(loss, rel=1e-5)
