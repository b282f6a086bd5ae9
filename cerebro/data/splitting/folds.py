"""The partitions of each fold, within the one copy of the rows that all folds share."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain

from cerebro.data.prepare.partitions import balance
from cerebro.data.sources.source import parse_section
from cerebro.data.splitting.splitters import KFold, count_sections, sections_of_folds
from cerebro.layout import Partition, Split


@dataclass(frozen=True)
class Sections:
    """A `KFold`'s rows. Each section has equally many partitions.

    Attributes:
        whole: All rows, in the folder that holds both the training and the validation folder.
        partitions: Those of each section, within `whole`.
        folds: The sections that each fold trains on, and the one that it validates on.
        in_order: Whether a fold's partitions must follow each other as the table's rows do.
    """

    whole: Split
    partitions: list[tuple[Partition, ...]]
    folds: list[tuple[list[int], int]]
    in_order: bool

    @classmethod
    def of(cls, splitter: KFold, whole: Split, workers: int, in_order: bool) -> "Sections":
        sections: list[dict[str, int]] = [{} for _ in range(count_sections(splitter))]
        for file, rows in whole.rows_by_file.items():
            sections[parse_section(file)][file] = rows
        count = min(workers, *(sum(each.values()) for each in sections))
        partitions = [balance(each, count) for each in sections]
        return cls(whole, partitions, sections_of_folds(splitter), in_order)

    def split(self, sections: Iterable[int]) -> Split:
        """Joins sections. Partition p is made of theirs, so rows stay with a worker."""
        if self.in_order:  # then a row lies with another worker in each fold
            files = self.whole.rows_by_file
            rows = {
                file: files[file] for n in sections for file in files if parse_section(file) == n
            }
            return replace(self.whole, partitions=balance(rows, len(self.partitions[0])))
        chosen = zip(*(self.partitions[number] for number in sections), strict=True)
        return replace(self.whole, partitions=tuple(tuple(chain(*parts)) for parts in chosen))
