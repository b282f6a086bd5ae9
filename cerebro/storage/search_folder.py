"""One search's folder in a store."""

import re
from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from cerebro.errors import ConfigError
from cerebro.events import Checkpoint, Hop
from cerebro.storage.checksums import verified
from cerebro.storage.journal import Journal
from cerebro.storage.open_store import OpenStore
from cerebro.storage.volumes.base import Entry

FROZEN_FOLDER = "frozen"

_NAME = re.compile(r"\w[\w\u0300-\u036f .:=+@-]{0,127}")  # macOS writes accents apart
_RESERVED = "logs"
_COLON = "%3A"  # HDFS refuses a ":", and no name has a "%"
_OF_HOPS = re.compile(r"(trials/\d+/\.?\d+-\d+\.(safetensors|sidecar|model)(\..*partial)?)(/.+)?")
_MODEL_FILES = (
    r"model\.\w+(\.thin)?|card\.json|pretrained\.zip|adapter/.+"
    r"|(probe|changes|rows|predictions)\.safetensors"
)
_OF_MODELS = (
    rf"trials/\d+/\d+-\d+\.(safetensors|sidecar|model/({_MODEL_FILES}))"
    rf"|{FROZEN_FOLDER}/[0-9a-f]{{32}}\.safetensors|mirrors/(tensorboard|mlflow-\w+)"
)
_OF_JOBS = r"job\.json|job\.revisions/\d{8}\.json|builder\.pickle"
_OF_JOURNALS = r"journal/(clearing|\d{8}\.(jsonl|joined|batches/\d{3}\.jsonl))"
_OF_LOGS = r"\d+/events\.out\.tfevents\.\d+\.cerebro-\d+"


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
        """Delete a file, or what Cerebro wrote in a model's folder."""
        path = self.path(file)
        if not file.endswith(".model"):
            self.store.delete(path)
            return
        for entry in list_written(self.store, path, _MODEL_FILES):
            self.store.delete(entry.name)
        self.store.prune(path)

    def list_files(self) -> list[Entry]:
        """The files that Cerebro wrote for it, with their whole paths. The lock is not one."""
        own = list_written(self.store, self.root, f"{_OF_JOURNALS}|{_OF_JOBS}|{_OF_MODELS}")
        return own + list_written(self.store, self.logs_path, _OF_LOGS)

    def delete_models(self) -> None:
        for entry in list_written(self.store, self.root, _OF_MODELS):
            self.store.delete(entry.name)

    def delete_contents(self) -> None:
        """Delete a locked search. Its job and journal go first, so that no part passes for all."""
        for entry in list_written(self.store, self.root, _OF_JOBS):
            self.store.delete(entry.name)
        self.journal().clear()
        for entry in self.list_files():
            self.store.delete(entry.name)
        self.store.prune(self.logs_path)

    def sweep(self, keep: Collection[str]) -> None:
        """Delete what lost hops left behind. Only names that Cerebro gives are touched."""
        found = (_OF_HOPS.fullmatch(f"trials/{f}") for f in self.store.files(self.path("trials")))
        for file in {written[1] for written in found if written and written[1] not in keep}:
            self.delete(file)
        for file in self.store.files(self.path(FROZEN_FOLDER)):
            if file.endswith(".partial"):
                self.delete(f"{FROZEN_FOLDER}/{file}")


def list_written(store: OpenStore, folder: str, pattern: str) -> list[Entry]:
    """The files under a folder that have such names, or would have once they were whole."""

    def is_own(name: str) -> bool:
        whole = re.sub(r"(^|/)\.([^/]+?)(\.[0-9a-f]{8})?\.partial$", r"\1\2", name)
        return bool(re.fullmatch(pattern, whole))

    files = (entry for entry in store.entries(folder, recursive=True) if entry.is_file)
    return [replace(each, name=f"{folder}/{each.name}") for each in files if is_own(each.name)]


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
