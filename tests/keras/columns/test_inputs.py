"""Ids, images, dates and dicts of columns, on their way into a Keras model."""

import json
from contextlib import nullcontext
from functools import partial

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from keras import layers, ops

from cerebro.data.tensors.view import View
from cerebro.errors import CerebroError, ConfigError, DataError
from cerebro.keras import Estimator
from cerebro.keras.binding import bind
from cerebro.keras.building import compile_model
from tests.keras.checking import begun
from tests.models import search
from tests.reference import needs_tensorflow
from tests.samples import pictures
from tests.tables import layout_of, put_both

IDS = [20_000_000, 20_000_001, 20_009_000]
TABLE = pa.table({"id": IDS, "small": [0, 1, 2], "x": [0.5, 1, 2], "label": [0.0, 1, 0]})


def make_estimator(model, **options):
    return Estimator(**{"model": model, "optimizer": "sgd", "loss": "mse", **options})


def checked_model(store, model, features, table=TABLE, labels=("label",), **options):
    """The trial's model, after the checks that come before its first hook."""
    put_both(store, table)
    return begun(store, make_estimator(model, **options), features, labels)


def input_wires(store, model, features, table=TABLE, **options):
    put_both(store, table)
    layout = layout_of(store, features)
    return bind(compile_model(make_estimator(model, **options)), layout).input_wires


def functional(width, function, dtype=None):
    x = keras.Input((width,), dtype=dtype)
    return keras.Model(x, layers.Dense(1)(layers.Flatten()(function(x))))


def hashed(x):
    return layers.Embedding(9, 2)(ops.cast(x, "int32") % 9)


class Subclass(keras.Model):
    def __init__(self, function):
        super().__init__()
        self.function, self.last = function, layers.Dense(1)

    def call(self, x):
        return self.last(self.function(x))


@pytest.mark.filterwarnings("ignore:Column")
@pytest.mark.parametrize(
    ("features", "function"),
    [
        (("id",), lambda x: layers.Embedding(20_009_001, 1, "zeros")(x)),
        (("x", "id"), lambda x: hashed(x[:, 1:])),
        pytest.param(
            ("id",), lambda x: layers.IntegerLookup(vocabulary=IDS)(x), marks=needs_tensorflow
        ),
    ],
)
def test_ids_that_float32_would_merge_are_refused(store, features, function):
    with pytest.raises(DataError, match=r'"id" holds ids from 20000000 to 20009000, .* as float32'):
        checked_model(store, functional(len(features), function), features)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x,
        lambda x: hashed(x[:, :1]),  # of the small ones
        lambda x: hashed(layers.Discretization([0.0, 1e6])(x)),
    ],
)
def test_large_whole_numbers_that_are_no_ids_draw_a_warning(store, function):
    with pytest.warns(UserWarning, match="float32 rounds whole numbers beyond 16,777,216"):
        checked_model(store, functional(2, function), ("small", "id"))


@pytest.mark.parametrize("features", [("small",), ("x", "small")])
@pytest.mark.parametrize("looks_up", [False, True])
def test_larger_integers_than_in_training_are_refused_only_by_a_lookup(store, features, looks_up):
    last = keras.layers.Hashing(9) if looks_up else lambda x: x
    wires = input_wires(store, functional(len(features), last), features)
    view = View(wires, layout_of(store, features).columns)
    with pytest.raises(DataError, match='"small" has integers') if looks_up else nullcontext():
        assert view.convert(pa.table({"small": IDS, "x": [0.5] * len(IDS)}), [])[0][0].max() > 2**24


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("model", "column", "dtype"),
    [
        (lambda: functional(1, hashed, "int64"), "id", "int64"),
        (lambda: Subclass(lambda x: x), "id", "int64"),
        (lambda: Subclass(lambda x: x), "small", "int64"),
        (lambda: Subclass(lambda x: ops.take(ops.ones(3), x)), "small", "int64"),
        (lambda: Subclass(lambda x: ops.cast(x, "float32") + ops.ones_like(x) / 2), "x", "float32"),
    ],
)
def test_integers_stay_integers_where_the_model_declares_no_type(store, model, column, dtype):
    assert input_wires(store, model(), (column,))[0].dtype == dtype


