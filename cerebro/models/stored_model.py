"""Reading the folder of a trial's trained model."""

from dataclasses import dataclass
from pathlib import PurePosixPath

from cerebro.errors import Damaged
from cerebro.models.card import CARD_FILE, ModelCard
from cerebro.storage.search_folder import SearchFolder

REMEDY = "Restore it from a copy, or train the model again with result.replay."


@dataclass(frozen=True)
class StoredModel:
    """The folder `name` within a search's. `checksums` lists its files; format 1 has none."""

    folder: SearchFolder
    name: str
    checksums: dict[str, str] | None

    @property
    def model_file(self) -> str:
        """The name of the framework's own file, which the folder may lack."""
        own = (file for file in self.checksums or () if PurePosixPath(file).stem == "model")
        return next(own, "model.keras")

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
        return self._read(file) if self.has(file) else None

    def _read(self, file: str) -> bytes:
        try:
            return self.folder.read(f"{self.name}/{file}", (self.checksums or {}).get(file))
        except Damaged as damage:
            raise Damaged(f"{damage} {REMEDY}") from None
