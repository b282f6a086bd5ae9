"""The kinds of column that people have, from a table to a model and back."""

import io

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from PIL import Image

from cerebro.data.loading import loader
from cerebro.data.loading.loader import DataLoader
from cerebro.data.tensors.view import View
from cerebro.errors import ConfigError, DataError
from cerebro.events import Hop, Settings
from cerebro.keras import Estimator
from cerebro.keras.binding import bind
from cerebro.keras.building import compile_model
from cerebro.keras.weighting import class_weighting
from cerebro.space.tree import Space
from cerebro.training.replay import replay
from cerebro.training.spec import SearchSpec
from cerebro.tune import hp_choice, load_result
from cerebro.usercode.code import UserCode
from tests.models import features, make_table, search, tiny
from tests.reference import (
    arrays,
    assert_same_weights,
    compiled,
    fit_per_partition,
    needs_tensorflow,
    partitions,
)
from tests.tables import layout_of, put_both

pytestmark = pytest.mark.slow

SPARSE, ONE_HOT, BINARY = (
    f"{k}_crossentropy" for k in ("sparse_categorical", "categorical", "binary")
)


def converted(store, x, y, shape=(1,), dtype=None, units=1, loss="mse", **options):
    """The signature, and the arrays that a model with such an input and output is trained on."""
    table = pa.table({"features": x, "label": y})
    put_both(store, table)
    layout, inputs = layout_of(store), keras.Input(shape, dtype=dtype)
    sizes = (None, *np.atleast_1d(units).tolist())
    outputs = keras.layers.Lambda(lambda x: x, output_shape=lambda _: sizes)(inputs)
    estimator = Estimator(model=keras.Model(inputs, outputs), optimizer="sgd", loss=loss, **options)
    signature = bind(compile_model(estimator), layout)
    view = View(signature.wires, signature.columns, estimator.row_filter)
    return signature, [a.tolist() for a in view.convert(table, view.filter_names(table.schema))[0]]


@pytest.mark.filterwarnings("ignore:The labels", "ignore:No feature has rows")
@pytest.mark.parametrize(
    ("y", "units", "loss", "expected"),
    [
        (["b", "a", "c"], 3, SPARSE, [1, 0, 2]),
        ([b"b", b"a", b"b"], 1, BINARY, [[1], [0], [1]]),
        (["b", "a", "b"], 2, ONE_HOT, [[0, 1], [1, 0], [0, 1]]),
        ([2.0, 0.0, 2.0], 3, ONE_HOT, [[0, 0, 1], [1, 0, 0], [0, 0, 1]]),
        ([True, False, True], 2, ONE_HOT, [[0, 1], [1, 0], [0, 1]]),
        ([8, 3, 5], 3, SPARSE, [2, 0, 1]),
        ([8, 3, 5], 9, SPARSE, [8, 3, 5]),
        ([-1, 1, 1], 1, BINARY, [[0], [1], [1]]),
        ([[1], [1, 0], []], (2, 4), SPARSE, [[1, -100], [1, 0], [-100, -100]]),
        ([["b"], ["b", "a"], []], (2, 2), SPARSE, [[1, -100], [1, 0], [-100, -100]]),
    ],
)
def test_labels_become_what_the_loss_takes(store, y, units, loss, expected):
    assert converted(store, [1, 2, 3], y, units=units, loss=loss)[1][1] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": ["a", "b", "c"], "loss": BINARY}, r'3 classes .*"a", "b", "c".* has 2'),
        ({"y": ["a", "b", "c"], "loss": SPARSE, "units": 4}, "3 classes .* has 4"),
        ({"y": ["1", "2", "n/k"]}, "text, such as 'n/k'"),
        ({"y": [0, 1, 7], "loss": ONE_HOT, "units": 4}, "from 0 to 7, .* from 0 to 3"),
        ({"y": [[1], [0, 1], [1]], "loss": BINARY, "units": 2}, "rows of different lengths"),
        ({"x": ["1", "2,5", "3"]}, "holds text, such as '2,5', but it would feed"),
        ({"dtype": "string"}, 'takes string, which cannot hold column "features"'),
        ({"x": [[[1]], [[1], [2]], []], "shape": (4, 2)}, r"takes rows of shape \(4, 2\)"),
        ({"y": [0, -1, 2], "sample_weight_column": "label"}, "holds -1, but a weight"),
        ({"feature_columns": ["lable"]}, 'no column "lable". Did you mean "label"'),
        (
            {"y": [0, 2, 9], "loss": BINARY, "row_filter": pc.field("features") < 3},
            "values from 0 to 2, but the model takes float32 from 0 to 1",
        ),
    ],
)
def test_what_does_not_fit_is_refused_with_the_column(store, options, message):
    with pytest.raises(DataError, match=message):
        converted(store, **{"x": [1, 2, 3], "y": [0, 1, 1], **options})


def test_only_the_rows_that_a_filter_keeps_need_fit(store):
    options = {"dtype": "int32", "loss": BINARY, "row_filter": pc.field("label") < 2}
    assert converted(store, [1, 2, 0.5, None], [0, 1, 2, 3], **options)[1] == [
        [[1], [2]],
        [[0], [1]],
    ]


