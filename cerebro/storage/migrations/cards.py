"""The model cards of formats 1 and 2."""

from typing import Any


def upgrade_card(fields: dict[str, Any]) -> dict[str, Any]:
    """Spells out, in a card's JSON, the Keras and the TensorFlow that went without saying."""
    framework = fields.get("framework") or "keras"
    backend = fields.get("backend")
    if framework == "keras" and not backend:
        backend = "tensorflow"
    return fields | {"framework": framework, "backend": backend}
