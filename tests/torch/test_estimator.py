"""Columns, metrics, callbacks and mistakes, as PyTorch's users meet them."""

import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
import torchmetrics
from torch import nn
from torch.optim import lr_scheduler

from cerebro.backend import LocalBackend, SparkBackend
from cerebro.errors import ConfigError, DataError
from cerebro.torch import Callback, DataParallel, EarlyStopping
from cerebro.tune import hp_choice, load_result
from cerebro.usercode.digest import Digest
from tests.linear import assert_same_weights
from tests.models import features, make_table, search
from tests.tables import arrays, partitions, put
from tests.torch import plain
from tests.torch.plain import Net, make_estimator, network, stateful


def validation(store):
    return arrays(pd.concat(partitions(store.val_path)))


def test_auroc_is_that_of_all_validation_rows(backend, prepared):
    def build(params):
        return stateful(params, metrics={"auroc": torchmetrics.AUROC("binary")})

    result, (x, y) = (
        search(backend, prepared, build, evaluation_metric="auroc"),
        validation(prepared),
    )
    predicted = torch.tensor(plain.predict(result.torch(), x))[:, 0]
    assert result.best_trial.score == torchmetrics.AUROC("binary")(predicted, torch.tensor(y))
    loss = nn.BCELoss()(predicted, torch.tensor(y).float())
    assert result.get_history()["val_loss"][-1] == pytest.approx(loss.item(), rel=1e-6)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.city, self.last = nn.Embedding(3, 2), nn.Linear(6, 3)

    def forward(self, city, numbers):
        return self.last(torch.cat([self.city(city[:, 0]), numbers], 1))


def test_a_dict_of_columns_is_keywords_and_text_labels_are_classes(backend, store):
    table = make_table(90).assign(town=np.arange(90) % 3, label=["a", "b", "c"] * 30)
    result = search(
        backend,
        store,
        lambda params: make_estimator(TwoInputs(), {"lr": 0.1}, loss=nn.CrossEntropyLoss()),
        epochs=8,
        data=table,
        feature_columns={"numbers": ["features"], "city": ["town"]},
    )
    assert result.transform(table)["label__class"].tolist() == table["label"].tolist()


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = nn.Linear(2, 2)

    def forward(self, letters, total):
        return self.last(torch.stack([letters, total], 1))


def collate(columns):
    letters = torch.tensor([float(text.count("é")) for text in columns["text"]])
    total = torch.tensor([float(len(row)) for row in columns["tokens"]])
    return {"letters": letters - 0.5, "total": total - 2}, columns["label"]


def test_a_collate_fn_gets_text_and_ragged_rows_and_predicts_without_labels(backend, store):
    rows = [("é" * (n % 2), [0] * (1 + n % 3), "yes" if n % 3 else "no") for n in range(90)]
    table = pd.DataFrame(rows, columns=["text", "tokens", "label"])

    def build(params):
        return make_estimator(Bag(), {"lr": 0.3}, loss=nn.CrossEntropyLoss(), collate_fn=collate)

    options = {"feature_columns": ["text", "tokens"], "name": "s"}
    search(backend, store, build, epochs=8, data=table, **options)
    longer = pd.DataFrame({"text": ["", "é", ""], "tokens": [[0], [0, 0], [0] * 9]})
    predicted = load_result(store, "s", build).transform(longer)
    assert predicted["label__class"].tolist() == ["no", "yes", "yes"]


def test_sample_and_class_weights_scale_each_rows_loss(backend, store):
    table = make_table().assign(weight=np.linspace(0, 2, 200))
    LocalBackend(2).prepare_data(store, table, 0.25)

    def judge(params):
        def loss(outputs, labels):
            y, weight = labels[:, :1], labels[:, 1:] * (1 + 2 * labels[:, :1])
            return (nn.BCELoss(reduction="none")(outputs, y) * weight).mean()

        return stateful(params, loss=loss)

    def tensors(rows):
        return plain.tensors(rows)[0], torch.tensor(rows[["label", "weight"]].to_numpy("float32"))

    trial = search(
        backend, store, lambda p: stateful(p, sample_weight_column="weight", class_weight={1: 3})
    ).best_trial
    assert_same_weights(trial.torch(), plain.fit(judge, trial, store, tensors))


