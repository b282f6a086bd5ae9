"""Reading the folder of a trial's trained model."""

import io
import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from cerebro.data.tensors.decoding import Array
from cerebro.errors import Damaged
from cerebro.models.card import ADAPTER_FILE, CARD_FILE, PRETRAINED_FILE, ModelCard
from cerebro.models.frozen import THIN, FrozenFiles, restore_file
from cerebro.storage.migrations.cards import list_unchecked_files
from cerebro.storage.search_folder import SearchFolder

REMEDY = "Restore it from a copy, or train the model again with result.replay."

_ADAPTER_FOLDER = "adapter"


@dataclass(frozen=True)
class StoredModel:
    """The folder `name` within a search's. `checksums` are those of its files."""

    folder: SearchFolder
    name: str
    checksums: dict[str, str] | None
    spares: Callable[[], Iterable[Array]] = tuple  # for `FrozenFiles`

    @property
    def model_file(self) -> str:
        """The name of the framework's own file, which the folder may lack."""
        files = (file.removesuffix(THIN) for file in self._files)
        return next((file for file in files if PurePosixPath(file).stem == "model"), "model.keras")

    @property
    def frozen_files(self) -> FrozenFiles:
        return FrozenFiles(self.folder, self.spares)

    def card(self) -> ModelCard:
        return ModelCard.loads(self._read(CARD_FILE), self.path(CARD_FILE))

    def path(self, file: str) -> str:
        return self.folder.path(f"{self.name}/{file}")

    def has(self, file: str) -> bool:
        return file in self._files or file + THIN in self._files

    def file(self, file: str) -> bytes | None:
        """A file's content; None if the model never had it. Raises `Damaged` if it has changed."""
        if file + THIN in self._files:
            return restore_file(self._read(file + THIN), self.frozen_files)
        return self._read(file) if file in self._files else None

    def model_path(self) -> str | None:
        """Where the framework's own file lies, whole. It writes that, if only a thin one is.

        For a peft model, it writes the adapter's folder instead, which has no copy of the base.
        """
        file = self.model_file
        if file + THIN in self._files and self.folder.exists(self.name):
            if self._write_adapter():
                return self.path(_ADAPTER_FOLDER)
            self._write(file, self.file(file) or b"")
        return self.path(file) if self.folder.store.exists(self.path(file)) else None

    def _write_adapter(self) -> bool:
        """Returns whether the model has one."""
        if not self.has(PRETRAINED_FILE):
            return False
        archive = zipfile.ZipFile(io.BytesIO(self.file(PRETRAINED_FILE) or b""))
        if ADAPTER_FILE not in archive.namelist():
            return False
        for name in archive.namelist():
            if not name.startswith("/") and ".." not in PurePosixPath(name).parts:
                self._write(f"{_ADAPTER_FOLDER}/{name}", archive.read(name))
        return True

    def _write(self, file: str, content: bytes) -> None:
        if self.folder.store.read_if_present(self.path(file)) != content:
            self.folder.store.write(self.path(file), content)

    @cached_property
    def _files(self) -> Mapping[str, str | None]:
        return self.checksums or list_unchecked_files(self.folder, self.name)

    def _read(self, file: str) -> bytes:
        try:
            return self.folder.read(f"{self.name}/{file}", self._files.get(file))
        except Damaged as damage:
            raise Damaged(f"{damage} {REMEDY}") from None
