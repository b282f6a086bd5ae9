"""An itemized account of what a builder has built, by which two builds are compared."""

import io
import logging
import math
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date
from functools import cache, partial
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from cerebro.data.summary import Summary
from cerebro.storage.checksums import checksum
from cerebro.training.estimator import BaseEstimator
from cerebro.usercode.bytecode import named_values
from cerebro.usercode.digest import PLAIN, Digest
from cerebro.usercode.modules import is_own_name
from cerebro.usercode.states import read_settled_state
from cerebro.usercode.trimming import Reach

Items = dict[str, str | float]
"""By path, such as "optimizer.param_groups.0.lr": a value's digest, or an array's sketch."""

_VERSIONS = "versions"
_MOST_ENTRIES = 1000  # a larger list or dict, such as a vocabulary, is one item
_SKETCH_BLOCK = 1 << 16
_PLACE = re.compile(r"\S*/\S*|/.*|(cpu|cuda|mps)(:\d+)?")
_STAMP = re.compile(r"\S*(\d{4}|\d\d[-_]\d\d)\S*|.{0,30}\d\d:\d\d.{0,30}")
_CLOCK_RANGE_S = (1.7e9, 4e9)


def take_inventory(estimator: BaseEstimator) -> Items:
    """All that an Estimator reaches: its layers, weights, settings, functions and their values.

    Paths, devices and timestamps do not count, since they say only where and when it was built.
    Nor does text in a hook, which mostly names its files.
    """
    walk = Walk()
    for name, part in vars(estimator).items():
        walk.counts_text = name != "callbacks" and not name.startswith("on_")
        walk.visit(name, part)
    versions = [getattr(sys.modules.get(name), "__version__", "") for name in sorted(walk.packages)]
    return walk.items | {_VERSIONS: digest_item([sys.version_info[:2], *map(str, versions)])}


def compact(items: Items) -> Items:
    """The inventory as a journal keeps it, with digests for its paths."""
    return {digest_item(path): value for path, value in items.items()}


def find_differences(stored: Items, fresh: Items, again: Items) -> list[str]:
    """The paths at which a `fresh` inventory differs from a `stored` one, which is compact.

    What differs in a second fresh one too, such as a timestamp, does not count. Nor, under other
    versions of the libraries, does what only one side has.
    """
    paths = {digest_item(path): path for path in fresh}
    keys = list(stored | paths)
    if stored[digest_item(_VERSIONS)] != fresh[_VERSIONS]:
        keys = [key for key in keys if key in stored and key in paths and paths[key] != _VERSIONS]
    found = []
    for key in keys:
        path = paths.get(key, "")
        is_steady = _agree(fresh.get(path), again.get(path))
        if is_steady and not _agree(stored.get(key), fresh.get(path)):
            found.append(path)
    return found


def name_paths(paths: Iterable[str]) -> list[str]:
    """The paths as a user would write them, such as "optimizer.param_groups.lr"."""
    names = (".".join(re.findall(r"(?:^|\.)([A-Za-z]\w*)", path)) for path in paths)
    return [name for name in dict.fromkeys(names) if name]