def test_ragged_rows_are_padded_to_the_inputs_length(store):
    def inputs(shape, **options):
        return converted(store, [[1], [2, 3, 4]], [0, 1], shape, "int32", **options)[1][0]

    assert inputs((4,)) == [[1, 0, 0, 0], [2, 3, 4, 0]]
    assert inputs((None, 1)) == [[[1], [0], [0]], [[2], [3], [4]]]
    assert inputs((2,), truncate=True) == [[1, 0], [2, 3]]
    with pytest.raises(DataError, match='"features" has rows of up to 3 items'):
        inputs((2,))


def test_class_weights_go_by_the_labels_own_values(store):
    signature, _ = converted(store, [1, 2], ["spam", "ham"], units=2, loss=ONE_HOT)
    batch = keras.ops.zeros(2), keras.ops.eye(2), keras.ops.array([2.0, 10.0])
    assert np.asarray(class_weighting({"spam": 3}, signature)(batch)[2]).tolist() == [2, 30]
    with pytest.raises(ConfigError, match='names 1, but the classes are "ham", "spam"'):
        class_weighting({1: 3}, signature)


@needs_tensorflow
def test_text_ragged_and_missing_values_train_and_predict_alike(backend, store):
    import tensorflow as tf

    def build(params, summary):
        inputs = {name: keras.Input((1,), dtype="string", name=name) for name in ("note", "town")}
        inputs |= {"size": keras.Input((1,), name="size")}
        inputs |= {"codes": keras.Input((4,), dtype="int32", name="codes")}
        size, layers = summary["size"], keras.layers
        words, towns = summary["note"].words, summary["town"].vocabulary
        parts = [
            layers.TextVectorization(vocabulary=words, output_mode="multi_hot")(inputs["note"]),
            layers.StringLookup(vocabulary=towns, output_mode="multi_hot")(inputs["town"]),
            layers.Normalization(mean=size.mean, variance=size.variance)(inputs["size"]),
            layers.Flatten()(layers.Embedding(3, 1)(inputs["codes"])),
        ]
        joined = layers.Concatenate()([layers.Flatten()(part) for part in parts])
        output = layers.Dense(len(summary.labels.classes), "softmax")(joined)
        return tiny({"lr": 0.5}, model=keras.Model(inputs, output), loss=ONE_HOT)

    table = pd.DataFrame(
        {
            "note": ["It barks!", "it purrs", "Sings, naïvely"] * 40,
            "town": ["Oslo", None, "Sète", "Oslo"] * 30,
            "size": [np.nan, *np.linspace(1e4, 2e4, 119)],
            "codes": [[1], [2, 1], [], [1, 1, 2], [2]] * 24,
            "label": ["dog", "cat", "bird"] * 40,
        }
    )
    options = {"feature_columns": list(table)[:4], "missing": {"town": "?", "size": "drop"}}
    search(backend, store, build, data=table, epochs=3, name="s", **options)
    result = load_result(store, "s")
    predicted = result.transform(table.drop(columns="label"))
    assert predicted["label__class"][1:].tolist() == table["label"][1:].tolist()
    assert predicted[["label__class", "label__output"]].iloc[0].isna().all()
    row = {"note": [["it purrs"]], "town": [["?"]], "size": [[1e4]], "codes": [[2, 1, 0, 0]]}
    expected = result.keras()({name: tf.constant(value) for name, value in row.items()})
    np.testing.assert_allclose(predicted["label__output"][1], expected[0], rtol=1e-5)
    for change, message in [
        ({"town": 3}, "holds int64, but the model was trained on str"),
        ({"codes": [[0.5]] * 120}, "fractions from 0 to 0.5, but the model takes int32"),
    ]:
        with pytest.raises(DataError, match=message):
            result.transform(table.assign(**change))


@needs_tensorflow
def test_encoded_images_are_decoded_by_a_transformation_fn(backend, store):
    import tensorflow as tf

    def encoded(shade):
        stream = io.BytesIO()
        Image.new("L", (2, 2), shade).save(stream, "png")
        return stream.getvalue()

    def build(params):
        def decode(image, label):
            return tf.cast(tf.reshape(tf.io.decode_png(image), [4]), "float32") / 128 - 1, label

        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "softmax")])
        return tiny(
            {"lr": 1.0}, model=model, loss=ONE_HOT, transformation_fn=lambda d: d.map(decode)
        )

    table = pa.table(
        {"features": [encoded(20), encoded(230)] * 30, "label": ["dark", "light"] * 30}
    )
    predicted = search(backend, store, build, data=table).transform(table)
    assert predicted["label__class"] == table["label"]


