"""Putting prepared data in place, whole, without touching files that Cerebro did not write."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from cerebro.checks import listed
from cerebro.data.partitions import data_files, scan
from cerebro.data.source import Recipe, Source
from cerebro.errors import DataError
from cerebro.layout import Split
from cerebro.storage.open_store import OpenStore

_MANIFEST = "_cerebro.json"
_STAGING = "_cerebro_staging"


class RowCounts(NamedTuple):
    train_rows: int
    val_rows: int


@dataclass(frozen=True)
class PreparedData:
    """Two folders of Parquet. One that Cerebro filled has a manifest, which names its files."""

    store: OpenStore
    train: str
    val: str

    def write(self, source: Source, recipe: Recipe, replace: bool = True) -> None:
        """The earlier data stays until all of the new is written."""
        store, folders = self.store, (self.train, self.val)
        with store.lock(f"{self.train}/_cerebro.lock", wait=True):
            if not replace and self._is_whole():
                return
            for folder in folders:
                self._refuse_foreign_files(folder)
                store.delete(f"{folder}/{_STAGING}")
            try:
                source.write(recipe, *(f"{folder}/{_STAGING}" for folder in folders))
                staged = {folder: data_files(store, f"{folder}/{_STAGING}") for folder in folders}
                for folder, files in staged.items():
                    self._describe(folder, [*data_files(store, folder), *files], whole=False)
                for folder, files in staged.items():
                    for file in data_files(store, folder):
                        store.delete(f"{folder}/{file}")
                    for file in files:
                        store.move(f"{folder}/{_STAGING}/{file}", f"{folder}/{file}")
                    self._describe(folder, files, whole=True)
            finally:
                for folder in folders:
                    store.delete(f"{folder}/{_STAGING}")

    def splits(self, workers: int) -> tuple[Split, Split]:
        """As many partitions as were prepared, and at least one for each worker."""
        splits = []
        for folder in (self.train, self.val):
            manifest = self._manifest(folder)
            if manifest and not manifest["whole"]:
                raise DataError(f"Preparing {folder} was interrupted. Call prepare_data again.")
            splits.append(scan(self.store, folder, max(workers, len(manifest.get("files", ())))))
        return splits[0], splits[1]

    def _is_whole(self) -> bool:
        return all(
            (manifest := self._manifest(folder)).get("whole")
            and set(manifest["files"]) == set(data_files(self.store, folder))
            for folder in (self.train, self.val)
        )

    def _refuse_foreign_files(self, folder: str) -> None:
        foreign = set(data_files(self.store, folder)) - set(self._manifest(folder).get("files", ()))
        if foreign:
            raise DataError(
                f"{folder} holds files that Cerebro did not write ({listed(sorted(foreign), 3)}), "
                "and it will not delete them. Move them, give the store another train_path and "
                "val_path, or train on them as they are with fit_on_prepared_data()."
            )

    def _manifest(self, folder: str) -> dict[str, Any]:
        path = f"{folder}/{_MANIFEST}"
        return dict(json.loads(self.store.read(path))) if self.store.exists(path) else {}

    def _describe(self, folder: str, files: list[str], whole: bool) -> None:
        manifest = {"format": 1, "files": sorted(set(files)), "whole": whole}
        self.store.write(f"{folder}/{_MANIFEST}", json.dumps(manifest).encode())
