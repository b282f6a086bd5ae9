"""A `Frozen` module at one moment: a key for all that it is, and a watch for changes."""

import weakref
from collections.abc import Hashable
from functools import partial
from operator import is_
from types import MethodType
from typing import Any

import torch

from cerebro.torch import internals
from cerebro.torch.frozen.module import Frozen, compute
from cerebro.torch.frozen.snapshots import Snapshot
from cerebro.torch.internals import read_module_state
from cerebro.usercode.digest import Digest

_SCALARS = frozenset({bool, int, float, str, type(None)})


class NotKept(Exception):
    """Why a part's outputs are not kept, as a clause that follows "because"."""


def digest_value(value: Any, owner: object) -> Hashable:
    """Makes a key for values that are certainly alike; if that is unsure, for `owner` alone."""
    digest = Digest(value)
    return (digest.text, owner) if digest.unseen else digest.text


def list_tensors(frozen: Frozen) -> list[Any]:
    """Lists a part's parameters, its buffers, and the tensors that are plain attributes."""
    return _pick_tensors(_list_attributes(list(frozen.modules())))


class Part:
    """A `Frozen` as it is now.

    Args:
        digests: Those of `list_tensors(frozen)`.
        owner: Stands for the trial, in the key of a part that can share with no other.

    Attributes:
        key: Covers its weights, layers, code, plain attributes and hooks.
    """

    def __init__(self, frozen: Frozen, digests: list[str], owner: object) -> None:
        self.frozen, self._owner = frozen, owner
        self._has_run = True  # since it was described
        self._modules = list(frozen.modules())
        self._tensors = list_tensors(frozen)
        self._snapshots = list(map(Snapshot, self._tensors))
        self._addresses = [internals.address(each.copy) for each in self._snapshots]
        self.accept_attributes()
        self.key = self._description, tuple(digests)

    def accept_attributes(self) -> None:
        """Takes the attributes as they now are, since a module may set up a cache as it runs."""
        self._attributes = _list_attributes(self._modules)
        if self._has_run:
            self._description, self._has_run = self.describe(), False

    def run(self, args: Any, kwargs: Any) -> Any:
        self._has_run = True
        return compute(self.frozen, args, kwargs)

    def describe(self) -> Hashable:
        """A digest of all but the weights' values. Plain data goes as text, which is quicker."""
        others: dict[int, tuple[int, Any]] = {}
        own = {id(each): n for n, each in enumerate([*self._modules, *self._tensors])}

        def plain(value: Any) -> Any:
            if type(value) in _SCALARS:
                return value
            if isinstance(value, weakref.ref):
                return plain(value())
            if id(value) in own:
                return {"own": own[id(value)]}
            if isinstance(value, MethodType):
                return {"method": plain((value.__func__, value.__self__))}
            if type(value) is partial:
                return {"partial": plain((value.func, value.args, [*value.keywords.items()]))}
            if type(value) in (list, tuple):
                return type(value)(map(plain, value))
            return {"other": others.setdefault(id(value), (len(others), value))[0]}

        layers = [
            (
                plain(type(m)),
                type(m).__module__,
                {k: plain(v) for k, v in read_module_state(m).items()},
            )
            for m in self._modules
        ]
        text = repr([layers, [tensor.dtype for tensor in self._tensors]])
        return digest_value([text, *(value for _, value in others.values())], self._owner)

    def has_changed(self, thoroughly: bool = False) -> bool:
        """Whether a weight or an attribute has. `thoroughly` also looks within the attributes."""
        now, then = _list_attributes(self._modules), self._attributes
        if len(now) != len(then) or not (
            all(map(is_, now, then)) or all(map(_are_same, now, then))
        ):
            return True
        unwritten = list(map(internals.address, self._tensors)) == self._addresses
        if any(t.requires_grad for t in self._tensors) or (
            not unwritten and self.weights_changed()
        ):
            return True
        return thoroughly and self.describe() != self._description

    def weights_changed(self) -> bool:
        tensors = list_tensors(self.frozen)
        same = len(tensors) == len(self._tensors) and all(map(is_, tensors, self._tensors))
        return not (same and all(map(Snapshot.matches, self._snapshots, tensors)))

    def save_attributes(self) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """Pairs each of the modules' tables of attributes with a copy, for `put_back`."""
        return [(table, dict(table)) for m in self._modules for table in internals.list_tables(m)]

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def put_back(self, places: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
        """Undoes what running it on rows outside the batch did to its attributes and weights."""
        for table, before in places:
            table.clear()
            table.update(before)
        for tensor, snapshot in zip(self._tensors, self._snapshots, strict=True):
            if not snapshot.matches(tensor):
                tensor.data.copy_(snapshot.copy)


def _list_attributes(modules: list[Any]) -> list[Any]:
    return [
        value for m in modules for table in internals.list_tables(m) for value in table.values()
    ]


def _pick_tensors(values: list[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def _are_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in (int, float) and one == other)
