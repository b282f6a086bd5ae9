"""torch's process-wide settings, of which each trial has its own."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from cerebro.torch import internals
from cerebro.usercode.surroundings import Setting

_PRECISIONS = (
    # Each comes after those that it inherits from.
    "fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "cuda.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.rnn.fp32_precision",
    "mkldnn.matmul.fp32_precision",
)
_FLAGS = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "mkldnn.enabled",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
)


def _attribute(path: str) -> Setting:
    """The setting at this path under `torch.backends`."""
    place, _, name = f"backends.{path}".rpartition(".")
    owner = attrgetter(place)(torch)
    return Setting(partial(getattr, owner, name), partial(setattr, owner, name))


def _tolerate_mixing(read: Callable[[], Any], write: Callable[[Any], None]) -> Setting:
    """An older setting of precision. It is None while one of `_PRECISIONS` contradicts it."""

    def read_or_none() -> Any:
        try:
            return read()
        except RuntimeError:
            return None

    def write_if_known(value: Any) -> None:
        if value is not None:
            write(value)

    return Setting(read_or_none, write_if_known)


def _read_determinism() -> tuple[bool, bool]:
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warns


def _write_device(device: Any) -> None:
    """Naming the CPU would leave a mode on that slows every call."""
    if device.type == "cpu":
        internals.unset_default_device()
    else:
        torch.set_default_device(device)


def _flushes_denormals() -> bool:
    """torch does not tell, but the mode is the processor's, so Python's own floats show it."""
    return float.fromhex("0x1p-1022") / 2 == 0


SETTINGS = {
    "default_dtype": Setting(torch.get_default_dtype, torch.set_default_dtype),
    "default_device": Setting(torch.get_default_device, _write_device),
    "num_threads": Setting(torch.get_num_threads, torch.set_num_threads),
    "grad": Setting(torch.is_grad_enabled, torch.set_grad_enabled),
    "anomalies": Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "flush_denormal": Setting(_flushes_denormals, torch.set_flush_denormal),
    "deterministic": Setting(
        _read_determinism, lambda on: torch.use_deterministic_algorithms(on[0], warn_only=on[1])
    ),
    **{
        f"{kernel}_sdp": Setting(
            getattr(torch.backends.cuda, f"{kernel}_sdp_enabled"),
            getattr(torch.backends.cuda, f"enable_{kernel}_sdp"),
        )
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    },
    "float32_matmul_precision": _tolerate_mixing(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    ),
    "cudnn.allow_tf32": _tolerate_mixing(*_attribute("cudnn.allow_tf32")),
    **{path: _attribute(path) for path in _FLAGS},
}
if torch.__version__ >= "2.9":
    SETTINGS |= {path: _attribute(path) for path in _PRECISIONS}


def read_arithmetic() -> tuple[Any, ...]:
    """The settings that a module's outputs may depend on."""
    return tuple(
        each.read() for name, each in SETTINGS.items() if name not in ("grad", "anomalies")
    )
