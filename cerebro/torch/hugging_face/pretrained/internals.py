"""Every use of a private part of transformers, in loading and saving a pretrained model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, modeling_utils

_READER = "_load_pretrained_model"
_CHOICES = ("dtype", "dtype_plan", "device_map", "weight_mapping")
_NOTES = ("_is_hf_initialized", "_weight_conversions")

Read = Callable[[], Any]
"""Reads a checkpoint's weights into an empty model, and gives a report of that."""


def can_intercept_reading() -> bool:
    """Whether this release of transformers reads a checkpoint as `intercept_reading` expects."""
    options = getattr(getattr(modeling_utils, "LoadStateDictConfig", None), "__annotations__", {})
    is_known = {"hf_quantizer", *_CHOICES} <= options.keys()
    return is_known and isinstance(vars(PreTrainedModel).get(_READER), staticmethod)


@contextmanager
def intercept_reading(handle: Callable[[Read, Any, str], Any]) -> Iterator[None]:
    """Has `from_pretrained` call `handle(read, model, key)` where it would read the weights.

    Calls with one key would give their models the same tensors. The rest of `from_pretrained` is
    as ever: it makes the layers before, and draws the weights that the checkpoint lacks after.
    """
    usual = vars(PreTrainedModel)[_READER]

    def read_or_handle(*args: Any, **kwargs: Any) -> Any:
        read = partial(usual, *args, **kwargs)
        key = _make_key(*args) if len(args) == 4 and not kwargs else None
        return handle(read, args[0], key) if key else read()

    setattr(PreTrainedModel, _READER, staticmethod(read_or_handle))
    try:
        yield
    finally:
        setattr(PreTrainedModel, _READER, usual)


def _make_key(model: Any, given: Any, files: list[str] | None, options: Any) -> str | None:
    """Gives None where reading may do more to the model than set its tensors."""
    quantization = options.hf_quantizer and options.hf_quantizer.quantization_config
    if given is not None or not files or "disk" in (options.device_map or {}).values():
        return None
    if quantization and quantization.quant_method != "bitsandbytes":
        return None
    empty = model.state_dict()
    if any(name.endswith("_extra_state") for name in empty):
        return None
    versions = [(file, file.stat().st_mtime_ns, file.stat().st_size) for file in map(Path, files)]
    forms = [(name, each.dtype, each.shape) for name, each in empty.items()]
    choices = [getattr(options, name) for name in _CHOICES]
    return repr((type(model), versions, forms, choices, quantization))


def read_notes(module: Any) -> dict[str, Any]:
    """Gives the attributes that reading a checkpoint has set on a module."""
    return {name: vars(module)[name] for name in _NOTES if name in vars(module)}


def was_read(parameter: Any) -> bool:
    """Whether the parameter came from a checkpoint."""
    return bool(getattr(parameter, "_is_hf_initialized", False))


def unwrap_compiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)
