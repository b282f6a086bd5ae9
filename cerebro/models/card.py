"""The model card: the description that is stored beside a trained model.

The names of its fields, and of the classes inside it, are the stored format.
"""

import json
import sys
from dataclasses import dataclass
from typing import Any, ClassVar

from cerebro import layout
from cerebro.data.tensors import wiring
from cerebro.errors import ConfigError, Damaged
from cerebro.models import signature
from cerebro.models.signature import Signature
from cerebro.storage.formats import from_newer_release, require_format
from cerebro.storage.migrations.cards import upgrade_card
from cerebro.storage.records import Codec, UnknownName

FORMAT = 3

CARD_FILE = "card.json"
CHECK_ROWS_FILE = "probe.safetensors"
RAW_ROWS_FILE = "rows.safetensors"
CHANGES_FILE = "changes.safetensors"
PRETRAINED_FILE = "pretrained.zip"
ADAPTER_FILE = "adapter_model.safetensors"  # within that


@dataclass(frozen=True)
class ModelCard:
    """How a table's columns reach a model, and what its framework needs to load it."""

    stored_as: ClassVar[str] = "Card"

    signature: Signature
    batch_size: int
    flags: tuple[list[bool], list[bool]] | None = None  # which layers and weights are trainable
    probe_inputs: Any = None  # how the inputs of the check rows nest
    unsaved: str | None = None  # why the model has no file of its framework's own
    backend: str | None = None  # the framework's own, in training
    framework: str = ""  # its name, which is filled in as the model is stored
    attributes: Any = None  # the settings that training changed, by their layer's number
    filtered: bool | None = None  # whether a row_filter chose its rows
    stateful: bool | None = None  # whether a row's prediction depends on the rows before it
    summarized: bool | None = None  # whether its builder read the summary
    format: int = FORMAT  # of the model's whole folder

    def require_stateless(self, use: str) -> None:
        """Refuses a stateful model for a `use` that would predict a table's parts apart."""
        if self.stateful:
            raise ConfigError(
                f"The model is stateful, so it must meet a table's rows in order, which {use} does "
                "not ensure. Use a pandas DataFrame, an Arrow table or a path."
            )

    def require_columns(self, use: str) -> None:
        """Refuses a model of a data set's items for a `use` that would feed it columns."""
        if self.signature.items:
            raise ConfigError(
                f"{use} needs a model that takes a table's columns, and this one was trained on a "
                "data set. Call transform on a data set, or use the module that .torch() gives. "
                "For a model of Hugging Face's, call save_pretrained."
            )

    def dumps(self) -> bytes:
        return _codec().dumps(self)

    @staticmethod
    def loads(content: bytes, path: str = CARD_FILE) -> "ModelCard":
        try:
            fields = dict(json.loads(content))
            require_format(path, fields["format"], FORMAT)
            if fields["format"] < FORMAT:
                content = json.dumps(upgrade_card(fields)).encode()
            card: ModelCard = _codec().loads(content)
        except UnknownName as unknown:
            raise from_newer_release(path, unknown.args) from None
        except (KeyError, TypeError, ValueError) as error:
            raise Damaged(f"{path} is damaged: {error}.") from None
        return card


def _codec() -> Codec:
    return Codec(sys.modules[__name__], signature, wiring, layout)
