"""Keeping partitions' profiles in a remote store, so that a search fetches its rows only once."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields
from typing import IO, Any

import pyarrow.parquet as pq

from cerebro.data.loading import hive
from cerebro.data.loading.reader import ArrowReader
from cerebro.data.prepare.notes import Note
from cerebro.data.prepare.partitions import Map, in_threads
from cerebro.data.profiling.profiles import Tally, profile_partition
from cerebro.errors import CerebroError
from cerebro.layout import FileVersion, Piece, Split
from cerebro.storage.open_store import OpenStore

Profile = dict[str, Tally]

_FIELDS = [field.name for field in fields(Tally)]


def profile_once(
    store: OpenStore, run: Map, profile: Callable[[Any], Any], tasks: Sequence[Any]
) -> list[Any]:
    """`run(profile, tasks)`, without reading again the rows whose profile is stored.

    A task is a split, one of its partitions, and whether to gather statistics. Those are not
    stored. Nor is anything in a local store, where the pass is cheap and finds damage early.
    """
    if store.is_local:
        return run(profile, tasks)
    notes = in_threads(lambda task: None if task[2] else _find_note(store, *task[:2]), tasks)
    profiles = in_threads(lambda note: _load(note.read()) if note else {}, notes)
    unknown = [number for number, found in enumerate(profiles) if not found]
    made = run(profile, [tasks[number] for number in unknown]) if unknown else []
    for number, found in zip(unknown, made, strict=True):
        profiles[number] = found
        if note := notes[number]:
            note.write(_dump(found))
    return profiles


def note_profile(store: OpenStore, file: IO[bytes], version: FileVersion) -> None:
    """Stores the profile of a partition's one Parquet file, from its copy on this machine."""
    if store.is_local:
        return
    whole = Piece(str(file.fileno()), 0, pq.read_metadata(file).num_rows)
    with suppress(CerebroError):  # the first search then reads the rows, and names any fault
        profile = profile_partition(OpenStore("/"), Split("/dev/fd", "", ((whole,),)), 0, False)
        _note(store, [(whole, version)], {}).write(_dump(profile))


def _find_note(store: OpenStore, split: Split, partition: int) -> Note | None:
    """A partition's note; None if checksums do not settle its rows, as with Petastorm's schema."""
    versions = split.files or {}
    pieces = [(piece, versions.get(piece.file)) for piece in split.partitions[partition]]
    known = [(piece, version) for piece, version in pieces if version and version.checksum]
    if len(known) < len(pieces) or ArrowReader.of(store, split).encoded:
        return None
    return _note(store, known, split.keys)


def _note(store: OpenStore, pieces: list[tuple[Piece, FileVersion]], keys: dict[str, str]) -> Note:
    rows = [(v.size, v.checksum, p.start, p.stop, hive.keys_in(p.file)) for p, v in pieces]
    return Note(store, "profile", _FIELDS, rows, keys)


def _dump(profile: Profile) -> dict[str, Any]:
    return {name: _as_json(tally) for name, tally in profile.items()}


def _load(content: dict[str, Any]) -> Profile:
    return {name: _from_json(stored) for name, stored in content.items()}


def _as_json(tally: Tally) -> dict[str, Any]:
    classes = None if tally.classes is None else list(tally.classes)
    return vars(tally) | {"classes": classes, "as_time": tally.as_time and _as_json(tally.as_time)}


def _from_json(stored: dict[str, Any]) -> Tally:
    tally = Tally(**stored)
    tally.classes = None if tally.classes is None else set(tally.classes)
    tally.extents = tuple(extent and (extent[0], extent[1]) for extent in tally.extents)
    tally.as_time = stored["as_time"] and _from_json(stored["as_time"])
    return tally
