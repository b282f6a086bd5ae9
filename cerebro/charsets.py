"""Which encoding a user's text file is in."""

import re
import warnings
from io import BufferedReader

_USUAL = "Windows-1252"
_LEAST_EVIDENCE = 0.4  # with less, chardet takes "España" for Polish, and "à" for Russian
_ENCODINGS = (  # Unicode, and the code pages in which Windows and spreadsheets save
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *(f"cp{page}" for page in (874, 932, 949, 1250, 1251, 1252, 1253, 1254, 1255, 1256)),
    *("gb18030", "big5hkscs", "koi8-r"),
)


def detect_encoding(stream: BufferedReader, path: object, remedy: str) -> str | None:
    """The encoding that chardet finds in a file; None if it is no text.

    One that is not Unicode is a guess, so a warning names it, and ends with `remedy`.
    """
    import chardet

    sample = _sample_bytes(stream)
    guesses = chardet.detect_all(sample, ignore_threshold=True, include_encodings=_ENCODINGS)
    confidence = {guess["encoding"] or _USUAL: guess["confidence"] for guess in guesses}
    best = next(iter(confidence))
    if b"\0" in sample and not best.lower().startswith(("utf-16", "utf-32")):
        return None
    if best.lower().startswith("utf"):
        return best
    letters = min(20, sum(byte > 127 for byte in sample))
    evidence = letters * (confidence[best] - confidence.get(_USUAL, 0))
    encoding = best if evidence > _LEAST_EVIDENCE else _USUAL
    taken, other = (sample[:40].decode(each, "replace") for each in (encoding, best))
    warnings.warn(
        f"{path} is not in Unicode, and is read as {encoding}, which gives text such as {taken!r}"
        f"{'' if other == taken else f', where {best} would give {other!r}'}. {remedy}",
        stacklevel=1,
    )
    return encoding


def _sample_bytes(stream: BufferedReader) -> bytes:
    """The first values that are not ASCII, which a table's numbers would otherwise drown."""
    if b"\0" in (start := stream.peek(4096)[:4096]):  # UTF-16 or UTF-32, or no text at all
        return start
    while block := stream.read(1 << 20) + stream.readline(1 << 16):
        if not block.isascii():
            values = dict.fromkeys(re.split(rb'[\r\n\t,;"]', block))
            return b" ".join(value for value in values if not value.isascii())
    return b""
