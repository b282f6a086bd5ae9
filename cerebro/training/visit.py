"""The rows that one hop trains or validates on."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice

from cerebro.data.loading.loader import DataLoader, Reading, Window, window_rows
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.view import View
from cerebro.events import Hop, Settings
from cerebro.layout import count_rows
from cerebro.seeds import derive_seed
from cerebro.training.frozen.outputs import block_rows
from cerebro.training.meter import Meter


@dataclass(frozen=True)
class Visit:
    """One trial's view of one partition, in the order that the search's seed gives it.

    Attributes:
        sharers: How many visits go over the partition at the same time. With several, a window's
            arrays may be theirs in common, and have more rows than its `order` names.
        meter: What its loop gives the model's gauges to, if anyone watches its steps.
        reading: What its latest pass has read.
        arrange: What each window passes through, which may put its rows in another order.
        most_batches: Where it ends early, as for a debugger.
    """

    loader: DataLoader
    view: View
    batch_size: int
    hop: Hop
    settings: Settings
    sharers: int = 1
    meter: Meter | None = None
    reading: Reading = field(default_factory=Reading)
    arrange: Callable[[Window], Window] | None = None
    most_batches: int | None = None

    @property
    def training(self) -> bool:
        return self.hop.kind == "train"

    def windows(self, in_blocks: bool = False) -> Generator[Window, None, None]:
        """Many batches at a time, for a framework that loops over them itself. Close it.

        `in_blocks` adds their fixed blocks, for kept outputs. It changes no row's place.
        """
        rows = block_rows(self.batch_size) if in_blocks else None
        seed = self.seed("rows") if self.settings.shuffle and self.training else None
        with closing(self._windows(seed, rows)) as read:
            windows: Iterator[Window] = read
            if self.most_batches:
                end = self.most_batches * self.batch_size
                windows = (replace(each, order=each.order[:end]) for each in islice(read, 1))
            yield from map(self.arrange, windows) if self.arrange else windows

    def cut_batches(self, in_blocks: bool = False) -> Generator[tuple[Window, Array], None, None]:
        """Each batch as a window, and the numbers of its rows in that. Close it."""
        with closing(self.windows(in_blocks)) as windows:
            for window in windows:
                for start in range(0, len(window.order), self.batch_size):
                    yield window, window.order[start : start + self.batch_size]

    def batches(self) -> Iterator[list[Array]]:
        """Yields each batch, as an array for each wire."""
        for window, rows in self.cut_batches():
            yield [array[rows] for array in window.arrays]

    def seed(self, purpose: str) -> int:
        return derive_hop_seed(self.settings, self.hop, purpose)

    @property
    def fits_one_window(self) -> bool:
        return self.stored_rows <= window_rows(self.view, self.batch_size)

    def count_rows(self) -> int:
        """How many rows the view keeps. A filter has them read, so call it before `windows`."""
        if self.view.keeps_all:
            return self.stored_rows
        return sum(len(window.order) for window in self._windows(None, None))

    def _windows(self, seed: int | None, block_rows: int | None) -> Generator[Window, None, None]:
        partition, epoch = (self.hop.split, self.hop.partition), self.hop.epoch
        return self.loader.windows(
            self.view,
            partition,
            self.batch_size,
            seed,
            block_rows,
            epoch,
            self.reading,
            self.sharers,
        )

    @property
    def stored_rows(self) -> int:
        split = self.loader.layout.split(self.hop.split)
        pieces = split.in_batches(self.batch_size).slice(self.hop.partition, self.hop.epoch)
        return count_rows(pieces)


def derive_hop_seed(settings: Settings, hop: Hop, purpose: str) -> int:
    """A seed for one hop. Validation draws alike for every trial and epoch, so scores compare."""
    if hop.split == "val":
        return derive_seed(settings.seed, purpose, "val", hop.partition)
    return derive_seed(settings.seed, purpose, hop.trial, hop.epoch, hop.partition)
