"""Finding frameworks by name, and telling which of them a builder uses."""

import functools
import importlib
import importlib.util
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from cerebro.errors import ConfigError
from cerebro.training.framework import Environment, Framework
from cerebro.usercode.code import GlobalState, PackedCode, UserCode
from cerebro.usercode.digest import Digest, find_package
from cerebro.usercode.surroundings import Surroundings

BUILT_IN = ("keras", "torch")
"""Each is the package `cerebro.<name>`. Any other is `cerebro_<name>`, installed beside it."""

DEFAULT = ("keras",)

_LIBRARIES = {"keras": {"keras"}, "torch": {"torch", "transformers", "trl", "peft"}}

Setup = Mapping[str, Environment]
"""The frameworks that a process is to load, by name, each with its environment."""


@functools.cache
def named(name: str) -> Framework:
    """The `FRAMEWORK` in the module `framework` of that name's package."""
    found = _find(name)
    if not found:
        raise ConfigError(
            f'The framework "{name}" cannot be imported here. Install {package(name)}, or put its '
            "folder on PYTHONPATH."
        )
    return found


def package(name: str) -> str:
    return f"cerebro.{name}" if name in BUILT_IN else f"cerebro_{name}"


def find_used(code: UserCode) -> tuple[str, ...]:
    """The frameworks whose packages the code refers to; failing that, whose library; or Keras.

    A framework must be loaded and seeded before the builder runs, and so before its Estimator can
    name it. `build` then holds the Estimator to this list.
    """
    paths = [name.split(".") for name in Digest(code, find_package(code.builder)).mentions]
    tops = {path[0] for path in paths}
    inside = {path[1] for path in paths if path[0] == "cerebro" and len(path) > 1}
    outside = {top.removeprefix("cerebro_") for top in tops if top.startswith("cerebro_")}
    by_package = {*inside.intersection(BUILT_IN), *filter(_find, outside.difference(BUILT_IN))}
    by_library = tuple(name for name in BUILT_IN if _LIBRARIES[name] & tops)
    return tuple(sorted(by_package)) or by_library[:1] or DEFAULT


def read_setup(names: Iterable[str]) -> Setup:
    return {name: dict(named(name).environment()) for name in names}


def read_settings(names: Iterable[str]) -> list[GlobalState]:
    return [state for name in names if (state := named(name).settings())]


def packed(code: UserCode, names: Iterable[str]) -> PackedCode:
    """The pickled code, with what the user's script has set in those frameworks."""
    registrations = [state for name in names if (state := named(name).registrations())]
    return code.packed(read_settings(names), registrations)


def require_same_environment(names: Iterable[str], fingerprint: Mapping[str, str]) -> None:
    """Refuses to replay a search in an environment that would give other results."""
    for name in names:
        for key, now in named(name).environment().items():
            then = fingerprint.get(key, now)
            if then != now:
                raise ConfigError(
                    f"The search ran on {then}, and this process has {now}, which "
                    f"draws other random numbers. To replay it, set {key.upper()}={then}."
                )


def adopt(setup: Setup) -> None:
    for name, environment in setup.items():
        named(name).adopt(environment)


@contextmanager
def loaded(names: Iterable[str]) -> Iterator[None]:
    """Loads these frameworks, and contains what they do within the block."""
    with ExitStack() as stack:
        for framework in map(named, names):
            framework.load()
            stack.enter_context(framework.contained())
        yield


def surroundings(names: Iterable[str], code: UserCode | None = None) -> Surroundings:
    """New surroundings for one build. `code` is the copy of the user's code that it calls."""
    settings = {
        f"{name}.{key}": setting
        for name in names
        for key, setting in named(name).global_settings().items()
    }
    return Surroundings(settings, code.definitions if code else None)


def _find(name: str) -> Framework | None:
    """Nothing is imported unless it has that form, so a user's `cerebro_job.py` is never run."""
    with suppress(ValueError):  # a module that was made by hand has no spec
        spec = importlib.util.find_spec(package(name)) if name.isidentifier() else None
        folders = (spec and spec.submodule_search_locations) or ()
        if any(Path(folder, "framework.py").is_file() for folder in folders):
            module = importlib.import_module(f"{package(name)}.framework")
            found = getattr(module, "FRAMEWORK", None)
            return found if isinstance(found, Framework) else None
    return None
