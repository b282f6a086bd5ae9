"""Dividing data sets among partitions and folds. It needs only their lengths, and writes nothing.

A `Piece` names a data set, and positions in the order that the search's seed gives its items.
"""

from itertools import pairwise

from cerebro.data.prepare.partitions import even_cuts
from cerebro.data.sources.source import validation_rows
from cerebro.errors import DataError
from cerebro.events import Settings
from cerebro.layout import Fold, Indexing, Layout, Partition, Piece, Selection, Split

DATASETS = ("data", "validation_data")
"""The names that pieces give the two data sets."""


def lay_out_indices(
    indexing: Indexing, lengths: list[int], settings: Settings, columns: tuple[Selection, Selection]
) -> Layout:
    """The layout of one data set, or of one to train on and one to validate on.

    It always has `indexing.partitions`, of which some are empty if there are fewer rows.
    """
    pieces = [Piece(name, 0, length) for name, length in zip(DATASETS, lengths, strict=False)]
    rows, parts, folds = lengths[0], indexing.partitions, None
    if len(pieces) == 1 and rows < (indexing.folds or 2):
        raise DataError(
            f"The data set has {rows:,} of the {indexing.folds or 2} rows that are needed to train "
            "on some and validate on others. Check the filter or path that made it."
        )
    if len(pieces) == 2:
        train, val = pieces if not settings.held_out else pieces[:1], pieces[1:]
    elif indexing.folds:
        train = [Piece(DATASETS[0], *ends) for ends in pairwise(even_cuts(rows, indexing.folds))]
        val = train[-1:]
        folds = tuple(_make_fold(train, own, parts, settings.in_order) for own in train)
    else:
        end = rows - validation_rows(rows, indexing.fraction)
        train = [Piece(DATASETS[0], 0, end if settings.held_out else rows)]
        val = [Piece(DATASETS[0], end, rows)]
    splits = Split("", "", _cut(train, parts)), Split("", "", _cut(val, parts))
    return Layout(*splits, *columns, {}, folds=folds, indexing=indexing)


def _make_fold(sections: list[Piece], own: Piece, parts: int, in_order: bool) -> Fold:
    """Unless partitions must follow one another, a row is in the same one in every fold."""
    others = [section for section in sections if section != own]
    train = _cut(others, parts)
    if not in_order:
        by_section = [_cut([section], parts) for section in others]
        train = tuple(sum(shares, ()) for shares in zip(*by_section, strict=True))
    return Fold(train, _cut([own], parts), {}, {})


def _cut(pieces: list[Piece], parts: int) -> tuple[Partition, ...]:
    """Cuts the pieces, end to end, into runs whose lengths differ by one row at most."""
    cuts = even_cuts(sum(piece.stop - piece.start for piece in pieces), parts)
    partitions: list[list[Piece]] = [[] for _ in range(parts)]
    offset = 0
    for piece in pieces:
        shift = piece.start - offset
        for partition, (start, stop) in zip(partitions, pairwise(cuts), strict=False):
            start, stop = max(start + shift, piece.start), min(stop + shift, piece.stop)
            if start < stop:
                partition.append(Piece(piece.file, start, stop))
        offset += piece.stop - piece.start
    return tuple(map(tuple, partitions))
