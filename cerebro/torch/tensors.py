"""Between tensors and arrays, and between the host and the device."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from cerebro.data.tensors.decoding import Array
from cerebro.torch import internals

HALF = {"bf16": torch.bfloat16, "16": torch.float16}
"""The types of half precision, by an Estimator's `precision`."""

_HOST_COPIES = WeakIdKeyDictionary()


@cache
def device() -> Any:
    """A worker sees only the GPU that it is pinned to."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def to_array(tensor: Any) -> Array:
    """A contiguous copy, bit for bit. NumPy lacks bfloat16 and float8, which come as integers."""
    return as_array(tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format))


def as_array(tensor: Any) -> Array:
    """A view of the tensor's memory if that is on the host, and else as `to_array` gives."""
    host = tensor.detach().cpu()
    if host.dtype == torch.bfloat16:
        host = host.view(torch.int16)
    elif host.itemsize == 1 and host.is_floating_point():
        host = host.view(torch.int8)
    array: Array = host.numpy()
    return array


def from_array(array: Array, dtype: Any) -> Any:
    """The inverse of `to_array`. It shares no memory with the array."""
    return torch.tensor(array).view(dtype)


def to_numbers(tensor: Any) -> Array:
    """A copy to compute with, in which half precision is widened."""
    return to_array(tensor.float() if tensor.dtype in HALF.values() else tensor)


def on_device(batch: Any) -> Any:
    """Moves a batch's tensors, however they nest. The copy does not wait for the device."""
    return _map_tensors(_upload, batch)


def _upload(value: Any) -> Any:
    place = device()
    if place.type == "cpu":
        return value
    if not isinstance(value, torch.Tensor):
        return value.to(place)
    if value.is_cpu and value.layout == torch.strided:  # `pin_memory` fails on an expanded tensor
        value = torch.empty_like(value, pin_memory=place.type == "cuda").copy_(value)
    return value.to(place, non_blocking=True)


def on_cpu(batch: Any) -> Any:
    return _map_tensors(lambda value: value.to("cpu"), batch)


def _map_tensors(change: Callable[[Any], Any], value: Any) -> Any:
    """Changes each tensor, and whatever else has a `to`, as a `PackedSequence` or a graph has.

    Any mapping, such as a tokenizer's result, becomes a dict.
    """
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: _map_tensors(change, each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(change, each) for each in value)
    if callable(getattr(value, "to", None)):
        return change(value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(_map_tensors(change, each) for each in value)
    if dataclasses.is_dataclass(type(value)) or (
        isinstance(value, SimpleNamespace) and vars(value)
    ):
        return _map_attributes(change, copy.copy(value))
    return value


def _map_attributes(change: Callable[[Any], Any], value: Any) -> Any:
    """Changes a record in place, even one that is frozen or has slots."""
    names = getattr(value, "__dict__", None) or [each.name for each in dataclasses.fields(value)]
    for name in list(names):
        object.__setattr__(value, name, _map_tensors(change, getattr(value, name)))
    return value


def note_host_copy(moved: Any, original: Any) -> None:
    """Has `get_host_copy` give the tensor that another was moved from."""
    if isinstance(moved, torch.Tensor) and not moved.is_cpu:
        _HOST_COPIES[moved] = original, internals.version(moved)


def get_host_copy(tensor: Any) -> Any:
    """Gets the same values where reading them waits for no device; or else the tensor itself."""
    if tensor.is_cpu or tensor not in _HOST_COPIES:
        return tensor
    original, version = _HOST_COPIES[tensor]
    return original if version == internals.version(tensor) else tensor


def derive(function: Callable[[Any], Any], tensor: Any) -> Any:
    """Applies a function to a tensor, and to its host's copy, which then is the result's."""
    result, on_host = function(tensor), get_host_copy(tensor)
    if on_host is not tensor:
        note_host_copy(result, function(on_host))
    return result


def pick(values: Any, mask: Any) -> Any:
    """Gives `values[mask]`. With the mask on the host, that does not wait for the device."""
    if mask.is_cpu and not values.is_cpu:
        return values[on_device(mask.nonzero(as_tuple=True))]
    return values[mask]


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
    tensors += [leaf for leaf in internals.flatten(inputs)[0] if isinstance(leaf, torch.Tensor)]
    half = next((each for each in tensors if each.dtype in HALF.values()), None)
    return nullcontext() if half is None else torch.autocast(half.device.type, HALF[precision])


def call(model: Any, inputs: Any) -> Any:
    return model(**inputs) if isinstance(inputs, Mapping) else model(inputs)
