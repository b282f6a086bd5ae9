"""Loading a framework quickly, in a process that only trains or predicts."""

import builtins
import gc
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

UNNEEDED = {
    "keras": {
        "IPython",
        "keras.wrappers",  # for scikit-learn
        "matplotlib.patches",
        "matplotlib.pyplot",
        "scipy.io.wavfile",
        "scipy.signal",
    },
}
"""What each library imports as it loads, wherever that is installed, for features seldom used."""


class Deferred:
    """Stands in for a module, and imports it when it is first used."""

    def __init__(self, name: str, /, **members: "Deferred") -> None:
        vars(self).update(members, _deferred_name=name)

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._resolve(), attribute)

    def __setattr__(self, attribute: str, value: Any) -> None:
        setattr(self._resolve(), attribute, value)

    def __dir__(self) -> list[str]:
        return dir(self._resolve())

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self._deferred_name,)

    def _resolve(self) -> Any:
        return importlib.import_module(self._deferred_name)


@contextmanager
def quick_imports() -> Iterator[None]:
    """Defers the `UNNEEDED` imports within the block, and collects no garbage.

    Only those libraries' own import statements get a stand-in, so a user's get the real thing.
    What libraries make as they load is never garbage, and slows each collection.
    """
    usual, collects = builtins.__import__, gc.isenabled()

    def import_or_defer(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        library = str((globals or {}).get("__name__")).partition(".")[0]
        found = None if level else _stand_in(name, fromlist, UNNEEDED.get(library))
        return found or usual(name, globals, locals, fromlist, level)

    builtins.__import__ = import_or_defer
    gc.disable()
    try:
        yield
    finally:
        if builtins.__import__ is import_or_defer:
            builtins.__import__ = usual
        if collects:
            gc.enable()


def _stand_in(name: str, members: Any, unneeded: set[str] | None) -> Deferred | None:
    """What `from name import members`, or `import name`, is to get; None for the real module."""
    wanted = [f"{name}.{member}" for member in members or ()] or [name]
    top, _, inner = name.partition(".")
    if not (unneeded and unneeded.issuperset(wanted) and importlib.util.find_spec(top)):
        return None
    if members:
        return Deferred(name, **{member: Deferred(f"{name}.{member}") for member in members})
    return Deferred(top, **({inner: Deferred(name)} if inner else {}))
