"""What a later release needs of stored files: their version, and the names in their pickles."""

import io
import pickle

import keras
import pytest

from cerebro.data.summary import Summary
from cerebro.errors import StoreError
from cerebro.events import Given
from cerebro.keras.hooks.edits import Edits
from cerebro.keras.hooks.pickling import KerasObjects
from cerebro.models.artifact import Rebuild
from cerebro.models.card import ModelCard
from cerebro.models.signature import Signature
from cerebro.space.tree import Space
from cerebro.training import frameworks
from cerebro.training.sidecar import Progress, Sidecar
from cerebro.tune import hp_choice, hp_uniform
from cerebro.usercode.code import UserCode
from tests.simulation import layout_of

SIDECAR = Sidecar(Progress(batches=3), {"edits": [b"edit"], "flags": ([True], [False])})
CARD = ModelCard(Signature((), 0, None, (), {}, False), 16, ([True], [False]), None, None)


def cerebros_names_in(content):
    names = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Noting(io.BytesIO(content)).load()
    return {name.removeprefix("cerebro.") for name in names if name.startswith("cerebro.")}


def test_a_card_and_a_sidecar_are_read_back_unless_their_format_is_unknown():
    assert (ModelCard.loads(CARD.dumps()), Sidecar.loads(SIDECAR.dumps())) == (CARD, SIDECAR)
    refusal = "has format 2, and this release reads format 1. Upgrade"
    with pytest.raises(StoreError, match=f"card.json {refusal}"):
        ModelCard.loads(CARD.dumps().replace(b'"format":1', b'"format":2,"new":0'))
    with pytest.raises(StoreError, match=f"checkpoint {refusal}"):
        Sidecar.loads(pickle.dumps({"format": 2}))


def test_a_checkpoint_names_one_function_whose_moves_must_be_recorded():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    edits = Edits(model, KerasObjects(model, []))
    with edits.watching():
        model.compile(keras.optimizers.SGD(), "mse")
        model.optimizer = keras.optimizers.Adam()
    assert cerebros_names_in(SIDECAR.dumps()) == set()
    assert list(map(cerebros_names_in, edits.log)) == [{"keras.hooks.pickling._from_config"}, set()]


def test_a_saved_builder_names_classes_whose_moves_must_be_recorded():
    code = UserCode(len, Space({"a": hp_choice([1]), "b": hp_uniform(0, 1)}))
    packed = frameworks.packed(code, ["keras"])
    rebuild = Rebuild(packed, {"a": Given(2)}, 0, Summary(layout_of(1, 1)))
    assert cerebros_names_in(pickle.dumps(rebuild)) == {
        *("models.artifact.Rebuild", "usercode.code.PackedCode", "keras.session.Session"),
        *("events.Given", "data.summary.Summary", "layout.Layout", "layout.Split", "layout.Piece"),
    }
    assert cerebros_names_in(pickle.loads(packed.content)[-1]) == {
        *("usercode.code.UserCode", "keras.session.Registry"),
        *("space.tree.Space", "space.dimensions.Choice", "space.dimensions.Range"),
    }
