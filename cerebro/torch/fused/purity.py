"""Proving that a step's Python would do the same again, so that it need not run again.

It would if it learns nothing of a tensor's values, changes nothing that it can reach, and has no
dealings with the world outside, such as a file or the clock.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from cerebro.torch import internals
from cerebro.torch.fused.program import NotFused
from cerebro.torch.fused.recorder import READS_VALUES, Recorder, is_plain
from cerebro.training.travel.kinds import Attributes, Contents, Kind
from cerebro.training.travel.state import Edit, name_path
from cerebro.training.travel.walking import walk

FindKinds = Callable[[type], Sequence[Kind]]

_READERS = (
    *("__bool__", "__complex__", "__float__", "__index__", "__int__", "item", "tolist"),
    *("__dlpack__", "apply_", "data_ptr", "map_", "numpy"),
)
"""The methods by which a tensor's values may get out, unseen by the dispatcher."""

_PURE_PACKAGES = frozenset(
    {
        *("torch", "numpy", "builtins", "sys", "math", "re", "collections", "itertools"),
        *("_abc", "_collections", "_contextvars", "_functools", "_operator", "_thread"),
        *("_warnings", "_weakref"),
    }
)
_IMPURE_FUNCTIONS = ("print", "input", "open", "manual_seed", "seed", "set_state", "get_state")


class Watch:
    """All that some roots reach, as it was when this was made.

    Args:
        roots: By name.
        find_kinds: How the trial's objects hold state.
        weights: The tensors whose values may change.
    """

    def __init__(self, roots: dict[str, Any], find_kinds: FindKinds, weights: list[Any]) -> None:
        of_tensors = _TensorIdentity(weights), Attributes()

        def find_own_kinds(cls: type) -> Sequence[Kind]:
            return of_tensors if issubclass(cls, torch.Tensor) else find_kinds(cls)

        self._roots = list(roots.values())
        reached = list(walk(roots, find_own_kinds, [torch.default_generator]))
        self.objects = [each.value for each in reached]
        self._parts = [
            (each.path, each.value, kind, kind.read(each.value) if kind.is_leaf else contents)
            for each in reached
            for kind, contents in each.held
            if kind.can_change
        ]

    def has_roots(self, roots: dict[str, Any]) -> bool:
        return all(new is old for new, old in zip(roots.values(), self._roots, strict=True))

    def find_change(self) -> str | None:
        """Name something that has changed, if anything has."""
        for path, value, kind, contents in self._parts:
            if kind.differs(value, contents):
                edit = Edit.between(contents, kind.read(value))
                if any(edit):
                    names = [key for key in edit.entries if isinstance(key, str)]
                    is_named = names and not (kind.is_leaf or isinstance(kind, _TensorIdentity))
                    return name_path(f"{path}.{names[0]}" if is_named else path)
        return None


class _TensorIdentity(Kind):
    """A tensor's place in memory, its hooks, and unless it is a weight how often it was written."""

    def __init__(self, weights: list[Any]) -> None:
        self._weights = set(map(id, weights))

    def read(self, value: Any) -> Contents:
        hooks = {name: getattr(value, name) for name in internals.TENSOR_HOOKS}
        if not is_plain(value):
            return hooks
        place = internals.storage_id(value), value.storage_offset(), *value.shape, *value.stride()
        version = 0 if id(value) in self._weights else internals.version(value)
        return hooks | {"form": (*place, value.requires_grad, version), "dtype": value.dtype}


def reaches_any(roots: list[Any], find_kinds: FindKinds, wanted: Iterable[Any], past: Any) -> bool:
    """Whether the roots lead to one of the `wanted` objects, other than through `past`."""
    ids = set(map(id, wanted))

    def find_own_kinds(cls: type) -> Sequence[Kind]:
        return () if issubclass(cls, torch.Tensor) else find_kinds(cls)

    return any(id(each.value) in ids for each in walk({"": roots}, find_own_kinds, [past]))


@contextmanager
def noticing_effects(recorder: Recorder) -> Iterator[None]:
    """Have the recorder refuse a block that reads tensors, or calls out of the interpreter."""
    if sys.getprofile() is not None:
        raise NotFused("a profiler is watching its worker")

    def notice_call(_: Any, event: str, function: Any) -> None:
        if event == "c_call" and not recorder.is_paused and not _is_pure(function):
            name = function.__qualname__
            recorder.refuse(f"its step calls {name}(), and fused steps run none of its Python")

    def spy_on(method: Callable[..., Any]) -> Callable[..., Any]:
        def notice_reading(*args: Any, **kwargs: Any) -> Any:
            if not recorder.is_paused:
                recorder.refuse(READS_VALUES)
            return method(*args, **kwargs)

        return notice_reading

    own = {name: vars(torch.Tensor)[name] for name in _READERS if name in vars(torch.Tensor)}
    for name in _READERS:
        setattr(torch.Tensor, name, spy_on(getattr(torch.Tensor, name)))
    sys.setprofile(notice_call)
    try:
        yield
    finally:
        sys.setprofile(None)
        for name in _READERS:
            delattr(torch.Tensor, name)
        for name, method in own.items():
            setattr(torch.Tensor, name, method)


def _is_pure(function: Any) -> bool:
    """Whether a function or a method that is written in C depends on its arguments alone."""
    module = function.__module__
    if module is None:
        owner = function.__self__
        classes = (owner if isinstance(owner, type) else type(owner)).__mro__
        definer = next((cls for cls in reversed(classes) if function.__name__ in vars(cls)), type)
        module = definer.__module__
    return module.partition(".")[0] in _PURE_PACKAGES and function.__name__ not in _IMPURE_FUNCTIONS
