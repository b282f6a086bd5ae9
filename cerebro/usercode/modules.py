"""Telling the user's own modules from installed libraries."""

import dis
import importlib
import importlib.util
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType

_CACHED = type(cache(print))


@cache
def is_library_file(file: str) -> bool:
    """Whether a file belongs to Python, to an installed package or to Cerebro."""
    if file.startswith("<frozen") or {"site-packages", "dist-packages"} & set(file.split("/")):
        return True
    if ".zip/" in file and ("/pyspark/" in file or "/py4j/" in file):  # as spark-submit has them
        return True
    if file.startswith(_library_roots()) and "/../" not in file:  # resolving each is slow
        return True
    path = Path(file).resolve()
    if f"{path}/".startswith(_library_roots()):
        return True
    return any(part.name in _installed_in(part.parent) for part in (path, *path.parents))


@cache
def _library_roots() -> tuple[str, ...]:
    roots = [
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        str(Path(__file__).parent.parent),
    ]
    return tuple(f"{Path(root).resolve()}/" for root in roots)


@cache
def _installed_in(folder: Path) -> set[str]:
    """The packages and modules that an installer put there, as `pip install --target` does."""
    with suppress(OSError, ValueError):
        lines = "".join(record.read_text() for record in folder.glob("*.dist-info/RECORD"))
        return {re.split("[/,]", line)[0] for line in lines.splitlines()} - {""}
    return set()


def is_own(module: object) -> bool:
    """Whether `module` is the user's Python source, which an executor may well not have."""
    if not issubclass(type(module), ModuleType):  # cffi's libraries only claim to be modules
        return False
    attributes = object.__getattribute__(module, "__dict__")  # wakes no lazy module
    file = attributes.get("__file__")
    if isinstance(file, str):
        return file.endswith(".py") and not is_library_file(file)
    try:
        return any(not is_library_file(folder) for folder in attributes.get("__path__") or ())
    except (KeyError, TypeError):  # a package whose parent is gone, or an imitation of one
        return False


def is_own_name(module: str | None) -> bool:
    """Whether the module of this name is the user's.

    Also true of a notebook's cells, and of a file that was run but never imported.
    """
    return module in (None, "__main__") or module not in sys.modules or is_own(sys.modules[module])


def is_own_cache(value: object) -> bool:
    """Whether it is a function of the user's under `functools.cache` or `lru_cache`."""
    return type(value) is _CACHED and is_own_name(value.__module__)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of every function and class inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def imported_inside(code: CodeType, package: str | None) -> list[ModuleType]:
    """The user's own modules that `code` imports as it runs, with their parent packages."""
    found: dict[str, ModuleType] = {}
    for block in nested_code(code):
        steps = [s for s in dis.get_instructions(block) if s.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname != "IMPORT_NAME" or (level.argval and not package):
                continue
            name = importlib.util.resolve_name("." * level.argval + step.argval, package)
            parts = name.split(".")
            parents = [".".join(parts[: end + 1]) for end in range(len(parts))]
            if _is_own_package(parts[0]):
                for each in [*parents, *(f"{name}.{member}" for member in members.argval or ())]:
                    try:
                        found[each] = importlib.import_module(each)
                    except ImportError:  # not a module, or the builder will report it itself
                        continue
    return [module for module in found.values() if is_own(module)]


def _is_own_package(name: str) -> bool:
    if name in sys.modules:
        return name != "__main__" and is_own(sys.modules[name])
    spec = importlib.util.find_spec(name)
    if spec is None:
        return False
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return any(place and not is_library_file(place) for place in places)
