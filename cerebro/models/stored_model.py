"""Reading the folder of a trial's trained model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from cerebro.data.tensors.decoding import Array
from cerebro.errors import Damaged
from cerebro.models.card import CARD_FILE, ModelCard
from cerebro.models.frozen import THIN, FrozenFiles, whole_file
from cerebro.storage.search_folder import SearchFolder

REMEDY = "Restore it from a copy, or train the model again with result.replay."


@dataclass(frozen=True)
class StoredModel:
    """The folder `name` within a search's. `checksums` lists its files; format 1 has none."""

    folder: SearchFolder
    name: str
    checksums: dict[str, str] | None
    spares: Callable[[], Iterable[Array]] = tuple  # for `FrozenFiles`

    @property
    def model_file(self) -> str:
        """The name of the framework's own file, which the folder may lack."""
        files = (file.removesuffix(THIN) for file in self.checksums or ())
        return next((file for file in files if PurePosixPath(file).stem == "model"), "model.keras")

    @property
    def frozen_files(self) -> FrozenFiles:
        return FrozenFiles(self.folder, self.spares)

    def card(self) -> ModelCard:
        return ModelCard.loads(self._read(CARD_FILE), self.path(CARD_FILE))

    def path(self, file: str) -> str:
        return self.folder.path(f"{self.name}/{file}")

    def has(self, file: str) -> bool:
        if self.checksums is None:
            return self.folder.exists(f"{self.name}/{file}")
        return file in self.checksums

    def file(self, file: str) -> bytes | None:
        """A file's content; None if the model never had it. Raises `Damaged` if it has changed."""
        if self._is_thin(file):
            return whole_file(self._read(file + THIN), self.frozen_files)
        return self._read(file) if self.has(file) else None

    def model_path(self) -> str | None:
        """Where the framework's own file lies, whole. It writes that, if only a thin one is."""
        file, store = self.model_file, self.folder.store
        path = self.path(file)
        thin = self._is_thin(file) and self.folder.exists(self.name)
        if thin and (content := self.file(file)) and store.read_if_present(path) != content:
            store.write(path, content)
        return path if store.exists(path) else None

    def _is_thin(self, file: str) -> bool:
        return file + THIN in (self.checksums or ())

    def _read(self, file: str) -> bytes:
        try:
            return self.folder.read(f"{self.name}/{file}", (self.checksums or {}).get(file))
        except Damaged as damage:
            raise Damaged(f"{damage} {REMEDY}") from None
