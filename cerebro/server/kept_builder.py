"""The builder that a submitted search began with, stored beside its journal."""

import pickle
from dataclasses import asdict

from cerebro.keras.blueprint import PackedCode
from cerebro.keras.engines.choice import adopt, chosen_backend
from cerebro.keras.session import Session
from cerebro.storage.formats import require_format
from cerebro.storage.search_folder import SearchFolder

FILE = "builder.pickle"
FORMAT = 1


def keep(folder: SearchFolder, code: PackedCode) -> None:
    fields = {"backend": chosen_backend(), "session": asdict(code.session), "content": code.content}
    folder.write(FILE, pickle.dumps({"format": FORMAT, **fields}))


def take_up(folder: SearchFolder) -> PackedCode:
    """Also makes the Keras backend that it was kept with this process's."""
    fields = pickle.loads(folder.read(FILE))
    require_format(folder.path(FILE), fields["format"], FORMAT)
    adopt(fields["backend"])
    return PackedCode(fields["content"], Session(**fields["session"]))
