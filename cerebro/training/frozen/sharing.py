"""All that the trials of one search share within one process."""

import logging
from collections.abc import Hashable
from typing import Any

from cerebro.data.loading.loader import DataLoader
from cerebro.events import Settings
from cerebro.models.frozen import FrozenFiles
from cerebro.storage.search_folder import SearchFolder
from cerebro.training.frozen.outputs import KeptOutputs
from cerebro.training.frozen.weights import WeightPool

_log = logging.getLogger("cerebro.sharing")  # a worker passes it on to the driver


class Sharing:
    """Frozen weights, and frozen layers' outputs. With no `folder`, as in a replay, it stores none.

    Attributes:
        outputs: None in a search that began before outputs were kept, and must round as it did.
        by_name: How a trial numbers its `SharedObjects`.
        findings: Whatever a framework has found out about a frozen part, for the next trial.
    """

    def __init__(
        self, loader: DataLoader, settings: Settings, folder: SearchFolder | None = None
    ) -> None:
        options, keeps_outputs = loader.options, settings.keeps_outputs
        self.by_name = settings.format > 2
        budgets = options.memory_bytes // 4, options.disk_bytes
        self.weights = WeightPool(FrozenFiles(folder) if folder else None)
        self.outputs = KeptOutputs(*budgets, loader.store.scratch_file) if keeps_outputs else None
        self.findings: dict[Hashable, Any] = {}
        self._said: set[str] = set()

    def say(self, text: str) -> None:
        """Tells the user, once in a search, what is shared or why nothing is."""
        if text not in self._said:
            self._said.add(text)
            _log.info(text)
