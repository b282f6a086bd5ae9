"""A few rows and a trained model's outputs for them, which prove a later load right."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.models import arrays
from cerebro.models.signature import Signature

CHECK_ROWS = 4
MOST_VALUES = 4096
"""Of a larger output, such as a vocabulary's logits, only so many values are stored."""

TOLERANCE, HALF_TOLERANCE = 5e-3, 5e-2
"""How far outputs may differ, as a share of the largest. Half-precision kernels differ by 2%."""


@dataclass(frozen=True)
class CheckRows:
    """An array for each of the model's inputs and outputs. A random model has no `outputs`."""

    inputs: list[Array]
    outputs: list[Array]

    @classmethod
    def loads(cls, content: bytes) -> "CheckRows":
        values = arrays.loads(content)
        return cls(_unpack(values), values.get("outputs", []))

    def dumps(self) -> bytes:
        return arrays.dumps(_pack(self.inputs) | {"outputs": [*map(thin, self.outputs)]})

    def decode_text(self, signature: Signature) -> "CheckRows":
        """Decodes each column of text from its bytes. The inputs must be the signature's wires."""
        decode: Any = np.frompyfunc(bytes.decode, 1, 1)
        inputs = []
        for array, wire in zip(self.inputs, signature.wires, strict=False):
            is_text = array.dtype == object and signature.columns[wire.columns[0]].dtype != "bytes"
            inputs.append(decode(array) if is_text else array)
        return CheckRows(inputs, self.outputs)

    def agree(self, outputs: Sequence[Array], tolerance: float = TOLERANCE) -> bool:
        """Whether `outputs` differ from these by no more than another device's rounding."""
        pairs = zip(outputs, self.outputs, strict=False)
        if any(given.shape != stored.shape for given, stored in pairs):
            outputs = [*map(thin, outputs)]
        if [output.shape for output in outputs] != [output.shape for output in self.outputs]:
            return False
        return all(
            np.allclose(given, stored, rtol=0, atol=tolerance * _find_scale(stored), equal_nan=True)
            for given, stored in zip(outputs, self.outputs, strict=True)
        )


def thin(output: Array) -> Array:
    """Picks `MOST_VALUES` of a large output's values, from all over it."""
    if output.size <= MOST_VALUES:
        return output
    places = np.arange(MOST_VALUES, dtype="int64") * 2_654_435_761 % output.size  # a large prime
    return np.asarray(output.flat[places])


def _find_scale(values: Array) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=1e-6))


def _pack(inputs: list[Array]) -> arrays.Values:
    """Turns the inputs into arrays that can be stored.

    Safetensors has no strings, so one's length stands in its place, and its bytes apart.
    """
    packed = {"inputs": list(inputs)}
    for number, leaf in enumerate(inputs):
        if leaf.dtype == object:
            texts = [text.encode() if isinstance(text, str) else text for text in leaf.ravel()]
            packed["inputs"][number] = np.array([*map(len, texts)]).reshape(leaf.shape)
            packed[f"text{number}"] = [np.frombuffer(b"".join(texts), "uint8")]
    return packed


def _unpack(stored: arrays.Values) -> list[Array]:
    inputs = list(stored["inputs"])
    for number, lengths in enumerate(inputs):
        for content in stored.get(f"text{number}", ()):
            texts = [part.tobytes() for part in np.split(content, np.cumsum(lengths)[:-1])]
            inputs[number] = np.array(texts, object).reshape(lengths.shape)
    return inputs
