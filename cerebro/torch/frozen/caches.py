"""The keys and values that a decoder returns by default, which are too large to keep."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

_MODULE = "transformers.cache_utils"


class LeftOut(NamedTuple):
    """Stands among a call's flattened outputs for a cache of this class."""

    cls: type

    def defer(self, compute: Callable[[], Any]) -> Any:
        """Makes a cache that `compute` fills in, if anything ever reads it."""
        deferred: Any = object.__new__(_make_deferred_class(self.cls))
        deferred.compute_contents = compute
        return deferred


def leave_out(leaf: Any) -> Any:
    """Gives a `LeftOut` for one of transformers' caches, and anything else as it is."""
    is_cache = any(cls.__module__ == _MODULE for cls in type(leaf).__mro__)
    return LeftOut(type(leaf)) if is_cache else leaf


@cache
def _make_deferred_class(cls: type) -> type:
    def fill(self: Any, name: str) -> Any:
        vars(self).update(vars(vars(self).pop("compute_contents")()))
        self.__class__ = cls
        return getattr(self, name)

    return type(cls.__name__, (cls,), {"__getattr__": fill})
