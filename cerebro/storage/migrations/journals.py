"""Reading the journals of formats 1 and 2 as today's events. It writes nothing."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from cerebro import events, layout
from cerebro.events import Event, HopFinished, SearchCreated, TrialExtended, TrialFailed
from cerebro.scheduling.state import SearchState
from cerebro.storage.checksums import require_sealed
from cerebro.storage.records import Codec

EARLIER = "earlier:"
"""Stands before the key of each digest in a fingerprint that today's cannot be compared with."""

VERSION = f"{EARLIER}format"
"""In a fingerprint, the format that the search began in."""
UNMEASURED = f"{EARLIER}scores"
"""A key that a fingerprint has until the search's scores are known to follow today's rules."""

_DIGESTS = ("builder", "space", "scorer", "data")
_UNSTATED = {"keep": "last", "warm_start": "None", "epochs_per_pass": "1"}
_FINAL = "final"
"""As its `request`, marks an extension of format 1, which deleted the trial's model for good."""


class _EarlierCodec(Codec):
    """Upgrades each record as it reads it."""

    def make_record(self, name: str, fields: dict[str, Any]) -> Any:
        if name == "Settings":
            fields.pop("format", None)
            fields["whole_batches"] = fields.get("epochs_per_pass", 1) == 1
        elif name == "SearchCreated":
            return _upgrade_creation(SearchCreated(**fields))
        elif name == "TrialExtended" and not fields.pop("falls_back", False):
            fields["request"] = _FINAL
        return super().make_record(name, fields)


_CODEC = _EarlierCodec(events, layout)


def is_earlier(segment: bytes) -> bool:
    """Whether the segment that starts with these bytes is of format 1 or 2."""
    return segment.startswith((b'{"format":1}', b'{"format":2,'))


def load_record(line: bytes, number: int, version: int) -> Any:
    """The record on a segment's line of this number. Raises ValueError if it is damaged."""
    return _CODEC.loads(line if version == 1 else require_sealed(line, number))


def upgrade_history(history: Iterator[Event]) -> Iterator[Event]:
    """The events, mended where a record's meaning depends on others. The first comes at once."""
    for first in history:
        yield first
        if isinstance(first, SearchCreated) and UNMEASURED in first.fingerprint:
            yield from _mend_final_extensions(SearchState(first), list(history))
        yield from history


def _mend_final_extensions(state: SearchState, history: list[Event]) -> list[Event]:
    """Make each extension of format 1 an ordinary one, with no model to fall back on."""
    mended: list[Event] = []
    finishes = defaultdict[int, list[tuple[int, HopFinished]]](list)
    is_final: dict[int, bool] = {}
    for event in history:
        if isinstance(event, HopFinished) and event.kind == "finish":
            finishes[event.trial].append((len(mended), event))
        elif isinstance(event, TrialExtended) and event.request == _FINAL:
            for position, hop in finishes.pop(event.trial, []):
                mended[position] = replace(hop, outcome=replace(hop.outcome, model=None))
            event, is_final[event.trial] = replace(event, request=None), True
        elif isinstance(event, TrialExtended):
            is_final[event.trial] = False
        elif isinstance(event, TrialFailed) and is_final.get(event.trial):
            can_fall_back = state.trials[event.trial].fallback is not None
            if can_fall_back:  # one failure would only undo the extension
                state.apply(event)
                mended.append(event)
        state.apply(event)
        mended.append(event)
    return mended


def _upgrade_creation(created: SearchCreated) -> SearchCreated:
    """Formats 1 and 2 knew code and tables by other digests."""
    stored = dict(created.fingerprint)
    parts = _UNSTATED | {VERSION: stored.pop("about:format", "1"), UNMEASURED: ""}
    parts["about:mlflow"] = _identify_in_mlflow(created)
    if "scorer" not in stored:
        parts["scorer"] = "None"
    for key, value in stored.items():
        is_digest = key.partition(":")[0] in _DIGESTS or key == "about:table"
        parts[EARLIER + key if is_digest else key] = value
    if stored.get("searcher", "").endswith("sampler=random)"):  # which was the default
        parts["also:searcher"] = stored["searcher"].replace("sampler=random)", "sampler=model)")
    named = re.findall(r"""\b(group|time)=(['"])(.*?)\2""", stored.get("validation", ""))
    split_by = layout.SplitColumns(**{kind: column for kind, _, column in named})
    return replace(created, fingerprint=parts, layout=replace(created.layout, split_by=split_by))


def _identify_in_mlflow(created: SearchCreated) -> str:
    """The tag by which MLflow knows the search's runs."""
    identity = created.name, created.at, created.fingerprint
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
