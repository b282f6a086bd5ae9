"""From a table's columns, or a data set's items, to the batch of a Trainer's loader."""

from collections.abc import Mapping
from typing import Any

import torch

from cerebro.errors import DataError
from cerebro.torch.hugging_face import internals

Item = Any


class Collator:
    """A Trainer's `collate_fn`. It holds neither the model nor the data sets.

    Attributes:
        used: The columns that the model takes; None if the collator is to get all.
        label_names: Those that may hold labels.
        preparer: What tokenizes raw rows, if the Trainer is one that does.
    """

    def __init__(self, trainer: Any) -> None:
        self.data_collator = trainer.data_collator
        removes = trainer.args.remove_unused_columns
        self.used = internals.list_used_columns(trainer) if removes else None
        self.label_names = list(
            dict.fromkeys(["label", "labels", "label_ids", *trainer.label_names])
        )
        self.preparer = None
        if internals.prepares_rows(trainer):
            self.preparer = internals.copy_settings(trainer)

    def __call__(self, rows: dict[str, Any] | list[Item]) -> tuple[Any, Any]:
        """Gives the collator's batch, and the labels that are in it."""
        items = self.prepare(self.list_items(rows))
        if not items:
            raise DataError("The Trainer keeps none of these rows. Raise its max_length.")
        batch = self.collate(items)
        return batch, batch.get("labels")

    def list_items(self, rows: dict[str, Any] | list[Item]) -> list[Item]:
        """Makes a dict of each row of some columns. Rows to predict have None for their labels."""
        if isinstance(rows, list):
            return rows
        columns = {}
        for name, values in rows.items():
            if isinstance(values, torch.Tensor):
                columns[name] = values.tolist()
            elif any(value is not None for value in values):
                columns[name] = values
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def prepare(self, items: list[Item], packing: bool = False) -> list[Item]:
        if self.preparer is None or not items:
            return items
        return internals.prepare_rows(self.preparer, items, packing)

    def collate(self, items: list[Item]) -> dict[str, Any]:
        batch = self.data_collator([self.remove_unused(item) for item in items])
        if not isinstance(batch, Mapping):
            raise DataError(f"The data_collator must return a dict; got {type(batch).__name__}.")
        return dict(batch)

    def remove_unused(self, item: Item) -> Item:
        if self.used is None or not isinstance(item, dict):
            return item
        return {name: value for name, value in item.items() if name in self.used}
