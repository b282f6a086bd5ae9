"""Reading and writing a checkpoint's files, and knowing that they are whole."""

from collections.abc import Mapping, Sequence
from typing import IO, cast

from cerebro.errors import Damaged
from cerebro.events import Checkpoint
from cerebro.storage.checksums import verified
from cerebro.storage.retry import with_retries
from cerebro.storage.search_folder import SearchFolder
from cerebro.storage.volumes import direct
from cerebro.storage.volumes.pieces import Pieces

LARGE_BYTES = 4 << 20
"""From this size on, a state moves in the background, and with as few copies as can be."""


class DamagedCheckpoint(Damaged):
    """A trial's checkpoint cannot be read. The trial may go back to an earlier one."""


def join_pieces(pieces: Sequence[memoryview]) -> bytes | Pieces:
    """A file's content. The pieces of a large one are not copied."""
    content = Pieces(pieces)
    return content if len(content) >= LARGE_BYTES else bytes(content)


def write_checkpoint_file(folder: SearchFolder, file: str, content: bytes | Pieces) -> None:
    folder.store.write(folder.path(file), cast("bytes | IO[bytes]", content))


def read_checkpoint_file(
    folder: SearchFolder, checkpoint: Checkpoint, file: str, relayed: Mapping[str, bytes]
) -> bytes:
    """One of a checkpoint's two files. `relayed` has those that came through the driver."""
    path, expected = folder.path(file), checkpoint.checksums[file]
    try:
        return verified(path, relayed[file] if file in relayed else folder.read(file), expected)
    except Damaged as damage:
        raise DamagedCheckpoint(str(damage)) from None


def read_variables(
    folder: SearchFolder, checkpoint: Checkpoint, relayed: Mapping[str, bytes]
) -> bytes | memoryview:
    """A checkpoint's variables. Large ones in a local folder come as memory that may be changed."""
    file, expected = checkpoint.variables, checkpoint.variables_checksum
    if file in relayed or not folder.store.is_local:
        return read_checkpoint_file(folder, checkpoint, file, relayed)
    path = folder.path(file)

    def attempt() -> bytes | memoryview:
        handle = folder.store.volume.open(path)
        size = handle.size()
        return direct.read(path, size) if size >= LARGE_BYTES else handle.read_at(size, 0)

    try:
        return verified(path, with_retries(f"read {path}", attempt, path), expected)
    except Damaged as damage:
        raise DamagedCheckpoint(str(damage)) from None
