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
from cerebro.torch.callbacks import Callback
from cerebro.torch.fused.internals import assert_true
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
_LENT_TO_CALLBACKS = ("optimizer", "lr_scheduler")
"""A step may read a callback, as for an annealed weight, but not these, which each step changes."""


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
            if issubclass(cls, torch.Tensor):
                return of_tensors
            if _has_lent_parts(cls):
                others = [kind for kind in find_kinds(cls) if not isinstance(kind, Attributes)]
                return Attributes(skip=_LENT_TO_CALLBACKS.__contains__), *others
            return find_kinds(cls)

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


def _has_lent_parts(cls: type) -> bool:
    """Whether it is a class of callbacks whose use of the optimizer `noticing_effects` sees."""
    definers = [base for base in cls.__mro__ if vars(base).keys() & _LENT_TO_CALLBACKS]
    return definers == [Callback]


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

    def notice_call(_: Any, event: str, function: Any) -> None:
        if event == "c_call" and not recorder.is_paused and not _is_pure(function):
            name = function.__qualname__
            recorder.refuse(f"its step calls {name}(), and fused steps run none of its Python")

    if sys.getprofile() is not None:
        recorder.refuse("a profiler is watching its worker")
        yield
        return
    readers = {name: _spy_on_reader(name, recorder) for name in _READERS}
    lent = {name: _spy_on_lent(name, recorder) for name in _LENT_TO_CALLBACKS}
    with _overriding(torch.Tensor, readers), _overriding(Callback, lent):
        sys.setprofile(notice_call)
        try:
            yield
        finally:
            sys.setprofile(None)


def _spy_on_reader(name: str, recorder: Recorder) -> Callable[..., Any]:
    """Wrap a tensor's method. A check that passes, as a distribution's does, is recorded."""
    method = getattr(torch.Tensor, name)

    def notice_reading(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if recorder.is_paused:
            return method(tensor, *args, **kwargs)
        with recorder.paused():
            passes = name == "__bool__" and recorder.is_assertion(tensor) and method(tensor)
        if passes:
            assert_true(tensor)
            return True
        recorder.refuse(READS_VALUES)
        return method(tensor, *args, **kwargs)

    return notice_reading


def _spy_on_lent(name: str, recorder: Recorder) -> property:
    def notice_reading(callback: Callback) -> Any:
        recorder.refuse(f"its step reads a callback's {name}, which changes from step to step")
        return vars(callback).get(name)

    return property(notice_reading, lambda callback, value: vars(callback).update({name: value}))


@contextmanager
def _overriding(cls: type, members: dict[str, Any]) -> Iterator[None]:
    own = {name: vars(cls)[name] for name in members if name in vars(cls)}
    for name, member in members.items():
        setattr(cls, name, member)
    try:
        yield
    finally:
        for name in members:
            delattr(cls, name)
        for name, member in own.items():
            setattr(cls, name, member)


def _is_pure(function: Any) -> bool:
    """Whether a function or a method that is written in C depends on its arguments alone."""
    module = function.__module__
    if module is None:
        owner = function.__self__
        classes = (owner if isinstance(owner, type) else type(owner)).__mro__
        definer = next((cls for cls in reversed(classes) if function.__name__ in vars(cls)), type)
        module = definer.__module__
    return module.partition(".")[0] in _PURE_PACKAGES and function.__name__ not in _IMPURE_FUNCTIONS
