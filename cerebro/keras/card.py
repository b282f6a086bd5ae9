"""The description that is stored beside a trained model. Reading it needs no Keras.

The names of the classes and fields in a `Card` are the stored format.
"""

import json
import sys
from dataclasses import dataclass
from typing import Any

from cerebro import layout
from cerebro.data import wiring
from cerebro.errors import Damaged
from cerebro.keras import signature
from cerebro.keras.signature import Signature
from cerebro.storage.formats import from_newer_release, require_format
from cerebro.storage.records import Codec, UnknownName

FORMAT = 1

CARD = "card.json"
ARCHIVE = "model.keras"
PROBE = "probe.safetensors"


@dataclass(frozen=True)
class Card:
    signature: Signature
    batch_size: int
    flags: tuple[list[bool], list[bool]]  # which layers, and which weights, are trainable
    probe_inputs: Any  # how the probe's inputs nest; None if there is no probe
    unsaved: str | None  # why there is no archive
    backend: str = "tensorflow"  # Keras's, in training
    format: int = FORMAT  # of the model's whole folder

    def dumps(self) -> bytes:
        return _codec().dumps(self)

    @staticmethod
    def loads(content: bytes, path: str = CARD) -> "Card":
        try:
            require_format(path, dict(json.loads(content))["format"], FORMAT)
            card: Card = _codec().loads(content)
        except UnknownName as unknown:
            raise from_newer_release(path, unknown.args) from None
        except (KeyError, TypeError, ValueError) as error:
            raise Damaged(f"{path} is damaged: {error}.") from None
        return card


def _codec() -> Codec:
    return Codec(sys.modules[__name__], signature, wiring, layout)
