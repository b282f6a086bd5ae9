"""Finding the function that "model.py:build" names."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from cerebro.checks import suggestion
from cerebro.errors import ConfigError
from cerebro.usercode.code import Builder
from cerebro.usercode.quiet import quiet_import
from cerebro.usercode.tracebacks import users_traceback

ScorerFunctions = tuple[Builder | None, Builder | None]
"""A Scorer's `fn` and `predict`."""


def load_scorer(scorer: str | None, predict: str | None, folder: Path) -> ScorerFunctions:
    return (
        load_builder(scorer, folder, "scorer") if scorer else None,
        load_builder(predict, folder, "predict function") if predict else None,
    )


def load_builder(reference: str, folder: Path, role: str = "estimator") -> Builder:
    """Import the builder from a file or a module, either of which is looked for in `folder`."""
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise ConfigError(
            f'The {role} must be like "model.py:build" or "package.module:build"; got '
            f"{reference!r}."
        )
    file = (folder / Path(source).expanduser()).resolve() if source.endswith(".py") else None
    if file and not file.is_file():
        raise ConfigError(f"The {role}'s file {file} does not exist.")
    sys.path.insert(0, str(file.parent if file else folder))  # for the modules beside it
    try:
        with quiet_import():
            module = _import_file(file) if file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{source} cannot be imported:\n{users_traceback(error)}") from error
    builder: Builder | None = getattr(module, name, None)
    if not callable(builder):
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise ConfigError(f'{source} has no function "{name}".{suggestion(name, functions)}')
    return builder


def _import_file(file: Path) -> ModuleType:
    """Import a file as a module, under a name that displaces no loaded one."""
    name = file.stem if file.stem not in sys.modules else f"{file.stem}_{id(file)}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
