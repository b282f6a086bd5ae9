"""Estimating what packing would spare of a batch. A wrong estimate costs only time."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import PreTrainedModel

from cerebro.data.tensors.wiring import PADDING
from cerebro.torch.columns.tokens import are_tokens

LEAST_SPARED = 1e7
"""Tokens spared, times the square of the model's width, that repay the Python of packing."""

_LEAST_SHARE = 0.1  # of the step's arithmetic, that repays copying tokens for attention


def repays_packing(modules: list[Any], batch: Any) -> bool:
    """Whether a step of these modules would be faster on packed tokens."""
    models = [each for each in modules if isinstance(each, PreTrainedModel)]
    named = list(_list_tokens("", batch))
    if not (models and named):
        return False
    config = models[0].config.get_text_config()
    layers, width = (
        getattr(config, name, None) or 1 for name in ("num_hidden_layers", "hidden_size")
    )
    paddings = [each == 0 for name, each in named if name.endswith("attention_mask")]
    paddings = paddings or [named[0][1] == (getattr(config, "pad_token_id", None) or 0)]
    total = float(sum(each.numel() for each in paddings))
    spared = float(sum(each.sum() for each in paddings))
    if any(type(each).__name__.endswith("ForSequenceClassification") for each in models):
        spared += (total - spared) * 0.75 / layers  # most of the last layer is for one token
    elif any(each.get_output_embeddings() is not None for each in models):
        head = getattr(config, "vocab_size", 0) / (12 * width * layers)  # as a share of the layers
        for name, each in named:
            if name in ("labels", "completion_mask"):
                total += head * each.numel()
                spared += head * float((each == (PADDING if name == "labels" else 0)).sum())
    return spared * width**2 >= LEAST_SPARED and spared >= _LEAST_SHARE * total


def _list_tokens(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """List a batch's ids, masks and labels, each with its key."""
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from _list_tokens(str(key), each)
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _list_tokens(name, each)
    elif are_tokens(value) or (isinstance(value, torch.Tensor) and name.endswith("attention_mask")):
        yield name, value
