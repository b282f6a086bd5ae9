"""The rows that a Trainer meets, as the items that its own data set would hold."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from typing import Any

from cerebro.data.loading.indexed import holds_items, read_items
from cerebro.data.loading.loader import DataLoader
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.view import View
from cerebro.errors import ConfigError
from cerebro.models.signature import Signature
from cerebro.torch.batches import Batches
from cerebro.torch.hugging_face.collating import Collator, Item
from cerebro.torch.state.generators import Generators
from cerebro.training.builds.inventory import digest_item
from cerebro.training.frozen.sharing import Sharing
from cerebro.training.visit import Visit

_PREPARED_ROWS = 1000  # TRL packs so many at a time
_SAMPLED_ROWS = 32


def read_rows(signature: Signature, collator: Collator, arrays: list[Array]) -> list[Item]:
    """Gives a data set's items, or a table's rows as dicts."""
    if holds_items(arrays):
        return read_items(arrays)
    columns, _ = Batches(signature, lambda columns: (columns, None)).collate(arrays)
    return collator.list_items(columns)


class Feed:
    """Reads a trial's rows, and has a TRL trainer tokenize those that are not its own."""

    def __init__(self, signature: Signature, collator: Collator, is_own: bool) -> None:
        self._signature, self._collator = signature, collator
        self._preparer = None if is_own else collator.preparer
        if self._preparer and getattr(self._preparer.args, "precompute_ref_log_probs", False):
            raise ConfigError(
                "precompute_ref_log_probs covers only the Trainer's own data sets. Leave it out, "
                "or call fit() with no data."
            )

    @property
    def keeps_rows(self) -> bool:
        """Whether each stored row is one item."""
        return self._preparer is None

    def read(self, visit: Visit) -> Generator[tuple[list[Item], list[int]], None, None]:
        """Yields each batch's items, with numbers that sort them as their data has them. Close it.

        There are no numbers if rows are prepared, since that may drop or join some.
        """
        batches = self._read_stored(visit)
        with closing(batches):
            if self.keeps_rows:
                yield from batches
                return
            items = self._prepare((items for items, _ in batches), visit.training)
            yield from ((batch, []) for batch in _cut(items, visit.batch_size))

    def count_rows(self, loader: DataLoader, view: View, sharing: Sharing) -> int:
        """Counts the items of a pass. If that takes reading them, a worker does so only once."""
        if self.keeps_rows and view.keeps_all:
            return loader.layout.train.rows
        key = view.key, loader.layout.train.partitions, self._describe_preparing(sharing, view)
        if key not in sharing.findings:
            blocks = (self._list(arrays) for arrays in loader.scan(view, "train"))
            sharing.findings[key] = sum(1 for _ in self._prepare(blocks, training=True))
        return int(sharing.findings[key])

    def _describe_preparing(self, sharing: Sharing, view: View) -> str:
        if self._preparer is None:
            return ""
        names = "max_length", "truncation_mode", "packing", "packing_strategy"
        sample = self._prepare([self._list(sharing.sample(view, _SAMPLED_ROWS))], training=True)
        return digest_item([list(sample), [getattr(self._preparer.args, n, None) for n in names]])

    def _read_stored(self, visit: Visit) -> Generator[tuple[list[Item], list[int]], None, None]:
        first, latest = visit.hop.partition << 40, None
        with closing(visit.cut_batches()) as cuts:
            for window, rows in cuts:
                if latest is not None and window.arrays is not latest:
                    first += len(latest[0])
                latest, arrays = window.arrays, [array[rows] for array in window.arrays]
                numbers = arrays[0] if holds_items(arrays) else rows.astype("int64") + first
                yield self._list(arrays), numbers.tolist()

    def _list(self, arrays: list[Array]) -> list[Item]:
        return read_rows(self._signature, self._collator, arrays) if len(arrays[0]) else []

    def _prepare(self, parts: Iterable[list[Item]], training: bool) -> Iterator[Item]:
        args: Any = getattr(self._preparer, "args", None)
        packing = getattr(args, "packing", False)
        if not training and getattr(args, "eval_packing", None) is not None:
            packing = args.eval_packing
        for rows in _cut(chain.from_iterable(parts), _PREPARED_ROWS):
            with Generators.seeded(0).in_use():
                prepared = self._collator.prepare(rows, packing) if self._preparer else rows
            yield from prepared


def _cut(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    return iter(lambda: list(islice(items, size)), [])
