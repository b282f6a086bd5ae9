"""The parameter server of one data-parallel epoch: a message in, replies out."""

from collections.abc import Mapping, Sequence

import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.parallel import rules
from cerebro.parallel.modes import MODES, Mode
from cerebro.parallel.protocol import Done, Merged, Opening, Push, Start


class ParameterServer:
    """Starts a team together, applies its mode to each push, and merges the copies at the end.

    It takes one message at a time, which is the lock of the modes that need one.
    """

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._ready = 0
        self._mode: Mode | None = None
        self._handover: object = None
        self._done: dict[int, Done] = {}

    @property
    def finished(self) -> bool:
        return len(self._done) == self._workers

    def hear(self, rank: int, message: object) -> Mapping[int, object]:
        """Takes one worker's message, and gives the replies, by rank."""
        with np.errstate(all="ignore"):  # a trial that diverges is failed by its loss
            if isinstance(message, Push | Done):
                assert self._mode is not None
                if isinstance(message, Push):
                    return self._mode.push(rank, message)
                self._done[rank], replies = message, self._mode.leave(rank)
                return {0: self._merged(self._mode)} if self.finished else replies
        if isinstance(message, Opening):
            settings, self._handover = message.settings, message.handover
            self._mode = MODES[settings.mode](
                settings, self._workers, message.weights, message.memory
            )
        self._ready += 1
        if self._ready < self._workers:
            return {}
        return dict.fromkeys(range(self._workers), Start(self._handover)) | {0: Start(None)}

    def _merged(self, mode: Mode) -> Merged:
        done = [self._done[rank] for rank in range(self._workers)]
        busy = [each for each in done if each.rows] or done  # an idle optimizer may have no state
        rows = [each.rows for each in busy]
        averaged = [_mean(parts, rows) for parts in zip(*(d.averaged for d in busy), strict=True)]
        return Merged(mode.c, mode.memory, averaged, [each.tallies for each in done])


def _mean(parts: Sequence[Array], rows: Sequence[int]) -> Array:
    """The copies' mean, weighted by rows.

    What no copy changed stays exact. A count, such as of steps, is that of the busiest copy.
    """
    busiest = parts[rows.index(max(rows))]
    if busiest.dtype.kind in "biuOS" or all(np.array_equal(part, busiest) for part in parts):
        return busiest
    return rules.average([part.astype("float64") for part in parts], rows).astype(busiest.dtype)
