"""The builder that a submitted search began with, stored beside its journal."""

import pickle
from dataclasses import asdict

from cerebro.errors import Damaged
from cerebro.keras.blueprint import PackedCode
from cerebro.keras.engines.choice import adopt, chosen_backend
from cerebro.keras.session import Session
from cerebro.storage.checksums import checksum, verified
from cerebro.storage.formats import FORMAT, require_format
from cerebro.storage.search_folder import SearchFolder

FILE = "builder.pickle"


def keep(folder: SearchFolder, code: PackedCode) -> None:
    """The pickle is followed by its checksum, which unpickling passes over."""
    fields = {"backend": chosen_backend(), "session": asdict(code.session), "content": code.content}
    content = pickle.dumps({"format": FORMAT, **fields})
    folder.write(FILE, content + checksum(content).encode())


def take_up(folder: SearchFolder) -> PackedCode:
    """Also makes the Keras backend that it was kept with this process's."""
    path, content = folder.path(FILE), folder.read(FILE)
    if not content.endswith(pickle.STOP):  # as one of format 1 does
        verified(path, content[:-16], content[-16:].decode("latin-1"))
    try:
        fields = pickle.loads(content)
    except (EOFError, pickle.UnpicklingError) as error:
        raise Damaged(f"{path} is damaged: {error}.") from error
    require_format(path, fields["format"], FORMAT)
    adopt(fields["backend"])
    return PackedCode(fields["content"], Session(**fields["session"]))
