"""Checksums of stored files, and JSON records that carry their own."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

import xxhash

from cerebro.errors import Damaged

Content = TypeVar("Content", bound=bytes | memoryview)

_KEY = b',"#":"'
_SEAL_BYTES = len(_KEY) + 16 + len(b'"}')


def checksum(content: bytes | memoryview, seed: int = 0) -> str:
    """XXH3 as 16 hex digits. It runs at about the speed of memory."""
    return xxhash.xxh3_64_hexdigest(content, seed)


def checksum_pieces(pieces: Iterable[memoryview]) -> str:
    """The `checksum` that the pieces would have if they were joined."""
    digest = xxhash.xxh3_64()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def checksums(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: checksum(content) for name, content in files.items()}


def verified(path: str, content: Content, expected: str | None) -> Content:
    """Return `content`, unless it differs from the checksum that is `expected` of it."""
    if expected is not None and checksum(content) != expected:
        raise Damaged(f"{path} is damaged: it does not match its checksum.")
    return content


def sealed(record: bytes, position: int = 0) -> bytes:
    """A JSON object with one more key, "#": the checksum of what stands before it.

    Its `position` in a sequence counts too, so a record that is lost or moved shows.
    """
    body = record.removesuffix(b"}")
    return b'%s%s%s"}' % (body, _KEY, checksum(body, position).encode())


def unsealed(line: bytes, position: int = 0) -> bytes | None:
    """The record that `sealed` made this line of; None if there is none."""
    record = line[:-_SEAL_BYTES] + b"}"
    return record if sealed(record, position) == line else None


def require_sealed(line: bytes, position: int) -> bytes:
    """As `unsealed`, but it raises ValueError for a line that is damaged."""
    record = unsealed(line, position)
    if record is None:
        raise ValueError("it does not match its checksum")
    return record
