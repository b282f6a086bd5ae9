"""Keeping what a trial's code does to its process from the other trials that run there."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from cerebro.usercode.shipping import Definitions

Values = dict[str, Any]


class Setting(NamedTuple):
    """One of a library's process-wide settings, such as its default type."""

    read: Callable[[], Any]
    write: Callable[[Any], Any]


class Surroundings:
    """A trial's own settings, modules and class members, which are in force only while it runs.

    Classes are among them because all copies of the user's code in one process share each class,
    whose methods would otherwise see the globals of the copy that was unpickled last.

    Attributes:
        changes: The settings in which the trial differs from its process.
    """

    def __init__(self, settings: Mapping[str, Setting], own: Definitions | None = None) -> None:
        self.changes: Values = {}
        self._settings, self._own = settings, own or Definitions({}, [])
        self._usual = self._read()
        self._members = self._as_unpickled = self._read_members()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes the process the trial's for a block. What changes in it stays with the trial."""
        with self.borrowed():
            try:
                yield
            finally:
                self.changes = _differences(self._read(), self._usual)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Does what `in_use` does, but quicker, for work that changes no setting."""
        sys.modules.update(self._own.modules)
        self._write_members(self._members)
        if self.changes:
            self._write(self._usual | self.changes)
        try:
            yield
        finally:
            self._members = self._read_members()
            self._write_members(self._as_unpickled)
            if self.changes:
                self._write(self._usual)

    def changes_since(self, earlier: Values) -> Values:
        """The settings that have been changed, or changed back, since `changes` was `earlier`."""
        if earlier == self.changes:
            return {}
        return _differences(self._usual | self.changes, self._usual | earlier)

    def _read(self) -> Values:
        return {name: setting.read() for name, setting in self._settings.items()}

    def _write(self, values: Values) -> None:
        """Goes in order, and looks before each step, since one setting may alter later ones."""
        for name, setting in self._settings.items():
            if setting.read() != values[name]:
                setting.write(values[name])

    def _read_members(self) -> list[Values]:
        return [dict(vars(kind)) for kind in self._own.classes]

    def _write_members(self, members: list[Values]) -> None:
        for kind, wanted in zip(self._own.classes, members, strict=True):
            present = vars(kind)
            for name in present.keys() - wanted.keys():
                delattr(kind, name)
            for name, member in wanted.items():
                if name not in present or present[name] is not member:
                    setattr(kind, name, member)


def _differences(now: Values, then: Values) -> Values:
    return {name: value for name, value in now.items() if value != then[name]}