@needs_tensorflow
def test_a_subclass_that_needs_floats_is_told_what_it_gets(store):
    with pytest.raises(Exception, match=r'gets rows of "small" as int64 .* keras\.ops\.cast'):
        input_wires(store, Subclass(lambda x: x * 0.5), ("small",))


def test_a_subclass_gets_floats_if_a_gap_would_be_filled_with_a_fraction(store):
    put_both(store, TABLE)
    layout = layout_of(store, ("small",), missing=0.5)
    signature = bind(compile_model(make_estimator(Subclass(lambda x: x))), layout)
    view = View(signature.input_wires, signature.columns)
    assert view.convert(pa.table({"small": [1, None]}), [])[0][0].tolist() == [[1], [0.5]]


@needs_tensorflow
def test_a_sequential_with_no_input_tells_large_ids_apart(store):
    lookup = layers.IntegerLookup(vocabulary=IDS, output_mode="multi_hot")
    model = keras.Sequential([lookup, layers.Dense(1)])
    input_wires(store, model, ("id",))
    assert len(np.unique(model(np.array(IDS)[:, None]))) == 3


@needs_tensorflow
@pytest.mark.filterwarnings("ignore:Column")
def test_a_function_gets_large_ids_as_integers_and_may_not_have_them_merged(store):
    def dtype_for(function, model=lambda x: x):
        options = {"transformation_fn": lambda rows: rows.map(lambda x, y: (function(x), y))}
        trial = checked_model(store, functional(1, model), ("id",), **options)
        return trial.signature.wires[0].dtype

    assert dtype_for(lambda x: ops.cast(x % 9, "float32"), hashed) == "int64"
    assert dtype_for(layers.IntegerLookup(vocabulary=IDS)) == "int64"
    with pytest.raises(DataError, match="would give neighbouring ids one number"):
        dtype_for(lambda x: x, hashed)


def classifier(params, **options):
    keras.utils.set_random_seed(1)
    parts = [layers.Rescaling(1 / 255), layers.GlobalAveragePooling2D(), layers.Dense(2, "softmax")]
    model = keras.Sequential([keras.Input((6, 5, 3)), *parts])
    loss = "sparse_categorical_crossentropy"
    return make_estimator(model, optimizer=keras.optimizers.SGD(2.0), loss=loss, **options)


@pytest.mark.slow
def test_images_need_no_function_and_a_damaged_one_is_named(backend, store, tmp_path):
    table, options = pictures(), {"feature_columns": "image"}
    result = search(backend, store, classifier, data=table, **options)
    assert result.transform(table)["label__class"].tolist() == table["label"].tolist()
    with pytest.raises(ConfigError, match='Pillow decodes the images in "image"'):
        result.export(tmp_path / "export")
    table.loc[7, "image"] = table["image"][7][:30]
    train = partial(search, backend, store, classifier, None, 1, **options)
    for use in (train, result.transform, result.evaluate):
        with pytest.raises(CerebroError, match=r'The file 7\.x, in column "image", cannot be read'):
            use(table)


@needs_tensorflow
def test_a_function_gets_the_files_undecoded(store):
    import tensorflow as tf

    def decodes(function):
        options = {"transformation_fn": lambda rows: rows.map(lambda x, y: (function(x), y))}
        model = classifier({}).model
        options["loss"] = "sparse_categorical_crossentropy"
        return input_wires(store, model, ("image",), pictures(), **options)[0].image is not None

    assert not decodes(lambda file: tf.image.resize(tf.io.decode_png(file, 3), (6, 5)))
    with pytest.raises(TypeError, match="Image files are decoded only for"):
        decodes(lambda pixels: pixels / 255)


@needs_tensorflow
def test_a_sequential_with_no_input_is_asked_for_its_images_size(store):
    model = keras.Sequential([layers.Resizing(4, 4), layers.Flatten(), layers.Dense(1)])
    with pytest.raises(ConfigError, match="To have images decoded, state their size"):
        input_wires(store, model, ("image",), pictures().assign(label=0.0))
    words = layers.TextVectorization(vocabulary=["a"], output_mode="count")
    table = pa.table({"text": [b"a", b"b"], "label": [0.0, 1]})
    assert input_wires(store, keras.Sequential([words, layers.Dense(1)]), ("text",), table)


