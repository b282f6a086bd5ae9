"""How many rows of each class, and which groups and times, go to each section. It reads nothing."""

import random
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from cerebro.data.sources.source import validation_rows
from cerebro.data.splitting.splitters import Holdout, KFold, count_sections
from cerebro.data.tensors.decoding import Array


def section_sizes(splitter: Holdout | KFold, rows: int) -> list[int]:
    """The rows that each section should have. Folds by time are those of `TimeSeriesSplit`."""
    if isinstance(splitter, Holdout):
        held_out = validation_rows(rows, splitter.fraction)
        return [rows - held_out, held_out]
    count = count_sections(splitter)
    size, left = divmod(rows, count)
    if splitter.time is not None:
        return [size + left, *[size] * (count - 1)]
    return [size + (number < left) for number in range(count)]


def held_out_by_class(counts: Array, held_out: int) -> Array:
    """Shares `held_out` rows among the classes, by the largest remainders.

    A class of two or more rows gets onto both sides, unless such classes are so many that this
    would change the fraction much.
    """
    exact = counts * (held_out / counts.sum())
    quotas = np.floor(exact).astype("int64")
    quotas[np.argsort(quotas - exact, kind="stable")[: held_out - quotas.sum()]] += 1
    both = np.where(counts > 1, np.clip(quotas, 1, counts - 1), quotas)
    return np.asarray(both if np.abs(both - quotas).sum() <= max(1, held_out // 10) else quotas)


def sections_of_groups(
    counts: Mapping[tuple[int, int], int], sizes: Sequence[int], seed: int
) -> dict[int, int]:
    """Chooses each group's section, from the rows of each pair of a group and a class.

    Groups come in a random order, but for large ones, which come first. Each goes where it leaves
    the classes nearest to their shares. No section stays empty.
    """
    totals, by_group = Counter[int](), defaultdict[int, dict[int, int]](dict)
    for (group, label), rows in sorted(counts.items()):
        by_group[group][label] = rows
        totals[label] += rows
    places = {label: place for place, label in enumerate(totals)}
    parts = {
        group: ([places[c] for c in rows], np.array([n / totals[c] for c, n in rows.items()]))
        for group, rows in by_group.items()
    }
    shares, rng = np.array(sizes) / sum(sizes), random.Random(seed)
    small = shares.min() / 4
    order = sorted(parts, key=lambda group: (-max(parts[group][1].max(), small), rng.random()))
    filled, sections = np.zeros((len(sizes), len(places))), {}
    for group in order:
        labels, part = parts[group]
        section = int((((2 * filled[:, labels] + part) @ part) / shares).argmin())
        filled[section, labels] += part
        sections[group] = section
    for empty in sorted(set(range(len(sizes))).difference(sections.values())):
        members = Counter(sections.values())
        spare = (group for group in order if members[sections[group]] > 1)
        sections[min(spare, key=lambda group: sum(by_group[group].values()))] = empty
    return sections


def first_times(times: Array, sizes: Sequence[int]) -> Array:
    """The earliest time in each section but the first. Rows of one time stay together.

    There must be at least as many distinct times as sections.
    """
    distinct, counts = np.unique(times, return_counts=True)
    earlier, cuts = np.cumsum(counts) - counts, [0]
    for number, wanted in enumerate(accumulate(sizes[:-1]), 1):
        nearest = int(np.abs(earlier - wanted).argmin())
        cuts.append(min(max(nearest, cuts[-1] + 1), len(distinct) - len(sizes) + number))
    return np.asarray(distinct[cuts[1:]])
