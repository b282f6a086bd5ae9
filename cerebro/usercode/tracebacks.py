"""Showing users the part of a traceback that is theirs."""

import contextlib
import os
import re
import traceback
from pathlib import Path

from cerebro.usercode.modules import is_library_file

HEADER = "Traceback (most recent call last):\n"
_FRAME = re.compile(r'  File "(.*)", line (\d+).*\n((?:    .*\n)*)')


def users_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    ours = (f"{Path(__file__).parent.parent}{os.sep}", contextlib.__file__)
    theirs = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    if theirs:
        report.stack[:] = theirs
    return re.sub(r"\x1b\[[\d;]*m", "", "".join(report.format())).strip()  # Keras adds bold


def condensed(text: str) -> str:
    """`text`, with its traceback cut to the error and the user's own line that led to it."""
    if HEADER not in text:
        return text
    lead, last = text.partition(HEADER)[0], text.rpartition(HEADER)[2]
    frames = list(_FRAME.finditer(last))
    own = [frame for frame in frames if not is_library_file(frame[1])]
    error = last[frames[-1].end() :] if frames else last
    if not own:
        return lead + error
    code = own[-1][3].strip().partition("\n")[0]
    return f"{lead}{own[-1][1]}, line {own[-1][2]}: {code}\n{error}"
