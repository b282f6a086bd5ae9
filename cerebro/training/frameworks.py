"""Finding frameworks by name, and telling which of them a builder uses."""

import functools
import importlib
import importlib.util
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.models import arrays
from cerebro.models.artifact import ModelArtifact
from cerebro.models.check_rows import CheckRows
from cerebro.models.predictor import Predictor
from cerebro.training.evaluation.predicted import mapped
from cerebro.training.framework import Environment, Framework
from cerebro.usercode.code import GlobalState, PackedCode, UserCode
from cerebro.usercode.digest import Digest, package_of
from cerebro.usercode.surroundings import Surroundings

BUILT_IN = ("keras", "torch")
"""Each is the package `cerebro.<name>`. Any other is `cerebro_<name>`, installed beside it."""

DEFAULT = ("keras",)

Setup = Mapping[str, Environment]
"""The frameworks that a process is to load, by name, each with its environment."""


@functools.cache
def named(name: str) -> Framework:
    """The `FRAMEWORK` in the module `framework` of that name's package."""
    if not (found := _find(name)):
        raise ConfigError(
            f'The framework "{name}" cannot be imported here. Install {package(name)}, or put its '
            "folder on PYTHONPATH."
        )
    return found


def package(name: str) -> str:
    return f"cerebro.{name}" if name in BUILT_IN else f"cerebro_{name}"


def used_by(code: UserCode) -> tuple[str, ...]:
    """The frameworks whose packages the code refers to; failing that, whose library; or Keras.

    A framework must be loaded and seeded before the builder runs, and so before its Estimator can
    name it. `build` then holds the Estimator to this list.
    """
    paths = [name.split(".") for name in Digest(code, package_of(code.builder)).mentions]
    tops = {path[0] for path in paths}
    inside = {path[1] for path in paths if path[0] == "cerebro" and len(path) > 1}
    outside = {top.removeprefix("cerebro_") for top in tops if top.startswith("cerebro_")}
    by_package = {*inside.intersection(BUILT_IN), *filter(_find, outside.difference(BUILT_IN))}
    by_library = tuple(name for name in BUILT_IN if name in tops)
    return tuple(sorted(by_package)) or by_library[:1] or DEFAULT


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


def surroundings(names: Iterable[str], code: UserCode | None = None) -> Surroundings:
    """New surroundings for one build. `code` is the copy of the user's code that it calls."""
    settings = {
        f"{name}.{key}": setting
        for name in names
        for key, setting in named(name).global_settings().items()
    }
    return Surroundings(settings, code.definitions if code else None)


def of_model(artifact: ModelArtifact) -> Framework:
    return named(artifact.card.framework_name)


def predictor_of(artifact: ModelArtifact) -> Predictor:
    require_one_output(artifact)
    return Predictor([(each.card, of_model(each).forward(each)) for each in artifact.members])


def require_one_output(artifact: ModelArtifact) -> None:
    """Refuses folds that number the same labels differently, and so cannot be averaged.

    Labels that are not integers are quantities, which each fold may scale a little otherwise.
    """
    if not (artifact.other_folds and artifact.labelled_rows and artifact.card.signature.outputs):
        return
    rows = CheckRows.loads(artifact.labelled_rows).decode_text(artifact.card.signature).inputs
    labels: list[list[Array]] = []
    for member in artifact.members:
        labels.append([])
        with suppress(Exception):  # a fold's function may not know a value in another's rows
            mapped(labels[-1].append, of_model(member).evaluator(member).predict(rows).labels)
    numbered = [[each for each in own if (each % 1 == 0).all()] for own in labels if own]
    if not all(arrays.same(own, numbered[0]) for own in numbered):
        raise ConfigError(
            f"Each fold of trial {artifact.trial} numbers the labels by its own summary, so their "
            "outputs cannot be averaged. Refit it; or number them by summary.labels.classes, "
            "which all folds share."
        )


def portable(artifact: ModelArtifact) -> ModelArtifact:
    """The artifact with its builder packed, so that it can be pickled for another process."""
    if artifact.rebuild is None or isinstance(artifact.rebuild.code, PackedCode):
        return artifact
    code = packed(artifact.rebuild.code(), [artifact.card.framework_name])
    others = tuple(map(portable, artifact.other_folds))
    return replace(artifact, rebuild=replace(artifact.rebuild, code=code), other_folds=others)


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
