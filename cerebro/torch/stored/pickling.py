"""Pickling a trained module. Saved pipelines and MLflow's models name `load_tensor` here."""

import io
from typing import Any

import torch
from torch.nn.utils import parametrize

from cerebro.data.tensors.decoding import Array
from cerebro.models.pickling import ModelPickler
from cerebro.torch.tensors import as_array, device, from_array


class TorchPickler(ModelPickler):
    """A pickler that also takes the modules which refuse to be pickled.

    A tensor goes as its own values, since its memory may be that of a whole table.
    """

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_quantized:
            return load_tensor, (as_array(value), value.dtype, value.is_cpu)
        if isinstance(value, torch.jit.ScriptModule):
            torch.jit.save(value, file := io.BytesIO())
            return torch.jit.load, (io.BytesIO(file.getvalue()), "cpu")
        if isinstance(value, torch.nn.Module) and parametrize.is_parametrized(value):
            return object.__new__, (type(value),), vars(value)
        return super().reducer_override(value)


def load_tensor(values: Array, dtype: Any, on_cpu: bool) -> Any:
    return from_array(values, dtype).to("cpu" if on_cpu else device())
