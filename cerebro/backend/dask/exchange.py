"""Handing tables from many tasks to many others, through one file in the store for each sender.

So a cluster runs a task for each sender and each receiver, and not one for each pair.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa

from cerebro.data.prepare.partitions import in_threads
from cerebro.data.prepare.spill import Spill
from cerebro.storage.open_store import OpenStore


class Parcel(NamedTuple):
    """Where one table for one receiver lies, within its sender's file."""

    receiver: int
    rows: int
    path: str
    start: int
    size: int


def post(store: OpenStore, path: str, tables: Iterable[tuple[int, pa.Table]]) -> list[Parcel]:
    """Writes a sender's tables to one file. Each is paired with the number of its receiver."""
    with store.scratch_file() as file:
        spill = Spill(file)
        parcels = [Parcel(to, len(table), path, *spill.add(to, table)) for to, table in tables]
        if parcels:
            store.write(path, file)
    return parcels


def by_receiver(posted: Iterable[list[Parcel]]) -> dict[int, list[Parcel]]:
    found = defaultdict(list)
    for parcels in posted:
        for parcel in parcels:
            found[parcel.receiver].append(parcel)
    return dict(sorted(found.items()))


def receive(store: OpenStore, parcels: list[Parcel]) -> pa.Table:
    """Reads a receiver's parcels, as one table."""

    def read(parcel: Parcel) -> pa.Table:
        content = store.open(parcel.path).read(parcel.start, parcel.size)
        return pa.ipc.open_stream(content).read_all()

    return pa.concat_tables(in_threads(read, parcels))
