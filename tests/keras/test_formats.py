"""What a later release needs of stored files: their version, and the names in their pickles."""

import io
import pickle

import keras
import pytest

from cerebro.data.summary import Summary
from cerebro.errors import StoreError
from cerebro.keras.building import compile_model
from cerebro.keras.hooks.edits import Edits
from cerebro.keras.session import Session
from cerebro.keras.stored.internals import KerasPickler
from cerebro.models.card import ModelCard
from cerebro.models.signature import Signature
from cerebro.training.sidecar import Progress, Sidecar
from tests.models import tiny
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
    with pytest.raises(
        StoreError, match=r"card\.json has format 4, and this release reads format 3"
    ):
        ModelCard.loads(CARD.dumps().replace(b'"format":3', b'"format":4,"new":0'))
    with pytest.raises(
        StoreError, match="checkpoint has format 4, and this release reads format 3"
    ):
        Sidecar.loads(pickle.dumps({"format": 4}))


def test_a_checkpoint_names_one_function_whose_moves_must_be_recorded():
    estimator = compile_model(tiny({}))
    edits = Edits(estimator, [])
    with edits.watching():
        estimator.model.compile(keras.optimizers.SGD(), "mse")
    content, _ = pickle.loads(edits.log[0])[1]
    assert cerebros_names_in(SIDECAR.dumps()) == set()
    assert cerebros_names_in(content.partition(b"\n")[2]) == {"keras.hooks.state._from_config"}


def test_a_standalone_model_names_what_must_be_recorded_if_it_moves():
    summary, lookup = Summary(layout_of(1, 1)), keras.layers.StringLookup(vocabulary=["a"])
    pickled = KerasPickler(CARD.signature).pack((summary, lookup, Session.current()))
    assert cerebros_names_in(pickle.loads(pickled)[-1]) == {
        *("keras.session.Session", "keras.stored.internals.load_table", "data.summary.Summary"),
        *("layout.Layout", "layout.Split", "layout.Piece", "layout.SplitColumns"),
    }
