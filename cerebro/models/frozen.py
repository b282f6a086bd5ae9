"""Frozen weights in a store: once each, by content, with references to them in other files.

They lie in their search's own folder, so deleting one search never breaks another.
"""

import secrets
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, NamedTuple, cast

import numpy as np
import safetensors
import xxhash

from cerebro.data.tensors.decoding import Array
from cerebro.errors import Damaged
from cerebro.models import arrays
from cerebro.models.arrays import Values
from cerebro.storage.checkpoint_files import join_pieces
from cerebro.storage.search_folder import FROZEN_FOLDER, SearchFolder

GROUP = "frozen"
"""The group of `Values` that refers to frozen weights, which "weights" then leaves out."""

THIN = ".thin"
"""Ends the name of a model's file from which the frozen weights have been cut."""

_THREADS = 16
_LEAST_CUT = 16 << 10  # each cut costs a search of the whole file

References = dict[int, str]
"""Digests of frozen weights, by their positions in a model or their offsets in a file."""


def digest_weight(weight: Array) -> str:
    """XXH3, of 128 bits, of the type, the shape and the values."""
    dtype = "uint16" if weight.dtype.name == "bfloat16" else weight.dtype.name  # as it is stored
    digest = xxhash.xxh3_128(f"{dtype} {weight.shape}".encode())
    digest.update(_view_bytes(weight))
    return digest.hexdigest()


class FrozenFiles:
    """A search's frozen weights, as a file each.

    Args:
        spares: Gives weights from elsewhere, among which may be one whose file is damaged.
    """

    def __init__(self, folder: SearchFolder, spares: Callable[[], Iterable[Array]] = tuple) -> None:
        self._folder, self._spares = folder, spares

    def write(self, weights: Mapping[str, Array]) -> None:
        """Makes these weights, given by their digests, durable."""
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(self._write, weights, weights.values()))

    def read(self, digests: Iterable[str]) -> dict[str, Array]:
        """Reads weights by their digests. Raises `Damaged` for one that has no sound copy."""
        wanted = list(dict.fromkeys(digests))
        with ThreadPoolExecutor(_THREADS) as threads:
            found = dict(zip(wanted, threads.map(self._read, wanted), strict=True))
        sound = {digest: weight for digest, weight in found.items() if weight is not None}
        if len(sound) < len(wanted):
            sound = {digest_weight(weight): weight for weight in self._spares()} | sound
        lost = next((digest for digest in wanted if digest not in sound), None)
        if lost:
            raise Damaged(
                f"{self._path(lost)}, a frozen weight, is missing or does not match its name."
            )
        return sound

    def _write(self, digest: str, weight: Array) -> None:
        store, path = self._folder.store, self._path(digest)
        entry = store.entry(path)
        if entry is None or entry.size <= weight.nbytes:
            partial = f"{path}.{secrets.token_hex(4)}.partial"  # other workers may write it too
            content = join_pieces(arrays.pieces({"weights": [weight]}))
            store.write(partial, cast("bytes | IO[bytes]", content))
            store.move(partial, path)

    def _read(self, digest: str) -> Array | None:
        content = self._folder.store.read_if_present(self._path(digest))
        with suppress(safetensors.SafetensorError, KeyError, ValueError):
            weight = arrays.loads(content or b"")["weights"][0]
            return weight if digest_weight(weight) == digest else None
        return None

    def _path(self, digest: str) -> str:
        return self._folder.path(f"{FROZEN_FOLDER}/{digest}.safetensors")


def pack_references(references: References) -> list[Array]:
    """The references as a group of `Values`: their numbers, and their digests' bytes."""
    numbers = sorted(references)
    digests = np.frombuffer(bytes.fromhex("".join(references[n] for n in numbers)), "uint8")
    return [np.array(numbers, "int64"), digests.reshape(-1, 16)] if numbers else []


def read_references(values: Values) -> References:
    numbers, digests = values.get(GROUP) or ((), ())
    return {int(n): digest.tobytes().hex() for n, digest in zip(numbers, digests, strict=True)}


def restore_variables(content: bytes, files: FrozenFiles) -> bytes:
    """Puts the frozen weights in their places among a checkpoint's variables."""
    values = arrays.loads(content)
    references = read_references(values)
    if not references:
        return content
    frozen, weights = files.read(references.values()), values.setdefault("weights", [])
    for position, digest in references.items():
        weights.insert(position, frozen[digest])
    del values[GROUP]
    return arrays.dumps(values)


class Gap(NamedTuple):
    """The place of a frozen weight in a thin file."""

    digest: str
    nbytes: int


def join_thin(parts: Iterable[bytes | memoryview | Gap]) -> bytes:
    """Makes the thin file of the content that has these parts, one after another."""
    references, rest, end = {}, [], 0
    for part in parts:
        if isinstance(part, Gap):
            references[end] = part.digest
        else:
            rest.append(part)
        end += part.nbytes if isinstance(part, Gap) else len(part)
    remainder = np.frombuffer(b"".join(rest), "uint8")
    return arrays.dumps({"rest": [remainder], GROUP: pack_references(references)})


def thin_out(content: bytes, frozen: Iterable[tuple[str, Array]]) -> bytes | None:
    """Cuts the bytes of these weights out of a model's file. Gives None if it has none of them.

    A file such as `.keras` holds a weight's bytes as they are, so this needs no framework, and
    neither does `restore_file`. A weight that is not found stays in the file.
    """
    cuts: list[tuple[int, int, str]] = []
    latest: dict[str, int] = {}  # for a weight that the model has several times
    for digest, weight in frozen:
        if weight.nbytes >= _LEAST_CUT:
            start = _find_bytes(content, _view_bytes(weight), latest.get(digest, 0))
            if start >= 0:
                latest[digest] = start + weight.nbytes
                cuts.append((start, latest[digest], digest))
    parts: list[bytes | Gap] = []
    end = 0
    for start, stop, digest in sorted(cuts):
        if start >= end:  # zeros may be found within other zeros
            parts += [content[end:start], Gap(digest, stop - start)]
            end = stop
    return join_thin([*parts, content[end:]]) if parts else None


def _find_bytes(content: bytes, wanted: memoryview, start: int) -> int:
    """Does what `content.find` does, which is slow to prepare a search for many bytes."""
    start = content.find(wanted[:256], start)
    if start < 0 or content.startswith(wanted, start):
        return start
    return content.find(wanted, start)


def restore_file(thin: bytes, files: FrozenFiles) -> bytes:
    """Gives the very bytes that a thin file was made of."""
    values = arrays.loads(thin)
    references, rest = read_references(values), _view_bytes(values["rest"][0])
    frozen, parts, end = files.read(references.values()), [], 0
    for start, digest in references.items():
        parts += [rest[: start - end], _view_bytes(frozen[digest])]
        rest, end = rest[start - end :], start + frozen[digest].nbytes
    return b"".join([*parts, rest])


def _view_bytes(weight: Array) -> memoryview:
    return np.ascontiguousarray(weight).reshape(-1).view("uint8").data
