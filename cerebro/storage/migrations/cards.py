"""The model cards and model folders of formats 1 and 2."""

from typing import Any

from cerebro.storage.search_folder import SearchFolder


def upgrade_card(fields: dict[str, Any]) -> dict[str, Any]:
    """Spells out, in a card's JSON, the Keras and the TensorFlow that went without saying."""
    framework = fields.get("framework") or "keras"
    backend = fields.get("backend")
    if framework == "keras" and not backend:
        backend = "tensorflow"
    return fields | {"framework": framework, "backend": backend}


def list_unchecked_files(folder: SearchFolder, name: str) -> dict[str, None]:
    """Lists the files of a model of format 1, whose journal has no checksums to list them by."""
    files = "card.json", "model.keras", "probe.safetensors"
    return dict.fromkeys(file for file in files if folder.exists(f"{name}/{file}"))
