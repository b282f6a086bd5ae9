"""Predicting with several PyTorch models at once, so that a `Frozen` that they share runs once."""

import copy
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from cerebro.data.tensors.decoding import Array
from cerebro.models.predictor import JointForward
from cerebro.storage.checksums import checksum
from cerebro.torch import internals
from cerebro.torch.frozen.calls import make_key
from cerebro.torch.frozen.module import Frozen, compute, intercepting
from cerebro.torch.frozen.parts import NotKept, Part, list_tensors
from cerebro.torch.stored.model import LoadedTorch


def join_forwards(loaded: Sequence[LoadedTorch]) -> JointForward | None:
    """Gives None unless some of the models have the same `Frozen`, and their rows one shape."""
    numbers, parts = dict[Hashable, int](), dict[int, int]()
    for frozen in (m for each in loaded for m in each.native.modules() if isinstance(m, Frozen)):
        with suppress(NotKept, TypeError):
            key = Part(frozen, list(map(_digest, list_tensors(frozen))), id(frozen)).key
            parts[id(frozen)] = numbers.setdefault(key, len(numbers))
    if len(numbers) == len(parts) or any(each.signature.pairs for each in loaded):
        return None
    forwards = [each.make_forward() for each in loaded]
    collating = [each.estimator.batch_size for each in loaded if each.estimator.collate_fn]
    collating += [each.estimator.batch_size for each in loaded if each.signature.items]

    def predict(arrays: list[Array], batch_rows: int) -> list[list[Array]]:
        size, batches = min(collating, default=batch_rows), []  # one that every member takes whole
        for start in range(0, len(arrays[0]), size):
            rows = [array[start : start + size] for array in arrays]
            with intercepting(partial(_answer, parts, {})):
                batches.append([each([array.copy() for array in rows], size) for each in forwards])
        by_member = zip(*batches, strict=True)
        return [list(map(np.concatenate, zip(*own, strict=True))) for own in by_member]

    return predict


def _answer(
    parts: dict[int, int], known: dict[Hashable, Any], frozen: Frozen, args: Any, kwargs: Any
) -> Any:
    """Gives a copy of the outputs, since the layers after them may change them in place."""
    leaves, nesting = internals.flatten((args, kwargs))
    try:
        keys = tuple(_digest(x) if isinstance(x, torch.Tensor) else make_key(x) for x in leaves)
        precision = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
        key = parts[id(frozen)], str(nesting), keys, precision
    except (KeyError, TypeError):
        return compute(frozen, args, kwargs)
    if key not in known:
        known[key] = compute(frozen, args, kwargs)
    return copy.deepcopy(known[key])


def _digest(tensor: Any) -> str:
    content = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return f"{tensor.dtype} {tuple(tensor.shape)} {checksum(content.tobytes())}"
