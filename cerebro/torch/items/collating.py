"""Making a batch of a data set's items, and telling its inputs from its labels."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from cerebro.checks import listed, suggestion
from cerebro.errors import DataError
from cerebro.layout import Selection, column_names
from cerebro.models.signature import ItemForm
from cerebro.training.evaluation.predicted import mapped


def collate_items(
    items: list[Any], collate_fn: Callable[[Any], Any] | None, form: ItemForm | None = None
) -> Any:
    """Makes the batch that a `DataLoader` would. Of dicts, it stacks only what the `form` takes."""
    if collate_fn:
        return collate_fn(items)
    try:
        if isinstance(items[0], Mapping):
            keys = list(items[0])
            if form and form.features and set(keys).issuperset(column_names(form.features)):
                keys = [key for key in column_names(form.features, form.labels) if key in keys]
            items = [{key: _as_array(item[key]) for key in keys} for item in items]
        return torch.utils.data.default_collate(items)
    except (TypeError, RuntimeError, ValueError, KeyError) as error:
        raise DataError(
            f"The data set's items cannot be stacked: {str(error).rstrip('.')}. Have it return "
            "tensors of one shape, or give the Estimator a collate_fn, which gets a list of items."
        ) from error


def split_batch(batch: Any, form: ItemForm) -> tuple[Any, Any]:
    """Gives a batch's inputs and its labels, which rows to predict need not have."""
    batch = mapped(_narrow, batch) if form.narrows else batch
    if isinstance(batch, Mapping):
        names = column_names(form.labels)
        has_labels = names and all(name in batch for name in names)
        labels = _select(batch, form.labels) if has_labels else None
        if form.features is None:
            return {key: value for key, value in batch.items() if key not in names}, labels
        return _select(batch, form.features), labels
    if not isinstance(batch, tuple | list):
        return batch, None
    count = len(form.keywords) or 1
    if len(batch) > count + 1 and not form.keywords:
        return tuple(batch[:-1]), batch[-1]
    inputs = dict(zip(form.keywords, batch, strict=False)) if form.keywords else batch[0]
    return inputs, batch[-1] if len(batch) > count else None


def _as_array(value: Any) -> Any:
    """A list of numbers as an array, since `default_collate` would stack each position apart."""
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    return np.array(value) if first is not value and isinstance(first, int | float) else value


def _narrow(leaf: Any) -> Any:
    return leaf.float() if getattr(leaf, "dtype", None) == torch.float64 else leaf


def _select(batch: Mapping[str, Any], selection: Selection) -> Any:
    """Takes entries as a table's columns are taken: several of them go side by side."""
    if isinstance(selection, dict):
        return {key: _select(batch, group) for key, group in selection.items()}
    for name in selection:
        if name not in batch:
            raise DataError(
                f'The items have no key "{name}".{suggestion(name, batch)} They have '
                f"{listed(batch)}. Name those in feature_columns and label_columns."
            )
    if len(selection) == 1:
        return batch[selection[0]]
    joined = torch.column_stack([batch[name] for name in selection])
    return joined.float() if joined.is_floating_point() else joined
