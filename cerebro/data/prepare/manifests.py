"""The record, in a folder of prepared data, of the files that Cerebro wrote there."""

from dataclasses import asdict, dataclass, field

from cerebro.errors import Damaged
from cerebro.layout import FileVersion, SplitColumns
from cerebro.storage.formats import dump_header, load_header
from cerebro.storage.open_store import OpenStore


@dataclass(frozen=True)
class Manifest:
    """The files that Cerebro wrote in one folder.

    It is not `whole` while its files are being replaced.
    """

    files: list[str] = field(default_factory=list)
    whole: bool = False
    versions: dict[str, FileVersion] = field(default_factory=dict)
    split_by: SplitColumns = field(default_factory=SplitColumns)

    @staticmethod
    def path(folder: str) -> str:
        return f"{folder}/_cerebro.json"

    @classmethod
    def read(cls, store: OpenStore, folder: str) -> "Manifest":
        """The folder's manifest; an empty one if it has none."""
        path = cls.path(folder)
        if (content := store.read_if_present(path)) is None:
            return cls()
        stored = load_header(path, content)
        try:
            versions = {name: FileVersion(**v) for name, v in stored.get("versions", {}).items()}
            split_by = SplitColumns(**stored.get("split_by", {}))
            return cls(list(stored["files"]), bool(stored["whole"]), versions, split_by)
        except (KeyError, TypeError) as error:
            raise Damaged(f"{path} is damaged: it lacks {error}.") from None

    def write(self, store: OpenStore, folder: str) -> None:
        store.write(self.path(folder), dump_header(asdict(self)))
