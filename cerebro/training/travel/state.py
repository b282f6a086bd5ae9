"""`TravellingState`: how all that a trial reaches differs from what its builder made."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from types import FunctionType
from typing import Any, NamedTuple

from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.training.frozen.weights import FrozenWeights
from cerebro.training.travel.kinds import Contents, Kind, Replaced, find_kinds, is_same
from cerebro.training.travel.pickling import DataUnpickler, StatePickler, StateUnpickler, Withheld
from cerebro.training.travel.walking import IN_A_SET, walk

Selection = Callable[[Any, Any, Any], bool]
"""Given a built object, the key of one of its entries and the new entry: whether to take that."""

_MOST_REMEMBERED = 1 << 20  # bytes
_CONTAINERS = ("builtins", "collections")


class Saved(NamedTuple):
    """A state's changes, pickled, and the large arrays that those refer to."""

    content: bytes
    arrays: list[Array]

    @property
    def is_empty(self) -> bool:
        return self.content.index(b"\n") + 1 == len(self.content)  # there is only the header


class Edit(NamedTuple):
    """What turns one object's contents, as they were built, into its present ones.

    `order` has all the keys, if they are not the remaining ones followed by the new ones.
    """

    removed: list[Any]
    entries: Contents
    order: list[Any] | None = None

    @classmethod
    def between(cls, built: Contents, now: Contents) -> "Edit":
        removed = [key for key in built if key not in now]
        entries = {k: v for k, v in now.items() if k not in built or not is_same(v, built[k])}
        edit = cls(removed, entries)
        in_order = all(map(is_same, edit.apply(built), now))
        return edit if in_order else cls(removed, entries, list(now))

    def apply(self, built: Contents) -> Contents:
        contents = built | self.entries
        for key in self.removed:
            contents.pop(key, None)
        return {key: contents[key] for key in self.order or () if key in contents} | contents

    def select(self, value: Any, selection: Selection | None) -> "Edit":
        if selection is None:
            return self
        entries = {key: each for key, each in self.entries.items() if selection(value, key, each)}
        return self._replace(entries=entries)


@dataclass(eq=False, slots=True)
class _Part:
    """What one built object held, in one of its kinds. `number` counts its kinds."""

    root: str
    path: str
    number: int
    value: Any
    kind: Kind
    built: Contents


