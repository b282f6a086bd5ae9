"""The block in which a builder may make a Trainer. Importing this does not load transformers."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from cerebro.torch.hugging_face.internals import quiet_constructors, reset_accelerate

_MODULE = "transformers.trainer"


def is_trainer(built: Any) -> bool:
    return isinstance(built, getattr(sys.modules.get(_MODULE), "Trainer", ()))


@contextmanager
def quiet_trainers() -> Iterator[None]:
    """Keeps a Trainer that is made in the block from writing or sending anything."""
    reset_accelerate()
    with ExitStack() as stack:
        if _MODULE in sys.modules:
            stack.enter_context(quiet_constructors(sys.modules[_MODULE]))
        else:
            sys.meta_path.insert(0, finder := _QuietingFinder(stack))
            stack.callback(sys.meta_path.remove, finder)
        yield


class _QuietingFinder:
    """Quiets the Trainer straight after a builder has imported it."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec is None:
            return None

        def run_and_quiet(module: Any) -> None:
            del spec.loader.exec_module
            spec.loader.exec_module(module)
            self._stack.enter_context(quiet_constructors(module))

        spec.loader.exec_module = run_and_quiet
        return spec  # type: ignore[no-any-return]
