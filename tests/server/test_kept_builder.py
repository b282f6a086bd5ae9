import pickle

import pytest

from cerebro.errors import StoreError
from cerebro.keras.backends.choice import chosen_backend
from cerebro.keras.session import Session
from cerebro.server import kept_builder
from cerebro.storage.search_folder import SearchFolder
from cerebro.usercode.code import PackedCode
from tests import faults


def test_a_kept_builder_comes_back_unless_it_is_damaged_or_newer(store, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", chosen_backend())  # so that it is put back afterwards
    folder, code = SearchFolder(store, "s"), PackedCode(b"code", (Session(policy="mixed_float16"),))
    kept_builder.keep(folder, code, {"keras": {"keras_backend": chosen_backend()}})
    assert kept_builder.take_up(folder) == code
    faults.flip(folder.path(kept_builder.FILE))
    with pytest.raises(StoreError, match=r"builder\.pickle is damaged"):
        kept_builder.take_up(folder)
    folder.write(kept_builder.FILE, pickle.dumps({"format": 4}))
    with pytest.raises(StoreError, match=r"builder\.pickle has format 4, and this release reads"):
        kept_builder.take_up(folder)