class TravellingState:
    """Saves how all that some roots reach has changed, and makes those changes in another build.

    Make it straight after the build. Each object that is there by then is known by its path, such
    as "model.options", and is changed in place, so that whatever else holds it sees the change.
    Objects that are made later are pickled. What has not changed is never pickled, and need not be
    picklable. A framework derives a class, to give its own objects `kinds`, and to `reduce` them.

    Args:
        roots: By name. An object belongs to the first that reaches it.
        shunned: Objects to leave out, with all that only they reach.

    Attributes:
        frozen: If set, a copy of one of its shared weights is saved as a reference. Its `values`
            must be stored along with each state.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        frozen: FrozenWeights | None = None,
        shunned: Iterable[Any] = (),
    ) -> None:
        self.frozen = frozen
        self._roots: list[str] = []
        self._digests: set[str] = set()
        self._built: dict[str, Any] = {}
        self._namespaces: dict[int, FunctionType] = {}
        self._parts: dict[tuple[str, int], _Part] = {}
        self._arrays: Sequence[Array] | None = []
        self._shunned = list(shunned)
        self.extend(roots)

    def extend(self, roots: Mapping[str, Any]) -> list[Any]:
        """Takes what further roots reach for built, and returns those objects that are new.

        Every build must add the same roots in the same state, before it loads a later one.
        """
        self._roots += roots
        known = self.objects
        for root, path, value, held in walk(roots, self.kinds, known + self._shunned):
            while path in self._built:  # a key may have a dot in it
                path += "'"
            self._built[path] = value
            if type(value) is FunctionType:
                self._namespaces.setdefault(id(value.__globals__), value)
            for number, (kind, contents) in enumerate(held):
                built = kind.read(value) if kind.is_leaf else contents
                self._parts[path, number] = _Part(root, path, number, value, kind, built)
        self._paths = {id(value): path for path, value in self._built.items()}
        watched = [part for part in self._parts.values() if part.kind.can_change]
        self._replaced = [part for part in watched if isinstance(part.kind, Replaced)]
        self._empty = [part for part in watched if _is_empty_container(part)]
        self._empty_containers = [part.value for part in self._empty]
        apart = {*self._replaced, *self._empty}
        self._others = [part for part in watched if part not in apart]
        return self.objects[len(known) :]

    def kinds(self, cls: type) -> Sequence[Kind]:
        """How a class's objects hold state. With none, they have paths but are not entered."""
        return find_kinds(cls)

    def reduce(self, value: Any) -> Any:
        """Gives the `__reduce__` of an object that was made after the build, or NotImplemented."""
        return NotImplemented

    def prepare(self) -> None:
        """Comes before each look at what has changed."""

    def is_harmless(self, value: Any) -> bool:
        """Whether a pickle that is not trusted may name this class or function, and call it."""
        return False

    @property
    def objects(self) -> list[Any]:
        """All that the roots reached as they were built, in an order that every build agrees on."""
        return list(self._built.values())

    def list_built(self, *roots: str) -> list[Any]:
        """Lists the built objects that belong to these roots, and that hold state."""
        return [part.value for part in self._parts.values() if part.root in roots]

    def reach(self, values: Iterable[Any], shunned: Iterable[Any] = ()) -> list[Any]:
        """All that these reach now, other than through the user's modules or through `shunned`."""

        def kinds(cls: type) -> list[Kind]:
            return [kind for kind in self.kinds(cls) if not kind.is_global]

        return [each.value for each in walk({"": list(values)}, kinds, shunned)]

    def save(
        self, within: Iterable[Any] | None = None, selection: Selection | None = None
    ) -> Saved:
        """Saves the changes of all built objects, or of those in `within`, which `reach` gives.

        Raises a ConfigError that names what has changed and cannot travel.
        """
        edits = [(part, edit.select(part.value, selection)) for part, edit in self._find_edits()]
        if within is not None:
            ids = set(map(id, within))
            edits = [(p, edit) for p, edit in edits if id(p.value) in ids and not p.kind.is_global]
        elif self.frozen:
            self._digests.update(self.frozen.digests.values())
        by_root: dict[str, list[Any]] = {}
        for part, edit in edits:
            if not part.kind.can_travel or IN_A_SET in part.path:
                held = "only a set holds it" if part.kind.can_travel else "it cannot be pickled"
                raise _make_refusal(part.path, f"it is a {type(part.value).__name__}, and {held}")
            if any(edit):
                by_root.setdefault(part.root, []).append((part.path, part.number, *edit))
        digests = sorted(self._digests) if within is None else []
        pickler = self._make_pickler(stream := io.BytesIO(), digests)
        roots = [root for root in self._roots if root in by_root]
        try:
            for root in roots:
                pickler.dump(by_root[root])
        except Exception as error:
            raise self._name_culprit(edits, error) from error
        if within is None:
            self._remember(pickler.arrays)
        header = json.dumps({"roots": roots, "frozen": digests})
        return Saved(header.encode() + b"\n" + stream.getvalue(), pickler.arrays)

    def load(
        self,
        content: bytes,
        arrays: Sequence[Array] | None,
        until: str | None = None,
        selection: Selection | None = None,
        trusted: bool = True,
    ) -> None:
        """Makes the saved changes, and undoes all others.

        Args:
            content: That of a `Saved`, from any build of the trial or of its parent.
            arrays: Those of the same `Saved`; None if they equal the last that it saved or loaded.
            until: The last root to take, if not all.
            selection: Which entries to take, if not all.
            trusted: If False, no code is run that the content names. `Withheld` stands for it.
        """
        stream = io.BytesIO(content)
        header = json.loads(stream.readline())
        if arrays is None:
            arrays = self.save().arrays if self._arrays is None else self._arrays
        self._remember(arrays)
        self._digests = set(header["frozen"])
        unpickler = (StateUnpickler if trusted else DataUnpickler)(
            stream, self._built, arrays, self._fetch
        )
        if isinstance(unpickler, DataUnpickler):
            unpickler.admits = self.is_harmless
        changed, unread = self._find_changed(), header["roots"]
        try:
            for root in self._roots[: self._roots.index(until) + 1 if until else None]:
                saved = []
                while root in unread:
                    saved = unpickler.load()
                    del unread[0]
                self._write([part for part in changed if part.root == root], saved, selection)
        except Exception as error:
            if isinstance(unpickler, DataUnpickler) and unpickler.has_withheld:
                raise ConfigError(Withheld.ADVICE) from error
            raise

    def has_changed(self) -> bool:
        """Whether anything may differ from what was built."""
        return bool(self._find_changed())

    def revert(self) -> None:
        """Undoes every change that can be undone."""
        self._write(self._find_changed(), [], None)

    def _remember(self, arrays: Sequence[Array]) -> None:
        """Keeps the latest arrays if they are small, which spares `load` from saving them anew."""
        is_small = sum(array.nbytes for array in arrays) < _MOST_REMEMBERED
        self._arrays = [array.copy() for array in arrays] if is_small else None

    def _write(self, changed: list[_Part], saved: list[Any], selection: Selection | None) -> None:
        """An edit of an object that this build lacks is passed over, as for a child's."""
        wanted = {part: part.built for part in changed if part.kind.can_travel}
        for path, number, *edit in saved:
            if part := self._parts.get((path, number)):
                wanted[part] = Edit(*edit).select(part.value, selection).apply(part.built)
        for part in sorted(wanted, key=lambda part: part.number):
            part.kind.write(part.value, wanted[part])

    def _find_edits(self) -> Iterator[tuple[_Part, Edit]]:
        for part in self._find_changed():
            edit = Edit.between(part.built, part.kind.read(part.value))
            if any(edit):
                yield part, edit

    def _find_changed(self) -> list[_Part]:
        """The parts that may differ from what was built."""
        self.prepare()
        outdated = [part for part in self._replaced if part.kind.differs(part.value, part.built)]
        while outdated:  # the inner first, since copying an object may write to those that it holds
            held = {id(entry) for part in outdated for entry in part.built.values()}
            outdated.sort(key=lambda part: id(part.value) in held)
            self._give_up(outdated.pop())
        filled = compress(self._empty, map(len, self._empty_containers))  # most of a network's
        return [*(p for p in self._others if p.kind.differs(p.value, p.built)), *filled]

    def _give_up(self, part: _Part) -> None:
        """Takes a fresh copy for the built object, so the changed one counts as made later."""
        assert isinstance(part.kind, Replaced)
        changed = part.value
        try:
            part.value = self._built[part.path] = part.kind.remake(part.built)
        except Exception as error:
            raise _make_refusal(part.path, f"it cannot be copied: {error}") from error
        self._paths[id(part.value)] = self._paths.pop(id(changed))
        for holder in self._parts.values():
            for key in [key for key, entry in holder.built.items() if entry is changed]:
                holder.built[key] = part.value
                if isinstance(holder.kind, Replaced):
                    self._give_up(holder)

    def _fetch(self, digest: str) -> Array:
        assert self.frozen is not None
        return self.frozen.fetch_copy(digest)

    def _make_pickler(self, stream: io.BytesIO, digests: Iterable[str] = ()) -> StatePickler:
        return StatePickler(stream, self._paths, self._namespaces, set(digests), self.reduce)

    def _name_culprit(self, edits: list[tuple[_Part, Edit]], error: Exception) -> ConfigError:
        for part, edit in edits:
            for key, entry in edit.entries.items():
                try:
                    self._make_pickler(io.BytesIO()).dump((key, entry))
                except Exception as own:
                    path = f"{part.path}.{key}" if isinstance(key, str | int) else part.path
                    return _make_refusal(path, f"it cannot be pickled: {own}")
        return _make_refusal("a part of it", f"it cannot be pickled: {error}")


def _is_empty_container(part: _Part) -> bool:
    cls = type(part.value)
    is_container = cls.__module__ in _CONTAINERS and hasattr(cls, "clear")
    return is_container and not part.built and part.number == 0


def name_path(path: str) -> str:
    """Writes an object's path as its user would."""
    return re.sub(r"\.(cell_contents|__class__|__self__|_modules|_buffers)\b", "", path)


def _make_refusal(path: str, why: str) -> ConfigError:
    name = name_path(path)
    return ConfigError(
        f"A trial moves between workers with all that has changed in it, but {name} cannot "
        f"travel: {why.rstrip('.')}. Create such an object where it is used, and do not keep it."
    )
