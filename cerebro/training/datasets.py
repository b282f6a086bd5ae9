"""The data sets that a trial reads by index: those that `fit` was given, or its Trainer's own."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from cerebro.data.datasets import check_dataset
from cerebro.data.loading.indexed import IndexLoader, ItemSource, read_items
from cerebro.data.splitting.indices import lay_out_indices
from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError, DataError
from cerebro.events import Settings
from cerebro.layout import Layout
from cerebro.models.card import ModelCard
from cerebro.storage.checksums import checksum
from cerebro.storage.open_store import OpenStore
from cerebro.training import frameworks
from cerebro.training.builds.inventory import Items, Walk, digest_item
from cerebro.training.estimator import own_datasets
from cerebro.usercode.digest import Digest
from cerebro.usercode.shipping import pack, unpack

INVENTORY_PATHS = ("data.items", "data.values", "data.files")

_SAMPLED_ITEMS = 32
_READ_BYTES, _LEAST_READ_BYTES = 64 << 20, 1 << 10  # of all the files that are named, and of each
_FILE_NAME = re.compile(r".{1,1000}\.(?!py$)\w{1,12}")


@dataclass(frozen=True)
class PackedDatasets:
    """The data sets that `fit` was given, pickled. All trials of a process share one copy."""

    content: bytes

    @classmethod
    def of(cls, datasets: list[Any]) -> "PackedDatasets":
        try:
            return cls(pack(datasets))
        except ConfigError as error:
            raise DataError(
                "A data set must be picklable, to reach the workers, but pickling it failed: "
                f"{error.__cause__}. Open files and connections in __getitem__, and not before."
            ) from error.__cause__

    def __reduce__(self) -> Any:
        return PackedDatasets, (self.content,)

    @cached_property
    def sources(self) -> list[ItemSource]:
        return [ItemSource(each) for each in unpack(self.content)]


def find_sources(estimator: Any, layout: Layout, given: PackedDatasets | None) -> list[ItemSource]:
    """A trial's data sets. There are none under a table, or if those `given` are not at hand."""
    indexing = layout.indexing
    if indexing is None or not indexing.own:
        return given.sources if given else []
    train, val = own_datasets(estimator) or (None, None)
    if train is None:
        raise ConfigError(
            "The search was given no data, and what the builder returns has none. Call "
            "fit(data), or prepare_data first, or return a Trainer that has a train_dataset."
        )
    check_dataset("The Trainer's train_dataset", train)
    if val is None:
        return [ItemSource(train)]
    check_dataset("The Trainer's eval_dataset", val)
    if indexing.insists:
        raise ConfigError(
            "The search has a validation of its own, and the Trainer an eval_dataset too. Leave "
            "out one of them."
        )
    return [ItemSource(train), ItemSource(val)]


def open_loader(
    store: OpenStore,
    layout: Layout,
    sources: list[ItemSource],
    settings: Settings,
    fold: int | None,
) -> IndexLoader:
    """Makes one model's loader, with a layout like the search's for its own data sets' lengths."""
    assert layout.indexing is not None
    lengths = [len(source.dataset) for source in sources]
    own = lay_out_indices(layout.indexing, lengths, settings, (layout.features, layout.labels))
    own = own.sliced(settings.epochs_per_pass).of_fold(fold)
    if not all(epoch.rows for epoch in own.train.epochs):
        raise DataError(
            f"epochs_per_pass is {settings.epochs_per_pass:,}, which leaves an epoch with none of "
            f"the {own.train.rows:,} rows. Use fewer."
        )
    return IndexLoader(store, own, sources, settings)


def mark_rows(sources: list[ItemSource]) -> str:
    """A digest that two builds of a trial share, if an index means the same row in both."""
    stored = [_sample(source) for source in sources if source.is_stored]
    return digest_item([[len(source.dataset) for source in sources], stored])


def take_data_inventory(sources: list[ItemSource], framework: str) -> Items:
    """What a pickle of the data sets does not tell: some of their items, and the files named."""
    if not sources:
        return {}
    walk = Walk()
    with frameworks.named(framework).seeded(0):
        walk.visit("", [(len(source.dataset), _sample(source)) for source in sources])
    digests = [each for each in walk.items.values() if isinstance(each, str)]
    sketches = [each for each in walk.items.values() if isinstance(each, float)]
    files = _digest_files(_FileFinder([source.dataset for source in sources]).files)
    found = digest_item(digests), float(sum(sketches)), files
    return dict(zip(INVENTORY_PATHS, found, strict=True))


def list_rows(dataset: Any) -> list[Array]:
    return ItemSource(dataset).refer_to(np.arange(len(dataset)))


def read_in_blocks(rows: list[Array], card: ModelCard) -> Iterator[list[Array]]:
    """Reads each item once, for a trained model. Every call meets the same random numbers."""
    size = 4 * card.batch_size
    for start in range(0, len(rows[0]), size):
        with frameworks.named(card.framework).seeded(start):
            items = read_items([array[start : start + size] for array in rows])
        yield list_rows(items)


def _sample(source: ItemSource) -> list[Any]:
    indices = np.linspace(0, len(source.dataset) - 1, _SAMPLED_ITEMS).astype("int64")
    return source.read(np.unique(indices).tolist())


def _digest_files(files: set[str]) -> str:
    """Digests the files' sizes, and as much of their content as is quick to read."""
    paths = [Path(file) for file in sorted(files) if os.path.isfile(file)]  # noqa: PTH113
    share, found = _READ_BYTES // max(len(paths), 1), []
    for path in paths:
        found.append(str(path.stat().st_size))
        if share >= _LEAST_READ_BYTES:
            with path.open("rb") as stream:
                found.append(checksum(stream.read(share)))
    return digest_item(found)


class _FileFinder(Digest):
    """Notes the `files` that a value may name, as an `ImageFolder` does in its list of samples."""

    def __init__(self, value: Any) -> None:
        self.files: set[str] = set()
        super().__init__(value)

    def split(self, value: Any) -> list[Any]:
        parts = super().split(value)
        names = (str(part) for part in parts if isinstance(part, str | PurePath))
        self.files.update(filter(_FILE_NAME.fullmatch, names))
        return parts