def test_a_weighted_cross_entropy_is_over_all_counted_targets(backend, store):
    LocalBackend(2).prepare_data(
        store, make_table().assign(label=np.arange(200) % 3, one=1.0), 0.25
    )
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 2.0]), ignore_index=2)

    def build(params):
        torch.manual_seed(0)
        return make_estimator(nn.Linear(4, 3), {"lr": 0.0}, loss=loss, **params)

    space = {"batch_size": hp_choice([1, 64]), "sample_weight_column": hp_choice([None, "one"])}
    result, (x, y) = search(backend, store, build, space, 1), validation(store)
    logits = plain.predict(result.torch(), x)
    expected = (
        loss(torch.tensor(logits), torch.tensor(y)).item(),
        (logits.argmax(1) == y)[y != 2].mean(),
    )
    for trial in result.trials:
        assert (trial.score, *trial.history["val_accuracy"]) == pytest.approx(expected, rel=1e-5)


class Squeezed(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze()


def test_a_model_that_squeezes_predicts_one_row(backend, prepared):
    result = search(
        backend, prepared, lambda p: make_estimator(Squeezed(4, 1), p, loss=nn.BCEWithLogitsLoss())
    )
    one, both = (result.transform(make_table(2)[:n])["label__output"][0] for n in (1, 2))
    assert one == pytest.approx(both)


@pytest.mark.parametrize("idle", [0, 1])
def test_a_data_parallel_trial_counts_each_row_once_though_a_worker_has_none(backend, store, idle):
    for number in (0, 1):
        rows = pa.Table.from_pandas(make_table(40, number).assign(part=number))
        put(f"{store.train_path}/{number}.parquet", rows)
    put(f"{store.val_path}/0.parquet", pa.Table.from_pandas(make_table(9).assign(part=2)))

    def build(params):
        counts = torchmetrics.StatScores("binary")
        metrics = {
            "once": counts,
            "again": counts,
            "composed": torchmetrics.StatScores("binary") + 0,
        }
        options = {"row_filter": pc.field("part") != idle, "data_parallel": DataParallel("average")}
        return stateful(params, metrics=metrics, **options)

    history = search(backend, store, build).get_history()
    assert [sum(history[f"train_{n}"][-1][:4]) for n in ("once", "again", "composed")] == [40] * 3


def test_early_stopping_and_a_plateau_hear_the_validation_loss(backend, prepared):
    def build(params):
        estimator = make_estimator(Net(nn.Linear(4, 1), nn.Sigmoid()), {"lr": 1e-6})
        optimizer = estimator.optimizer
        return make_estimator(
            estimator.model,
            params,
            optimizer=optimizer,
            lr_scheduler=lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5),
            callbacks=[EarlyStopping(patience=2, min_delta=0.1)],
            on_epoch_end=lambda model, epoch, logs: logs.update(lr=optimizer.param_groups[0]["lr"]),
        )

    history = search(backend, prepared, build, epochs=9).get_history()
    assert history["lr"] == pytest.approx([1e-6, 1e-7, 1e-8])


@pytest.mark.parametrize("mode", ["async", "hogwild", "downpour", "easgd", "gem"])
def test_each_data_parallel_mode_learns(backend, prepared, mode):
    def build(params):
        metrics = {"hits": torchmetrics.Accuracy("binary")}
        parallel = DataParallel(mode, sync_every=1)
        return stateful({"lr": 0.05}, metrics=metrics, data_parallel=parallel)

    history = search(backend, prepared, build, epochs=5).get_history()
    assert history["val_loss"][-1] < history["val_loss"][0]
    assert history["train_hits"][-1] * 150 == pytest.approx(round(history["train_hits"][-1] * 150))


