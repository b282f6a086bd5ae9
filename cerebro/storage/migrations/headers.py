"""The JSON headers of format 1: of journal segments, manifests, job files and notes."""

from typing import Any


def predates_checksums(fields: dict[str, Any]) -> bool:
    """Whether format 1 wrote this header. Not all of its headers state their format."""
    return "#" not in fields and fields.get("format", 1) == 1
