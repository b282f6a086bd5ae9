"""An export as a `torch.export` archive."""

import json
import keyword
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cerebro.checks import listed
from cerebro.data.profiling.statistics import LONGEST_TERM
from cerebro.data.tensors.decoding import Array
from cerebro.errors import CerebroError
from cerebro.models.signature import Signature, fill
from cerebro.torch import internals
from cerebro.torch.columns.padding import steps_first
from cerebro.torch.estimator import Estimator
from cerebro.torch.stored.model import LoadedTorch
from cerebro.torch.stored.tracing import write_archive
from cerebro.torch.tensors import autocasting, call, named_outputs
from cerebro.training.export.graph import predict
from cerebro.training.export.interface import (
    DESCRIPTION_FILE,
    Interface,
    LoadedExport,
    as_json,
    gist,
    refusal,
)
from cerebro.training.spec import builders_settings

_EXAMPLE_LENGTH = 3  # of each open axis; 0 or 1 would be taken for a constant
_HASH_FACTORS = np.random.default_rng(0).integers(2**63, size=4 * LONGEST_TERM + 1) | 1
_TAKEN = {"self", "torch", "pytree", "fx_pytree"}  # by the code that a loaded archive generates


def write(members: Sequence[LoadedTorch], interface: Interface, path: Path) -> LoadedExport:
    """Writes the archive, for the CPU, and loads it again."""
    estimators, features = [member.estimator for member in members], interface.features
    collated = estimators[0].collate_fn is not None
    texts = interface.coded_texts
    lists = [f.name for f in features if f.column.is_text or (collated and f.column.ragged)]
    if lists := [name for name in lists if name not in texts]:
        raise refusal(
            interface.trial,
            f"its collate_fn takes {listed(lists)} as Python lists, and a torch.export archive "
            "takes only tensors. Turn the column into numbers before the search, or ship the "
            "collate_fn yourself, with the network that .torch() gives.",
        )
    example, open_axes = {}, {}
    for feature in features:
        shape = [_EXAMPLE_LENGTH if size is None else size for size in feature.shape]
        dtype, ragged = feature.dtype, feature.column.ragged
        if feature.name in texts:
            shape, dtype, ragged = [_EXAMPLE_LENGTH + 1], "uint8", (0,)
        example[feature.name] = torch.from_numpy(np.zeros((_EXAMPLE_LENGTH, *shape), dtype))
        open_axes[example[feature.name]] = [0, *(axis + 1 for axis in ragged)]
    by_keyword = all(map(_is_keyword_argument, example))

    def arguments(columns: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return ((), columns) if by_keyword else ((columns,), {})

    description = interface.description() | {"call": "keywords" if by_keyword else "dict"}
    extra_files = {DESCRIPTION_FILE: json.dumps(description)}
    models = [estimator.model for estimator in estimators]
    pairs = zip(estimators, interface.signatures, strict=True)
    networks = [partial(_outputs, *pair) for pair in pairs]

    def serve(in_dict: dict[str, Any] | None = None, /, **keywords: Any) -> dict[str, Any]:
        return predict(_TorchOps(), interface, networks, in_dict or keywords)

    try:
        with builders_settings(estimators[0]):
            loaded = write_archive(serve, models, *arguments(example), open_axes, path, extra_files)
    except (CerebroError, OSError):
        raise
    except Exception as error:  # a user's module may raise anything
        raise refusal(
            interface.trial,
            f"torch.export cannot trace {'it with its collate_fn' if collated else 'it'} "
            f"({gist(error)}). Use only PyTorch's operations, and no Python branch on a tensor's "
            "values. For a batch's size, write x.shape[0], since len(x) fixes it.",
        ) from error

    def run(columns: dict[str, Array]) -> dict[str, Array]:
        args, kwargs = arguments({name: _TorchOps().constant(c) for name, c in columns.items()})
        return {name: np.asarray(each) for name, each in loaded(*args, **kwargs).items()}

    return run


def _outputs(estimator: Estimator, signature: Signature, tensors: list[Any]) -> list[Any]:
    inputs = fill(signature.inputs, tensors)
    if estimator.collate_fn:  # whose labels are zeros, as in transform
        rows = tensors[0].shape[0]
        zeros = [torch.zeros(rows, *w.shape, dtype=_dtype(w.dtype)) for w in signature.wires]
        inputs, _ = estimator.collate_fn(inputs | fill(signature.labels or {}, zeros) | inputs)
    with autocasting(estimator.model, estimator.precision, inputs):
        outputs = call(estimator.model, inputs)
    return steps_first(signature, [*named_outputs(outputs).values()])


def _is_keyword_argument(name: str) -> bool:
    return (
        name.isidentifier() and name.isascii() and not (keyword.iskeyword(name) or name in _TAKEN)
    )


def _dtype(name: str) -> Any:
    return getattr(torch, name)


def _encode(texts: Array) -> Array:
    """Turns each text into a row of its UTF-8 bytes, padded with zeros."""
    encoded = np.array([text.encode() if isinstance(text, str) else text for text in texts])
    return encoded.view("uint8").reshape(len(texts), -1)


class _TorchOps:
    """The `Ops` of PyTorch. It has a text as a row of bytes."""

    is_finite = staticmethod(torch.isfinite)
    reshape = staticmethod(torch.reshape)
    where = staticmethod(torch.where)

    def constant(self, values: Array) -> Any:
        return torch.tensor(_encode(values) if values.dtype == object else values)

    def cast(self, values: Any, dtype: str) -> Any:
        return values.to(_dtype(dtype))

    def size(self, values: Any, axis: int) -> Any:
        return values.shape[axis]

    def side_by_side(self, parts: list[Any]) -> Any:
        return torch.cat(parts, 1)

    def stack(self, columns: list[Any]) -> Any:
        return torch.stack(columns, 1)

    def pad(self, values: Any, axis: int, length: int, cut: bool) -> Any:
        """Pads by the whole length and then picks, since a comparison would fix the length."""
        shape = [length if n == axis else size for n, size in enumerate(values.shape)]
        kept = torch.arange(length if cut else torch.sym_max(length, values.shape[axis]))
        return torch.cat([values, values.new_zeros(shape)], axis).index_select(axis, kept)

    def after(self, values: Any, axis: int, length: int) -> Any:
        shape = [length if n == axis else size for n, size in enumerate(values.shape)]
        kept = torch.arange(values.shape[axis]) + length
        return torch.cat([values, values.new_zeros(shape)], axis).index_select(axis, kept)

    def hash_texts(self, values: Any) -> Any:
        padded = self.pad(values, 1, len(_HASH_FACTORS), cut=True)
        return (padded.long() * torch.tensor(_HASH_FACTORS)).sum(1)

    def hash_constants(self, texts: Array) -> Any:
        rows = _encode(texts)[:, : len(_HASH_FACTORS)]
        return np.einsum("ij,j->i", rows, _HASH_FACTORS[: rows.shape[1]], dtype="int64")

    def search_sorted(self, ordered: Any, values: Any) -> Any:
        return torch.searchsorted(ordered, values)

    def name_classes(self, name: str, classes: Array, numbers: Any) -> dict[str, Any]:
        """An archive returns text only as a dict's keys, so the numbers come with their names."""
        return {name: numbers, f"{name}es": {as_json(each): n for n, each in enumerate(classes)}}

    def first_steps(self, values: Any, most: Any) -> Any:
        return values.index_select(1, torch.arange(torch.sym_min(values.shape[1], most)))

    def take(self, values: Any, indices: Any) -> Any:
        return values[indices]

    def argmax(self, values: Any) -> Any:
        return values.argmax(-1)

    def any_in_row(self, marks: Any) -> Any:
        return marks.flatten(1).any(1) if marks.ndim > 1 else marks

    def forbid(self, marks: Any, message: str) -> None:
        internals.assert_in_graph(~marks.any(), message)

    def forbid_by_column(self, marks: Any, messages: list[str]) -> None:
        for is_sound, message in zip((~marks.any(0)).unbind(), messages, strict=True):
            internals.assert_in_graph(is_sound, message)
