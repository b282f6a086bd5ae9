"""Dates and times as numbers: days, counted from 1970-01-01 in UTC."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cerebro.layout import TimeKind

UNITS: dict[TimeKind, str] = {"instant": "days since 1970-01-01 UTC", "duration": "days"}

_OFFSET = r"[+-][0:]*[1-9][\d:]*$"  # other than UTC's
_TICKS_A_DAY = {
    "s": 86_400,
    "ms": 86_400 * 10**3,
    "us": 86_400 * 10**6,
    "ns": 86_400 * 10**9,
}


def time_kind(kind: pa.DataType) -> TimeKind | None:
    """A time of day counts as the duration since midnight."""
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return "instant"
    return "duration" if pa.types.is_duration(kind) or pa.types.is_time(kind) else None


def find_zone(kind: pa.DataType) -> str | None:
    """Gives the zone of instants, with one name for UTC, and an empty one if they have none."""
    if time_kind(kind) != "instant":
        return None
    zone = getattr(kind, "tz", None) or ""
    return "UTC" if zone.upper().removeprefix("ETC/") in ("UTC", "GMT", "Z", "+00:00") else zone


def can_mix_zones(one: str | None, other: str | None) -> bool:
    """Times with no zone count as UTC. Beside those of another zone they may as well be local."""
    return not ({one, other} - {"", "UTC", None} and "" in (one, other))


def as_days(column: Any) -> pa.Array:
    """A column of times as float64, with NaN for a null.

    Whole days are divided off first, so that one moment gives the same bits in any unit.
    """
    kind = column.type
    ticks = column.view(pa.int32() if kind.bit_width == 32 else pa.int64()).fill_null(0)
    a_day = 1 if pa.types.is_date32(kind) else _TICKS_A_DAY[getattr(kind, "unit", "ms")]
    days, rest = np.divmod(ticks.to_numpy().astype("int64"), a_day)
    nulls = column.is_null().to_numpy(zero_copy_only=False)
    return pa.array(np.where(nulls, np.nan, days + rest / a_day))


def parse_times(column: Any) -> Any:
    """The timestamps that a column of text spells in ISO 8601; None unless all of it does.

    An empty text is a null.
    """
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if str(kind) not in ("string", "large_string", "string_view"):
        return None
    try:
        _parse(column[:1])  # which rules out most text at little cost
        return _parse(column)
    except pa.ArrowInvalid:
        return None


def _parse(column: Any) -> Any:
    """Arrow parses texts with a zone and those without one apart, and to the microsecond."""
    texts = pc.replace_substring_regex(column.cast(pa.large_string()), r"(\.\d{6})\d+", r"\1")
    texts = pc.if_else(pc.equal(texts, ""), None, texts)
    has_zone = pc.match_substring_regex(texts, r"\d[T ]\d.*[Z+-]")
    zoned = pc.if_else(has_zone, texts, None).cast(pa.timestamp("us", "UTC"))
    naive = pc.if_else(has_zone, None, texts).cast(pa.timestamp("us"))
    if zoned.null_count == len(zoned):
        return naive
    local = texts.filter(pc.and_(has_zone, pc.match_substring_regex(texts, _OFFSET)))
    if len(local) and naive.null_count < len(naive):
        raise pa.ArrowInvalid("only some have a zone")
    zone = re.findall(_OFFSET, local[0].as_py())[0] if len(local) else "UTC"
    return pc.coalesce(zoned.cast(naive.type), naive).cast(pa.timestamp("us", zone))


def as_times(days: Any, kind: TimeKind) -> pa.Array:
    """The inverse of `as_days`, to the microsecond."""
    nulls = ~np.isfinite(days)
    ticks = np.rint(np.where(nulls, 0, days) * _TICKS_A_DAY["us"]).astype("int64")
    return pa.array(
        ticks, pa.timestamp("us", "UTC") if kind == "instant" else pa.duration("us"), nulls
    )
