"""Finding frameworks by name, and telling which of them a builder uses."""

import functools
import importlib
import importlib.util
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from cerebro.errors import ConfigError
from cerebro.models.artifact import ModelArtifact
from cerebro.models.predictor import Predictor
from cerebro.training.framework import Environment, Framework
from cerebro.usercode.code import GlobalState, PackedCode, UserCode
from cerebro.usercode.digest import Digest, package_of

BUILT_IN = ("keras",)
"""Each is the package `cerebro.<name>`. Any other is `cerebro_<name>`, installed beside it."""

Setup = Mapping[str, Environment]
"""The frameworks that a process is to load, by name, each with its environment."""

_MODULE = re.compile(r"(?:cerebro\.)?(\w+)(?:\..*)?")


@functools.cache
def named(name: str) -> Framework:
    """The `FRAMEWORK` in the module `framework` of that name's package."""
    if not _exists(name):
        raise ConfigError(f'The framework "{name}" is not installed here, as {package(name)}.')
    found: Framework = importlib.import_module(f"{package(name)}.framework").FRAMEWORK
    return found


def package(name: str) -> str:
    return f"cerebro.{name}" if name in BUILT_IN else f"cerebro_{name}"


def used_by(code: UserCode) -> tuple[str, ...]:
    """The frameworks whose packages the code refers to; if it refers to none, the built-in ones.

    A framework must be loaded and seeded before the builder runs, and so before its Estimator can
    name it. `build` then holds the Estimator to this list.
    """
    modules = Digest(code, package_of(code.builder)).mentions
    packages = {found[1] for found in map(_MODULE.fullmatch, modules) if found}
    outside = {name.removeprefix("cerebro_") for name in packages if name.startswith("cerebro_")}
    return tuple(sorted({*packages.intersection(BUILT_IN), *filter(_exists, outside)})) or BUILT_IN


def setup_of(names: Iterable[str]) -> Setup:
    return {name: dict(named(name).environment()) for name in names}


def settings_of(names: Iterable[str]) -> list[GlobalState]:
    return [state for name in names if (state := named(name).settings())]


def packed(code: UserCode, names: Iterable[str]) -> PackedCode:
    """The pickled code, with what the user's script has set in those frameworks."""
    registrations = [state for name in names if (state := named(name).registrations())]
    return code.packed(settings_of(names), registrations)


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


def of_model(artifact: ModelArtifact) -> Framework:
    return named(artifact.card.framework_name)


def predictor_of(artifact: ModelArtifact) -> Predictor:
    return Predictor(artifact.card, of_model(artifact).forward(artifact))


def portable(artifact: ModelArtifact) -> ModelArtifact:
    """The artifact with its builder packed, so that it can be pickled for another process."""
    if artifact.rebuild is None:
        return artifact
    code = packed(artifact.rebuild.code(), [artifact.card.framework_name])
    return replace(artifact, rebuild=replace(artifact.rebuild, code=code))


def _exists(name: str) -> bool:
    """A user's own module, such as `cerebro_job.py`, is no framework."""
    with suppress(ImportError, ValueError):
        return name.isidentifier() and bool(importlib.util.find_spec(f"{package(name)}.framework"))
    return False
