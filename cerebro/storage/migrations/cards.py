"""The model cards and model folders of formats 1 and 2."""

import operator
from typing import Any

from cerebro.storage.search_folder import SearchFolder


def upgrade_card(fields: dict[str, Any]) -> dict[str, Any]:
    """Spells out, in a card's JSON, the Keras and the TensorFlow that went without saying."""
    framework = fields.get("framework") or "keras"
    backend = fields.get("backend")
    if framework == "keras" and not backend:
        backend = "tensorflow"
    _mark_cut_rows(fields["signature"])
    return fields | {"framework": framework, "backend": backend}


def _mark_cut_rows(signature: dict[str, Any]) -> None:
    """A model that was trained on rows that were cut goes on cutting them, as with `truncate`."""
    columns = signature["columns"]
    columns = dict(columns["items"]) if columns.get("$") == "dict" else columns
    for wire in (wire for wire in signature["wires"]["items"] if wire.get("padded_to")):
        longest = columns[wire["columns"]["items"][0]]["shape"]["items"]
        if any(map(operator.gt, longest, wire["padded_to"]["items"])):
            wire["truncates"] = True


def list_unchecked_files(folder: SearchFolder, name: str) -> dict[str, None]:
    """Lists the files of a model of format 1, whose journal has no checksums to list them by."""
    files = "card.json", "model.keras", "probe.safetensors"
    return dict.fromkeys(file for file in files if folder.exists(f"{name}/{file}"))
