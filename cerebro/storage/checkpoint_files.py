"""Reading a checkpoint's files, and knowing that they are whole."""

import pickletools
from collections import deque
from collections.abc import Mapping

import safetensors

from cerebro.errors import Damaged
from cerebro.events import Checkpoint
from cerebro.storage.checksums import verified
from cerebro.storage.search_folder import SearchFolder


class DamagedCheckpoint(Damaged):
    """A trial's checkpoint cannot be read. The trial may go back to an earlier one."""


def read_checkpoint_file(
    folder: SearchFolder, checkpoint: Checkpoint, file: str, relayed: Mapping[str, bytes]
) -> bytes:
    """One of a checkpoint's two files. `relayed` has those that came through the driver."""
    path, expected = folder.path(file), checkpoint.checksums[file]
    try:
        content = verified(path, relayed[file] if file in relayed else folder.read(file), expected)
    except Damaged as damage:
        raise DamagedCheckpoint(str(damage)) from None
    try:
        if expected is None and file == checkpoint.variables:  # format 1: only its form can tell
            safetensors.deserialize(content)  # type: ignore[no-untyped-call]
        elif expected is None:
            deque(pickletools.genops(content), maxlen=0)
    except (safetensors.SafetensorError, ValueError) as error:
        raise DamagedCheckpoint(f"{path} is damaged: {error}.") from None
    return content
