"""The signature of a model that is fed a data set's items, in training and once it is stored."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from cerebro.checks import listed
from cerebro.data.loading.indexed import COLUMNS, WIRES, read_items
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.wiring import Wire
from cerebro.errors import ConfigError, DataError
from cerebro.layout import Column, Layout, Selection, column_names
from cerebro.models.signature import ItemForm, Signature
from cerebro.torch.batches import Batches
from cerebro.torch.estimator import Estimator
from cerebro.torch.items.collating import collate_items, split_batch
from cerebro.torch.state.untouched import has_lazy_weights
from cerebro.torch.tensors import to_array, to_numbers

_FEATURES, _LABELS = ("features",), ("label",)  # a search's defaults
_NEED_COLUMNS = {
    "row_filter": "Choose the rows with torch.utils.data.Subset",
    "sample_weight_column": "Return each row's weight with its label, and apply it in a step_fn",
    "class_weight": "Give the weights to the loss, as in nn.CrossEntropyLoss(weight=...)",
}


def refuse_column_options(estimator: Estimator) -> None:
    for option, fix in _NEED_COLUMNS.items():
        if getattr(estimator, option) is not None:
            raise ConfigError(f"{option} needs a table's columns, which a data set lacks. {fix}.")
    if has_lazy_weights(estimator.model):
        raise DataError("With a data set, call a model with lazy modules once in the builder.")


def draft_signature(estimator: Estimator, layout: Layout, rows: list[Array]) -> Signature:
    """Makes a signature with no outputs, from the batch that some real rows give."""
    features = estimator.feature_columns or layout.features
    labels = layout.labels if estimator.label_columns is None else estimator.label_columns
    batch, name = collate_items(read_items(rows), estimator.collate_fn), column_names(labels)
    if isinstance(batch, Mapping):
        form = _read_keys(estimator, list(batch), features, labels)
    elif features != _FEATURES or len(name) > 1:
        raise ConfigError(
            "feature_columns and label_columns name the keys of dicts, but a batch of these items "
            f"is a {type(batch).__name__}. Leave them out."
        )
    else:
        form = ItemForm(keywords=_name_inputs(estimator, batch))
    is_double = any(each.dtype == torch.float64 for each in estimator.model.parameters())
    form = replace(form, narrows=not (is_double or estimator.collate_fn))
    (inputs, found), columns = split_batch(batch, form), dict(COLUMNS)
    if found is None and isinstance(inputs, Mapping):  # where Hugging Face's models take them
        found = inputs.get("labels")
    if name and isinstance(found, torch.Tensor) and found.ndim and found.numel():
        form = replace(form, label_name="_".join(name))
        values = to_numbers(found)
        column = _describe("_".join(name), values)
        columns[column.name] = replace(column, low=float(values.min()), high=float(values.max()))
    return Signature(WIRES, (0, 1), None, (), columns, False, items=form)


def store_inputs(
    estimator: Estimator, signature: Signature, rows: list[Array]
) -> tuple[Signature, list[Array]]:
    """Gives the rows as the tensors that the model takes, and the signature whose wires they are.

    A stored model is checked on those, since it has no data set.
    """
    inputs = Batches(signature, estimator.collate_fn).inputs(rows)
    named = inputs if isinstance(inputs, dict) else {"input": inputs}
    if not all(isinstance(each, torch.Tensor) and each.ndim for each in named.values()):
        return signature, rows
    if any(t.dtype == torch.bfloat16 or t.layout != torch.strided for t in named.values()):
        return signature, rows
    arrays = {name: to_array(tensor) for name, tensor in named.items()}
    wires = tuple(Wire((name,), a.shape[1:], a.dtype.name) for name, a in arrays.items())
    columns = {name: _describe(name, array) for name, array in arrays.items()} | signature.columns
    nesting = {name: n for n, name in enumerate(named)} if isinstance(inputs, dict) else 0
    return replace(signature, wires=wires, inputs=nesting, columns=columns), list(arrays.values())


def _read_keys(
    estimator: Estimator, keys: list[str], features: Selection, labels: Selection
) -> ItemForm:
    """Decides which entries of a dict are the labels, and how the model gets the others."""
    if labels == _LABELS and "label" not in keys:
        if "labels" in keys:
            labels = ("labels",)
        elif not callable(estimator.loss):  # a step_fn, or the model, may need none
            labels = ()
    if absent := [name for name in column_names(labels) if name not in keys]:
        raise DataError(
            f"The items have no key {listed(absent)}. They have {listed(keys)}. Name their label "
            "in label_columns."
        )
    if features != _FEATURES or "features" in keys:
        return ItemForm(features, labels)
    others = [key for key in keys if key not in column_names(labels)]
    parameters = inspect.signature(estimator.model.forward).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if len(others) == 1 and others[0] not in parameters and not takes_any:
        return ItemForm((others[0],), labels)
    if estimator.collate_fn:  # whose keys may differ from batch to batch
        return ItemForm(None, labels)
    return ItemForm({key: (key,) for key in others}, labels)


def _name_inputs(estimator: Estimator, batch: Any) -> tuple[str, ...]:
    """Names the model's parameters that a batch of several inputs and a label fills, in order."""
    if not isinstance(batch, tuple | list) or len(batch) < 3 or estimator.step_fn:
        return ()
    parameters = inspect.signature(estimator.model.forward).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    if len(names) < len(batch) - 1:
        raise ConfigError(
            f"A batch has {len(batch)} parts: the last is the labels, and the model gets the "
            f"others in order, but its forward takes only {listed(names)}. Return (inputs, labels) "
            "from a collate_fn, or take the parts in a step_fn."
        )
    return tuple(names[: len(batch) - 1])


def _describe(name: str, values: Array) -> Column:
    is_integer = values.dtype.kind != "f"
    return Column(name, values.dtype.name, values.shape[1:], -math.inf, math.inf, is_integer)
