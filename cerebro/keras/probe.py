"""A few rows and a trained model's answers to them, which prove a later load right."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from cerebro.data.decoding import Array
from cerebro.keras import engines, internals, variables
from cerebro.keras.signature import fill


@dataclass(frozen=True)
class Probe:
    """It has no `outputs` if the model's are random."""

    inputs: Any
    outputs: list[Array]

    @classmethod
    def of(cls, model: Any, inputs: Any) -> "Probe":
        """The calls may move the model's seeds or its recurrent state."""
        first, second = respond(model, inputs), respond(model, inputs)
        return cls(inputs, first if variables.same(first, second) else [])

    @classmethod
    def loads(cls, content: bytes, nesting: Any) -> "Probe":
        values = variables.loads(content)
        return cls(fill(nesting, _unpacked(values)), values.get("outputs", []))

    def dumps(self) -> bytes:
        leaves = [np.asarray(leaf) for leaf in keras.tree.flatten(self.inputs)]
        return variables.dumps(_packed(leaves) | {"outputs": self.outputs})

    @property
    def nesting(self) -> Any:
        """The structure of `inputs`, which `dumps` leaves out."""
        numbers = range(len(keras.tree.flatten(self.inputs)))
        return fill(keras.tree.pack_sequence_as(self.inputs, numbers), numbers)

    def refutes(self, model: Any) -> bool:
        """Whether the model answers otherwise, by more than another device's rounding."""
        if not self.outputs:
            return False
        given = respond(model, self.inputs)
        dtypes = {layer.compute_dtype for layer in internals.all_layers(model)}
        tolerance = 5e-2 if dtypes & {"float16", "bfloat16"} else 5e-3
        return not variables.fits(given, self.outputs) or not all(
            np.allclose(answer, stored, rtol=0, atol=tolerance * _scale(stored), equal_nan=True)
            for answer, stored in zip(given, self.outputs, strict=True)
        )


def respond(model: Any, inputs: Any) -> list[Any]:
    outputs = engines.current().respond(model, inputs)
    return [np.asarray(output).astype("float32") for output in keras.tree.flatten(outputs)]


def _scale(values: Any) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=1e-6))


def _packed(inputs: list[Any]) -> variables.Values:
    """Safetensors has no strings, so one's length stands in its place, and its bytes apart."""
    packed = {"inputs": list(inputs)}
    for number, leaf in enumerate(inputs):
        if leaf.dtype == object:
            texts = [text.encode() if isinstance(text, str) else text for text in leaf.ravel()]
            packed["inputs"][number] = np.array([*map(len, texts)]).reshape(leaf.shape)
            packed[f"text{number}"] = [np.frombuffer(b"".join(texts), "uint8")]
    return packed


def _unpacked(probe: variables.Values) -> list[Any]:
    inputs = list(probe["inputs"])
    for number, lengths in enumerate(inputs):
        for content in probe.get(f"text{number}", ()):
            texts = [part.tobytes() for part in np.split(content, np.cumsum(lengths)[:-1])]
            inputs[number] = np.array(texts, object).reshape(lengths.shape)
    return inputs
