"""All that the trials of one search share within one process."""

import copy
import logging
from collections.abc import Hashable
from typing import Any

from cerebro.data.loading.loader import DataLoader
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.view import View
from cerebro.errors import DataError
from cerebro.events import Settings
from cerebro.layout import Partition, count_rows
from cerebro.models.frozen import FrozenFiles
from cerebro.storage.search_folder import SearchFolder
from cerebro.training.frozen.outputs import KeptOutputs
from cerebro.training.frozen.weights import WeightPool

_log = logging.getLogger("cerebro.sharing")  # a worker passes it on to the driver

_MOST_SAMPLES = 16


class Sharing:
    """Frozen weights, and frozen layers' outputs. With no `folder`, as in a replay, it stores none.

    Attributes:
        outputs: Set it to None to keep none.
        findings: Whatever a framework has found out about a frozen part, for the next trial.
        bases: By framework, what it has loaded for one build and keeps for the next.
        settings: The search's. They say whether trials may share a compiled step, and for how long.
    """

    def __init__(self, loader: DataLoader, folder: SearchFolder | None = None) -> None:
        options = loader.options
        budgets = options.memory_bytes // 4, options.disk_bytes
        self.weights = WeightPool(FrozenFiles(folder) if folder else None)
        self.outputs: KeptOutputs | None = KeptOutputs(*budgets, loader.store.scratch_file)
        self.findings: dict[Hashable, Any] = {}
        self.bases: dict[str, Any] = {}
        self.settings = Settings(fuse=False)
        self._said: set[str] = set()
        self._loader = loader
        self._samples: dict[Hashable, list[Array]] = {}

    def sample(self, view: View, rows: int) -> list[Array]:
        """Copies up to so many of the first training rows, as an array for each wire.

        They are the same rows in every process, so that all bind a trial's model alike. Raises a
        DataError if the view keeps no row.
        """
        key = view.key, rows
        if key not in self._samples:
            if len(self._samples) == _MOST_SAMPLES:
                del self._samples[next(iter(self._samples))]
            self._samples[key] = [each.copy() for each in self._loader.sample(view, 0, rows)]
        if not self._samples[key]:
            raise DataError(f"{view.describe_filters()} left no training rows.")
        return [each.copy() for each in self._samples[key]]

    def with_loader(self, loader: DataLoader) -> "Sharing":
        """The sharing of a trial that reads data sets, whose items may differ in every epoch."""
        own = copy.copy(self)
        own._loader, own._samples, own.outputs = loader, {}, None
        return own

    def count_rows(self, view: View, pieces: Partition) -> int:
        """Counts how many of these training rows a view keeps. A filter has them read, once."""
        if view.keeps_all:
            return count_rows(pieces)
        key = "kept rows", view.rows_key, pieces
        if key not in self.findings:
            self.findings[key] = self._loader.count_kept(view, pieces)
        return int(self.findings[key])

    def say(self, text: str) -> None:
        """Tells the user, once in a search, what is shared or why nothing is."""
        if text not in self._said:
            self._said.add(text)
            _log.info(text)
