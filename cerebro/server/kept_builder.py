"""The builder that a submitted search began with, stored beside its journal."""

import pickle

from cerebro.driver.resuming.fingerprints import PYTHON, python_version
from cerebro.errors import Damaged
from cerebro.scheduling.state import SearchState
from cerebro.storage.checksums import checksum, verified
from cerebro.storage.formats import FORMAT, require_format
from cerebro.storage.migrations import builders, pickles
from cerebro.storage.search_folder import SearchFolder
from cerebro.training import frameworks
from cerebro.training.frameworks import Setup
from cerebro.usercode.code import PackedCode

FILE = "builder.pickle"


def keep(folder: SearchFolder, code: PackedCode, setup: Setup) -> None:
    """Store the builder as a pickle, followed by its checksum, which unpickling passes over."""
    content = pickle.dumps({"format": FORMAT, "setup": setup, "code": code})
    folder.write(FILE, content + checksum(content).encode())


def can_take_up(state: SearchState | None) -> bool:
    """Whether a search has begun, and on this version of Python, whose bytecode its pickle has."""
    return state is not None and state.fingerprint.get(PYTHON) in (None, python_version())


def take_up(folder: SearchFolder) -> PackedCode:
    """The kept builder. This process adopts the environment that it was kept with."""
    path, content = folder.path(FILE), folder.read(FILE)
    if not builders.lacks_checksum(content):
        verified(path, content[:-16], content[-16:].decode("latin-1"))
    try:
        fields = pickles.loads(content)
    except (EOFError, pickle.UnpicklingError) as error:
        raise Damaged(f"{path} is damaged: {error}.") from error
    require_format(path, fields["format"], FORMAT)
    fields = builders.upgrade_kept_builder(fields)
    frameworks.adopt(fields["setup"])
    code: PackedCode = fields["code"]
    return code
