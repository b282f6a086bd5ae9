"""Counting work, which unlike timing it gives the same answer on a loaded machine."""

import sys
from pathlib import Path

import cerebro

_COUNTED = (str(Path(cerebro.__file__).parent), __file__)


class Lines:
    """Counts the lines of Cerebro that this thread runs within each of its `with` blocks."""

    def __init__(self):
        self.count = 0

    def __enter__(self):
        self._earlier = sys.gettrace()
        sys.settrace(self._called)
        return self

    def __exit__(self, *exception):
        sys.settrace(self._earlier)

    def _called(self, frame, event, argument):
        return self._ran if frame.f_code.co_filename.startswith(_COUNTED) else None

    def _ran(self, frame, event, argument):
        self.count += event == "line"
        return self._ran


class Name(str):
    """Text whose every comparison is a line, so that a search through a list of them counts."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return str.__eq__(self, other)