def test_trials_choose_their_own_columns_and_rows(backend, store, capsys):
    def build(params):
        names, keep = params["data"]
        model = tiny({}).model if "features" in names else None
        if model is None:
            keras.utils.set_random_seed(1)
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, "sigmoid")])
        return tiny({}, model=model, feature_columns=names, label_columns="y", row_filter=keep)

    table = make_table().rename(columns={"label": "y"}).assign(n=range(200), z=0.5)
    for folder, rows in ((store.train_path, table[:150]), (store.val_path, table[150:])):
        store.write(f"{folder}/0.parquet", rows.to_parquet())
    late = pc.field("n") >= 90  # all of the first partition goes
    options = [
        (["features"], None),
        (["z"], pc.field("n") >= 0),
        (["features"], late & (pc.field("n") < 160)),
    ]
    space = {"data": hp_choice([*options, (["z"], pc.field("n") < 9)])}
    result = search(backend, store, build, space, verbose=1)

    whole, narrow, some, none = result.trials
    assert [trial.val_rows for trial in result.trials] == [50, 50, 10, None]
    assert whole.row_set == narrow.row_set != some.row_set
    assert not result.comparable
    assert f"on 10 rows, set {some.row_set[:4]}: trial 2" in capsys.readouterr().out
    better = min(whole, narrow, key=lambda trial: trial.score)
    assert result.best_trials == {whole.row_set: better, some.row_set: some}
    with pytest.raises(ConfigError, match=r"different rows.*trial 2 on 10 rows.*best_trials"):
        result.transform(table)
    assert "val_rows" in result.to_pandas()
    assert none.error == "row_filter (n < 9) left no validation rows."
    model = compiled(tiny, {}).model
    for _ in range(2):
        model.fit(
            features(table[90:150]), table["y"][90:150], batch_size=16, shuffle=False, verbose=0
        )
    assert_same_weights(some.keras(), model)
    assert "y__class" in result.get_all_models()[1].transform(table[["z"]])


def test_sample_and_class_weights_train_as_in_keras(backend, store):
    def build(params):
        weights = {"sample_weight_column": "w"} if params["by_row"] else {"class_weight": {1: 3.0}}
        return tiny(params, **weights)

    backend.prepare_data(store, make_table().assign(w=np.linspace(0, 2, 200)), 0.25)
    val = pd.concat(partitions(store.val_path))
    for trial in search(backend, store, build, {"by_row": hp_choice([True, False])}).trials:
        model, by_row = compiled(tiny, {}).model, trial.params["by_row"]
        for table in (partitions(store.train_path)[n] for epoch in trial.visits for n in epoch):
            weights = (
                {"sample_weight": table["w"].to_numpy()} if by_row else {"class_weight": {1: 3.0}}
            )
            model.fit(*arrays(table), batch_size=16, shuffle=False, verbose=0, **weights)
        assert_same_weights(trial.keras(), model)
        loss = model.evaluate(
            *arrays(val), sample_weight=val["w"].to_numpy() if by_row else None, verbose=0
        )
        assert trial.score == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(
    "function",
    [None, pytest.param(lambda rows: rows.map(lambda x, y: (x, y)), marks=needs_tensorflow)],
)
def test_a_partition_of_many_windows_trains_as_one(prepared, monkeypatch, function):
    class Visits:
        params, visits = {}, [[1, 0]]

    def train():
        code = UserCode(lambda params: tiny(params, transformation_fn=function), Space({}))
        hops = [Hop("", 0, "begin", 0, 0, {}), Hop("", 0, "train", 0, 1, {}, first=True)]
        spec = SearchSpec(code.copy, Settings(shuffle=False), layout, 1)
        return replay(spec, prepared, [[*hops, Hop("", 0, "train", 0, 0, {}, last=True)]])

    def broken(*_):
        raise DataError("the second window is damaged")
        yield

    layout = layout_of(prepared)
    monkeypatch.setattr(loader, "WINDOW_BYTES", 700)
    assert_same_weights(train(), fit_per_partition(tiny, Visits, prepared))
    monkeypatch.setattr(DataLoader, "windows", broken)
    with pytest.raises(DataError, match="is damaged"):
        train()


@pytest.mark.filterwarnings("ignore:The labels")
@pytest.mark.parametrize("y", [["c", "b", "a"], [8, 5, 3]])
def test_a_filter_on_the_label_narrows_its_classes(store, y):
    keep = pc.field("label") != y[1]
    signature, (_, labels) = converted(store, [1, 2, 3], y, loss=BINARY, row_filter=keep)
    assert (signature.outputs[0].classes, labels) == ((y[2], y[0]), [[1], [0]])


def test_an_input_of_open_length_has_no_row_cut_or_padded_for_its_neighbours(store):
    signature, _ = converted(store, [[1], [2, 3]], [0, 1], (None,))
    view, table = (
        View(signature.input_wires, signature.columns),
        pa.table({"features": [[1] * 4, [2], [3] * 3]}),
    )
    found = [
        (rows.tolist(), each.convert(table.take(rows), [])[0][0].tolist())
        for each, rows in view.by_length(table)
    ]
    assert found == [([1], [[2, 0]]), ([2], [[3] * 3]), ([0], [[1] * 4])]


def test_features_and_labels_that_float32_cannot_tell_apart_are_refused(store):
    close = [1.7e9, 1.7e9 + 59]
    for columns in ((close, [0, 1]), ([0, 1], close)):
        with pytest.raises(DataError, match="from 1700000000 to 1700000059, and float32"):
            converted(store, *columns)
