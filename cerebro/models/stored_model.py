"""Reading the folder of a trial's trained model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from cerebro.data.tensors.decoding import Array
from cerebro.errors import Damaged
from cerebro.models.card import CARD_FILE, ModelCard
from cerebro.models.frozen import THIN, FrozenFiles, restore_file
from cerebro.storage.migrations.cards import list_unchecked_files
from cerebro.storage.search_folder import SearchFolder

REMEDY = "Restore it from a copy, or train the model again with result.replay."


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

    def file(self, file: str) -> bytes | None:
        """A file's content; None if the model never had it. Raises `Damaged` if it has changed."""
        if file + THIN in self._files:
            return restore_file(self._read(file + THIN), self.frozen_files)
        return self._read(file) if file in self._files else None

    def model_path(self) -> str | None:
        """Where the framework's own file lies, whole. It writes that, if only a thin one is."""
        file, store = self.model_file, self.folder.store
        path = self.path(file)
        if file + THIN in self._files and self.folder.exists(self.name):
            content = self.file(file)
            if content and store.read_if_present(path) != content:
                store.write(path, content)
        return path if store.exists(path) else None

    @cached_property
    def _files(self) -> Mapping[str, str | None]:
        return self.checksums or list_unchecked_files(self.folder, self.name)

    def _read(self, file: str) -> bytes:
        try:
            return self.folder.read(f"{self.name}/{file}", self._files.get(file))
        except Damaged as damage:
            raise Damaged(f"{damage} {REMEDY}") from None
