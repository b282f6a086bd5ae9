"""Reading the folder of a trial's trained model. It needs no Keras."""

from dataclasses import dataclass

from cerebro.errors import Damaged
from cerebro.keras.card import CARD, Card
from cerebro.storage.search_folder import SearchFolder

REMEDY = "Restore it from a copy, or train the model again with result.replay."


@dataclass(frozen=True)
class StoredModel:
    """`checksums` has one for each file that was written; it is None in format 1."""

    folder: SearchFolder
    name: str
    checksums: dict[str, str] | None

    def card(self) -> Card:
        return Card.loads(self._read(CARD), self.folder.path(f"{self.name}/{CARD}"))

    def has(self, file: str) -> bool:
        if self.checksums is None:
            return self.folder.exists(f"{self.name}/{file}")
        return file in self.checksums

    def file(self, file: str) -> bytes | None:
        """None if the model never had it. Raises `Damaged` if it is not as it was written."""
        return self._read(file) if self.has(file) else None

    def _read(self, file: str) -> bytes:
        try:
            return self.folder.read(f"{self.name}/{file}", (self.checksums or {}).get(file))
        except Damaged as damage:
            raise Damaged(f"{damage} {REMEDY}") from None