class Walk:
    """Collects the items of values."""

    def __init__(self) -> None:
        self.items: Items = {}
        self.packages: set[str] = set()
        self.counts_text = True
        self._seen: dict[int, Any] = {}
        self._digest = Digest(None)

    def visit(self, path: str, value: Any) -> None:
        if self._is_left_out(value):
            return
        if isinstance(value, (*PLAIN, bytes, set, frozenset, np.generic)):
            self.items[path] = digest_item(value)
        elif isinstance(value, tuple) or id(value) not in self._seen:
            self._seen[id(value)] = value
            with suppress(Exception):  # a library may raise anything, and so may a deep object
                self._open(path, value)

    def _is_left_out(self, value: Any) -> bool:
        if isinstance(value, str):
            return not self.counts_text or bool(_PLACE.fullmatch(value) or _STAMP.fullmatch(value))
        if isinstance(value, int | float):
            earliest, latest = _CLOCK_RANGE_S
            return any(earliest * unit < value < latest * unit for unit in (1, 1e3, 1e6, 1e9))
        if isinstance(value, PurePath | date | logging.Logger | io.TextIOBase):
            return not isinstance(value, io.StringIO)
        if type(value).__name__ in ("device", "Device"):
            return True
        return type(value).__module__ == Summary.__module__  # the data has its own fingerprint

    def _open(self, path: str, value: Any) -> None:
        if isinstance(value, list | tuple | Mapping):
            self._open_container(path, value)
        elif isinstance(value, FunctionType) and is_own_name(value.__globals__.get("__name__")):
            self._open_own_function(path, value)
        elif isinstance(value, type | FunctionType | MethodType | partial):
            self.visit(path, self._digest.split(value))
        elif hasattr(value, "__array__") and hasattr(value, "dtype") and not hasattr(value, "iloc"):
            self._open_array(path, value)
        else:
            self.packages.add(type(value).__module__.partition(".")[0])
            self.visit(f"{path}._type", type(value))
            self.visit(path, read_settled_state(value, self._digest.own_attributes(type(value))))

    def _open_container(self, path: str, container: Any) -> None:
        if len(container) > _MOST_ENTRIES:
            self.items[path] = digest_item(container)
        elif isinstance(container, Mapping) and all(type(key) is str for key in container):
            for key, entry in container.items():
                self.visit(f"{path}.{key}", entry)
        elif isinstance(container, Mapping):
            self.visit(path, [list(container), list(container.values())])
        else:
            for number, entry in enumerate(container):
                self.visit(f"{path}.{number}", entry)

    def _open_own_function(self, path: str, function: FunctionType) -> None:
        """Of a dict that it only asks for constant keys, such as `params`, only those count."""
        reach = Reach()
        reach.add(function)
        self.items[path] = digest_item(function.__code__)
        self.visit(f"{path}._defaults", [function.__defaults__, function.__kwdefaults__])
        for name, value in sorted(named_values(function).items()):
            if type(value) is dict and name not in reach.unkeyed:
                value = {key: entry for key, entry in value.items() if key in reach.names}
            self.visit(f"{path}.{name}", value)

    def _open_array(self, path: str, array: Any) -> None:
        self.items[f"{path}._shape"] = digest_item([list(array.shape), str(array.dtype)])
        is_float = "float" in str(array.dtype)
        if hasattr(array, "detach"):  # PyTorch's, which NumPy takes only from the host
            array = array.detach().to("cpu", copy=True)  # what NumPy has seen cannot be resized
            array = array.float() if is_float else array
        values = np.asarray(array)
        self.items[path] = _sketch(values.reshape(-1)) if is_float else digest_item(values)


def _sketch(values: Any) -> float:
    """One positive number that any change of the values moves, and their rounding hardly does.

    A digest would not do: an initializer may round otherwise on another machine.
    """
    squares = projection = 0.0
    for start in range(0, len(values), _SKETCH_BLOCK):
        block = values[start : start + _SKETCH_BLOCK].astype("float64")
        square = np.einsum("i,i", block, block)
        if not square < 1e76:
            block = np.nan_to_num(block, nan=1).clip(-1e38, 1e38)
            square = np.einsum("i,i", block, block)
        squares += square
        projection += np.einsum("i,i", block, _directions()[: len(block)]) * math.cos(start)
    return float(8 * math.sqrt(squares) + projection)


@cache
def _directions() -> Any:
    return np.sin(np.arange(1, _SKETCH_BLOCK + 1, dtype="float64") ** 2)


def _agree(one: str | float | None, other: str | float | None) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-6)
    return one == other


def digest_item(value: Any) -> str:
    text = repr(value) if isinstance(value, str | int | float | None) else Digest(value).text
    return checksum(text.encode(errors="replace"))[:10]
