"""One search's folder in a store."""

import re
from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from cerebro.errors import ConfigError
from cerebro.events import Checkpoint, Hop
from cerebro.storage.checksums import verified
from cerebro.storage.journal import Journal
from cerebro.storage.open_store import OpenStore

FROZEN_FOLDER = "frozen"

_NAME = re.compile(r"\w[\w\u0300-\u036f .:=+@-]{0,127}")  # macOS writes accents apart
_RESERVED = "logs"
_COLON = "%3A"  # HDFS refuses a ":", and no name has a "%"
_WRITTEN = re.compile(r"(trials/\d+/\.?\d+-\d+\.(?:safetensors|sidecar|model))(?:\..*partial|/.+)?")


@dataclass(frozen=True)
class SearchFolder:
    """A search's files, its journal and its lock.

    Files in it go by their names relative to it, which is how the journal holds them.
    """

    store: OpenStore
    name: str

    def __post_init__(self) -> None:
        check_name(self.name)

    @property
    def root(self) -> str:
        return f"{self.store.runs_path}/{self._folder_name}"

    def path(self, file: str) -> str:
        return f"{self.root}/{file}"

    @property
    def logs_path(self) -> str:
        return f"{self.store.runs_path}/{_RESERVED}/{self._folder_name}"

    @property
    def _folder_name(self) -> str:
        return self.name.replace(":", _COLON) if _is_on_hdfs(self.store) else self.name

    def journal(self) -> Journal:
        return Journal(self.store, self.path("journal"))

    def lock(self) -> AbstractContextManager[str | None]:
        return self.store.lock(self.path("lock"))

    def is_locked(self) -> bool:
        return self.store.is_locked(self.path("lock"))

    def exists(self, file: str) -> bool:
        return self.store.exists(self.path(file))

    def read(self, file: str, checksum: str | None = None) -> bytes:
        """Raises `Damaged` if the file is missing, or does not have that checksum."""
        return verified(self.path(file), self.store.read(self.path(file)), checksum)

    def write(self, file: str, content: bytes) -> None:
        self.store.write(self.path(file), content)

    def delete(self, file: str) -> None:
        self.store.delete(self.path(file))

    def sweep(self, keep: Collection[str]) -> None:
        """Delete what lost hops left behind. Only names that Cerebro gives are touched."""
        for file in self.store.files(self.path("trials")):
            written = _WRITTEN.fullmatch(f"trials/{file}")
            if written and written[1] not in keep:
                self.delete(written[0] if file.endswith(".partial") else written[1])
        for file in self.store.files(self.path(FROZEN_FOLDER)):
            if file.endswith(".partial"):
                self.delete(f"{FROZEN_FOLDER}/{file}")


def name_checkpoint(hop: Hop) -> Checkpoint:
    """The names of the checkpoint that a hop writes.

    Each attempt writes new files, so a late one cannot harm those in use.
    """
    stem = f"trials/{hop.trial}/{hop.attempt}"
    return Checkpoint(f"{stem}.safetensors", f"{stem}.sidecar")


def follows_earlier_run(hop: Hop) -> bool:
    """Whether another run wrote its checkpoint. An attempt's id starts with its run's number."""
    own = f"trials/{hop.trial}/{hop.attempt.partition('-')[0]}-"
    return hop.checkpoint is not None and not hop.checkpoint.sidecar.startswith(own)


def name_model_folder(hop: Hop) -> str:
    return f"trials/{hop.trial}/{hop.attempt}.model"


def search_names(store: OpenStore) -> list[str]:
    return [name for name in folder_names(store) if SearchFolder(store, name).journal().exists()]


def folder_names(store: OpenStore) -> list[str]:
    """The names that have a folder in the store, whether or not a search has begun there."""
    folders = store.folders(store.runs_path)
    if _is_on_hdfs(store):
        folders = [folder.replace(_COLON, ":") for folder in folders]
    return list(filter(is_name, folders))


def is_name(name: Any) -> bool:
    if not isinstance(name, str) or name == _RESERVED or name.endswith(" "):
        return False
    return bool(_NAME.fullmatch(name)) and len(name.encode()) <= 255  # the most for a folder's name


def check_name(name: Any) -> None:
    if not is_name(name):
        raise ConfigError(
            "A search's name is up to 128 letters, digits, spaces and _ - . : = + @, starts with "
            f'a letter or digit, ends with no space, and is not "{_RESERVED}"; got {name!r}.'
        )


def _is_on_hdfs(store: OpenStore) -> bool:
    return store.runs_path.startswith("hdfs://")