@pytest.mark.parametrize(("loss", "white"), [("mse", 255), ("binary_crossentropy", 1)])
def test_an_autoencoders_labels_are_images_in_the_range_of_its_loss(store, loss, white):
    put_both(store, pictures())
    model = keras.Sequential([keras.Input((2, 2, 3)), layers.Dense(3, "sigmoid")])
    layout = layout_of(store, ("image",), ("image",))
    signature = bind(compile_model(make_estimator(model, loss=loss)), layout)
    x, y = View(signature.wires, signature.columns).convert(pa.table(pictures()[:1]), [])[0]
    assert (x[0, 0, 0].tolist(), y[0, 0, 0].tolist()) == ([255, 0, 0], [white, 0, 0])


@pytest.mark.slow
@needs_tensorflow
def test_a_feature_space_gets_a_dict_of_columns_with_dates_as_days(backend, store, tmp_path):
    import tensorflow as tf

    def build(params):
        kinds = {
            "town": "string_categorical",
            "id": "integer_categorical",
            "day": "float_normalized",
        }
        space = keras.utils.FeatureSpace(kinds)
        known = {"town": ["a", "b"], "id": IDS[:2], "day": [19_723.0, 19_763.0]}
        space.adapt(tf.data.Dataset.from_tensor_slices(known))
        model = keras.Sequential([keras.Input((7,)), layers.Dense(1)])
        return make_estimator(
            model,
            optimizer=keras.optimizers.SGD(0.2),
            batch_size=4,
            transformation_fn=lambda rows: rows.map(lambda x, y: (space(x), y)),
        )

    n = np.arange(40)
    table = pd.DataFrame({"town": ["a", "b"] * 20, "id": IDS[0] + n // 2 % 2})
    table["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(n, "D")
    table["label"] = n % 2 + n // 2 % 2 * 2 + n / 40
    options = {"feature_columns": list(table)[:3], "shuffle": True}
    result = search(backend, store, build, epochs=5, data=table, **options)
    zoned = table.assign(day=table["day"].dt.tz_localize("UTC"))
    predicted = result.transform(zoned)["label__output"]
    np.testing.assert_allclose(predicted, table["label"], atol=0.05)
    result.export(tmp_path / "export")
    inputs = json.loads((tmp_path / "export/assets.extra/cerebro.json").read_text())["inputs"]
    assert inputs["day"]["unit"] == "days since 1970-01-01 UTC"
    serve = tf.saved_model.load(str(tmp_path / "export")).signatures["serving_default"]
    served = serve(town=tf.constant(["a"]), id=np.array(IDS[:1]), day=np.array([19_723.0]))
    assert served["label__output"].numpy()[0] == pytest.approx(predicted[0], abs=1e-5)


@needs_tensorflow
def test_a_function_gets_a_dict_of_columns_in_their_own_types_if_it_is_given_one(store):
    def row(x, y):
        return ops.stack([ops.cast(x["small"], "float32"), x["x"]]), y

    def wires_for(features):
        model = functional(2, lambda x: x)
        return input_wires(store, model, features, transformation_fn=lambda rows: rows.map(row))

    wires = wires_for({"small": ("small",), "x": ("x",)})
    assert [(w.dtype, w.shape) for w in wires] == [("int64", ()), ("float32", ())]
    with pytest.raises(TypeError, match=r'pass feature_columns=\{"small": \["small"\], "x"'):
        wires_for(("small", "x"))


class Adversarial(keras.Model):
    def __init__(self):
        super().__init__()
        self.part = keras.Sequential([keras.Input((1,)), layers.Dense(1)])

    def train_step(self, data):
        return {"loss": ops.mean(self.part(data))}


class Variational(Adversarial):
    def call(self, x):
        return self.part(x)


@pytest.mark.parametrize(
    ("model", "loss", "message"),
    [
        pytest.param(
            Adversarial, None, "no test_step, .*it has no call method", marks=needs_tensorflow
        ),
        pytest.param(
            Variational, None, r"no test_step, .*no compiled loss", marks=needs_tensorflow
        ),
        pytest.param(
            Variational, "mse", "its own train_step but no test_step", marks=needs_tensorflow
        ),
        (lambda: functional(1, lambda x: x), "mse", r"autoencoder.* label_columns=\['x'\]"),
    ],
)
def test_a_model_that_cannot_be_scored_without_labels_says_why(store, model, loss, message):
    with pytest.raises(ConfigError, match=message):
        checked_model(store, model(), ("x",), labels=(), loss=loss)
