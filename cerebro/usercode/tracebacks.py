"""Showing users the part of a traceback that is theirs."""

import contextlib
import os
import re
import sys
import threading
import traceback
from pathlib import Path

from cerebro.usercode.modules import is_library_file

HEADER = "Traceback (most recent call last):\n"
_FRAME = re.compile(r'  File "(.*)", line (\d+).*\n((?:    .*\n)*)')
_OURS = (f"{Path(__file__).parent.parent}{os.sep}", contextlib.__file__)


def users_traceback(error: BaseException) -> str:
    """The error's traceback, without Cerebro's frames unless it has no others."""
    report = traceback.TracebackException.from_exception(error)
    theirs = [frame for frame in report.stack if not frame.filename.startswith(_OURS)]
    if theirs:
        report.stack[:] = theirs
    return re.sub(r"\x1b\[[\d;]*m", "", "".join(report.format())).strip()  # Keras adds bold


def current_stacks() -> str:
    """Where the main thread stands, and any other that is in the user's code."""
    main, found = threading.main_thread().ident, []
    for thread, frame in sorted(sys._current_frames().items(), key=lambda item: item[0] != main):
        stack = [f for f in traceback.extract_stack(frame) if f.filename != "<string>"]
        if not all(is_library_file(f.filename) for f in stack):
            found.append([f for f in stack if not f.filename.startswith(_OURS)])
        elif thread == main:
            found.append(stack)
    return "In another thread:\n".join("".join(traceback.format_list(s)) for s in found).rstrip()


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