def test_a_state_dict_needs_no_builder_and_a_model_needs_the_right_one(backend, prepared):
    result = search(backend, prepared, stateful, name="s")
    stored, model = load_result(prepared, "s"), network()
    model.load_state_dict(stored.state_dict())
    assert_same_weights(model, result.torch())
    assert not result.torch().training
    with pytest.raises(ConfigError, match="needs its builder"):
        stored.torch()
    with pytest.raises(ConfigError, match=r'not of "keras". Use .torch\(\)'):
        stored.keras()

    def other(params):
        return make_estimator(Net(*list(network())[:-1], nn.Tanh()), params)

    with pytest.raises(ConfigError, match="does not give the outputs"):
        load_result(prepared, "s", other).torch()


def test_loading_a_model_leaves_the_users_generator_alone(backend, prepared):
    result, before = search(backend, prepared, stateful, epochs=1), torch.get_rng_state()
    result.transform(make_table(3))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_modules_weights_count_in_a_fingerprint():
    one, again, other = network(), network(), network()
    other[0].bias.data += 1
    digests = [Digest(model) for model in (one, again, other)]
    assert digests[0].text == digests[1].text != digests[2].text
    assert not digests[0].unseen


def with_scheduler(kind, interval, **options):
    def build(params):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        schedule = {"lr_scheduler": kind(optimizer, **options), "scheduler_interval": interval}
        return make_estimator(model, params, optimizer=optimizer, **schedule)

    return build


class Switch(Callback):
    def on_train_begin(self, logs):
        self.optimizer = torch.optim.SGD(self.model.parameters())


class Unreducible(nn.BCELoss):
    def forward(self, outputs, labels):
        return (outputs - labels).abs().mean()


def broadcasting(outputs, labels):
    return nn.functional.mse_loss(outputs[:, 0], labels)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (
            lambda p: stateful(p, optimizer=torch.optim.SGD(network().parameters())),
            ConfigError,
            "neither the model's nor the loss's",
        ),
        (lambda p: stateful(p, loss="mse"), ConfigError, "such as nn.CrossEntropyLoss"),
        (lambda p: stateful(p, loss=nn.CrossEntropyLoss()), DataError, "has 1 classes"),
        (lambda p: make_estimator(nn.Linear(5, 1), p), DataError, r'"features" as float32 \(4,\)'),
        (lambda p: stateful(p, metrics=["auc"]), ConfigError, "or a torchmetrics object"),
        (lambda p: stateful(p, class_weight={2: 1}), ConfigError, "the classes are 0, 1"),
        (lambda p: stateful(p, callbacks=[Switch()]), ConfigError, "but not replace it"),
        (lambda p: stateful(p, loss=nn.MSELoss()), ConfigError, '"accuracy" needs one of'),
        (lambda p: stateful(p, loss=broadcasting), ConfigError, "the output's shape"),
        (
            lambda p: stateful(p, loss=Unreducible(), class_weight={0: 2}),
            ConfigError,
            "a loss a row",
        ),
        (
            with_scheduler(lr_scheduler.OneCycleLR, "step", max_lr=1, total_steps=19),
            ConfigError,
            "has 19 steps, but this trial takes 20",
        ),
        (
            with_scheduler(lr_scheduler.ReduceLROnPlateau, "epoch", mode="max"),
            ConfigError,
            'needs mode="min"',
        ),
        (
            lambda p: stateful(
                p, metrics=[torchmetrics.PearsonCorrCoef()], data_parallel=DataParallel("average")
            ),
            ConfigError,
            'cannot combine the metric "pearson_corr_coef"',
        ),
    ],
)
def test_mistakes_are_named(backend, prepared, build, error, message):
    with pytest.raises(error, match=message):
        search(backend, prepared, build)


def test_a_search_on_spark_and_its_saved_pipeline(spark, store, tmp_path):
    from pyspark.ml import PipelineModel

    table = make_table(60)
    frame = spark.createDataFrame(
        table.assign(features=[row.tolist() for row in table["features"]])
    )
    result = search(SparkBackend(spark, 2), store, stateful, epochs=1, data=frame)
    expected = plain.predict(result.torch(), features(table))[:, 0]
    PipelineModel([result.to_spark()]).save(str(tmp_path / "pipeline"))
    shutil.rmtree(store.prefix_path)
    predicted = PipelineModel.load(str(tmp_path / "pipeline")).transform(frame).toPandas()
    np.testing.assert_allclose(predicted["label__output"], expected, rtol=1e-5)
