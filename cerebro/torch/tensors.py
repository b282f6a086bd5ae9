"""Between tensors and arrays, and between the host and the device."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch

from cerebro.data.tensors.decoding import Array

HALF = {"bf16": torch.bfloat16, "16": torch.float16}
"""The types of half precision, by an Estimator's `precision`."""


@cache
def device() -> Any:
    """A worker sees only the GPU that it is pinned to."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def to_array(tensor: Any) -> Array:
    """A contiguous copy, bit for bit. NumPy lacks bfloat16, so that comes as int16."""
    return as_array(tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format))


def as_array(tensor: Any) -> Array:
    """A view of the tensor's memory if that is on the host, and else as `to_array` gives."""
    host = tensor.detach().cpu()
    array: Array = (host.view(torch.int16) if host.dtype == torch.bfloat16 else host).numpy()
    return array


def from_array(array: Array, dtype: Any) -> Any:
    """The inverse of `to_array`. It shares no memory with the array."""
    return torch.tensor(array).view(dtype)


def to_numbers(tensor: Any) -> Array:
    """A copy to compute with, in which half precision is widened."""
    return to_array(tensor.float() if tensor.dtype in HALF.values() else tensor)


def on_device(batch: Any) -> Any:
    """Moves a batch's tensors, however they nest. The copy does not wait for the device."""
    return _map_tensors(_move, batch)


def _move(tensor: Any) -> Any:
    if device().type == "cpu":
        return tensor
    return (tensor.pin_memory() if tensor.is_cpu else tensor).to(device(), non_blocking=True)


def on_cpu(batch: Any) -> Any:
    return _map_tensors(lambda tensor: tensor.cpu(), batch)


def _map_tensors(change: Callable[[Any], Any], value: Any) -> Any:
    """Any mapping, such as a tokenizer's result, becomes a dict."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: _map_tensors(change, each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(change, each) for each in value)
    return value


def get_logits(outputs: Any) -> Any:
    """What a loss or a metric gets: the `.logits` of a Hugging Face model's output."""
    return getattr(outputs, "logits", outputs)


def named_outputs(outputs: Any) -> dict[str, Any]:
    """Each tensor that a model returns."""
    outputs = get_logits(outputs)
    if isinstance(outputs, list | tuple):
        outputs = {f"output_{number}": each for number, each in enumerate(outputs)}
    if isinstance(outputs, torch.Tensor):
        return {"output": outputs}
    named = outputs if isinstance(outputs, Mapping) else {}
    return {str(k): v for k, v in named.items() if isinstance(v, torch.Tensor) and v.ndim}


def autocasting(model: Any, precision: str, inputs: Any) -> Any:
    """The context in which a trained model is called.

    That is its trial's autocast if a weight or an input is in half precision, since a float32
    layer would otherwise refuse it. Any other model predicts in full precision.
    """
    if precision == "32":
        return nullcontext()
    tensors = [*model.parameters(), *model.buffers()]
    _map_tensors(tensors.append, inputs)
    half = next((each for each in tensors if each.dtype in HALF.values()), None)
    return nullcontext() if half is None else torch.autocast(half.device.type, HALF[precision])


def call(model: Any, inputs: Any) -> Any:
    return model(**inputs) if isinstance(inputs, Mapping) else model(inputs)
