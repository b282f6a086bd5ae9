"""The version that each stored file carries, and refusing what a later release wrote."""

import json
from collections.abc import Iterable
from typing import Any

from cerebro.checks import listed
from cerebro.errors import Damaged, StoreError
from cerebro.storage.checksums import sealed, unsealed
from cerebro.storage.migrations.headers import predates_checksums

FORMAT = 3
"""The newest version. A kind of file that has not changed since an earlier one keeps that."""


class NewerRelease(StoreError):
    """A later release stored something that this one cannot read."""


def require_format(what: str, found: object, known: int) -> None:
    if found not in range(1, known + 1):
        raise NewerRelease(
            f"{what} has format {found}, and this release reads format {known}. Upgrade "
            "cerebro-hopper to open it."
        )


def require_known(what: str, names: Iterable[str], known: Iterable[str]) -> None:
    if unknown := sorted(set(names).difference(known)):
        raise from_newer_release(what, unknown)


def from_newer_release(what: str, unknown: Iterable[str]) -> NewerRelease:
    return NewerRelease(
        f"{what} has {listed(unknown)}, which this release does not know, so it seems to be from "
        "a newer one. Upgrade cerebro-hopper to open it."
    )


def dump_header(fields: dict[str, Any]) -> bytes:
    """A JSON object that states its format, and carries its checksum."""
    return sealed(json.dumps({"format": FORMAT, **fields}, separators=(",", ":")).encode())


def load_header(what: str, content: bytes) -> dict[str, Any]:
    """The fields that `dump_header` was given, with the format."""
    record = unsealed(content)
    try:
        fields = dict(json.loads(record or content))
    except (TypeError, ValueError):
        raise Damaged(f"{what} is damaged: it is not the JSON that Cerebro wrote.") from None
    version = fields.get("format")
    if isinstance(version, int) and version > FORMAT:  # which may have another kind of checksum
        require_format(what, version, FORMAT)
    if record is None and not predates_checksums(fields):
        raise Damaged(f"{what} is damaged: it does not match its checksum.")
    return fields
