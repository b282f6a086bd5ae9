"""Frozen weights, which a worker holds once for all trials, and which checkpoints only name."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol
from weakref import WeakValueDictionary

from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.models import frozen
from cerebro.models.arrays import Values
from cerebro.models.frozen import FrozenFiles, References, digest_weight

LEAST_BYTES = 16 << 10
"""Frozen weights that come to less than this in all simply travel with their trial."""


class ModelWeights(Protocol):
    """A model's weights by position, as a framework gives `FrozenWeights` access to them.

    A "tensor" is the framework's own handle on a weight's memory. It must be copied on write, so
    that a weight which trains or is assigned changes no other that has used its tensor.
    """

    def __len__(self) -> int: ...

    def frozen(self) -> Iterable[int]:
        """The positions of those that do not train at present."""

    def kind(self, position: int) -> Hashable:
        """What else than its values must agree for two weights to use one tensor."""

    def peek(self, position: int) -> Array:
        """A weight's values, as `read` gives them, but with no copy where that can be avoided."""

    def count_bytes(self, position: int) -> int: ...

    def digest(self, position: int) -> str:
        """`digest_weight` of a weight's values, which it may know without reading them."""

    def tensor(self, position: int) -> Any:
        """A weight's tensor, for another trial to use."""

    def use(self, position: int, tensor: Any) -> None:
        """Makes a weight use this tensor, in place of memory of its own."""

    def is_unchanged(self, position: int, tensor: Any) -> bool:
        """Whether a weight certainly has the values first shared. None of them is read."""

    def read(self, positions: list[int]) -> list[Array]:
        """Copies these weights' values."""

    def assign(self, arrays: dict[int, Array]) -> None:
        """Sets these weights. Raises a ConfigError for another shape."""


@dataclass(eq=False)
class _Shared:
    """One tensor, which lives as long as a trial uses it."""

    key: Hashable
    digest: str
    tensor: Any


class WeightPool:
    """The frozen weights that one process holds. With no `files`, it keeps copies in memory.

    Attributes:
        stored: The digests that `fetch` is known to find.
    """

    def __init__(self, files: FrozenFiles | None) -> None:
        self.tensors = WeakValueDictionary[Hashable, _Shared]()
        self._files = files
        self._copies: dict[str, Array] = {}
        self.stored: set[str] = set()

    def store(self, weights: Mapping[str, Callable[[], Array]]) -> None:
        """Makes sure that `fetch` will find these, which are given by their digests."""
        new = {digest: get() for digest, get in weights.items() if digest not in self.stored}
        if self._files is None:
            self._copies |= {digest: array.copy() for digest, array in new.items()}
        elif new:
            self._files.write(new)
        self.stored.update(new)

    def fetch(self, digests: Iterable[str]) -> Mapping[str, Array]:
        found = self._copies if self._files is None else self._files.read(digests)
        self.stored.update(found)
        return found


class FrozenWeights:
    """Divides one trial's weights into those that it shares and those that travel with it.

    Those that are frozen when this is made are shared. One that thaws or changes travels from then
    on.
    """

    def __init__(self, weights: ModelWeights, pool: WeightPool) -> None:
        self._weights, self._pool = weights, pool
        self._shared: dict[int, _Shared] = {}
        positions = list(weights.frozen())
        if sum(map(weights.count_bytes, positions)) >= LEAST_BYTES:
            digests = {position: weights.digest(position) for position in positions}
            for position, key in self._keys(digests).items():
                self._join(position, key, digests[position])

    @property
    def digests(self) -> References:
        """The digests of the shared weights, by position, as of the last `settle`."""
        return {position: shared.digest for position, shared in self._shared.items()}

    @property
    def travelling(self) -> list[int]:
        return [position for position in range(len(self._weights)) if position not in self._shared]

    def settle(self) -> None:
        """Stops sharing each weight that has thawed or changed."""
        weights = self._weights
        still_frozen = set(weights.frozen()) if self._shared else set()
        for position, shared in list(self._shared.items()):
            if position not in still_frozen:
                del self._shared[position]
            elif not weights.is_unchanged(position, shared.tensor):
                if weights.digest(position) == shared.digest:
                    weights.use(position, shared.tensor)
                else:
                    del self._shared[position]

    def values(self) -> Values:
        """The groups "weights" and "frozen" of a checkpoint. It stores what they refer to."""
        self.settle()
        peek = self._weights.peek
        self._pool.store({s.digest: partial(peek, n) for n, s in self._shared.items()})
        own = self._weights.read(self.travelling)
        return {"weights": own, frozen.GROUP: frozen.pack_references(self.digests)}

    def assign(self, values: Values) -> None:
        """Takes the weights that `values` gave, in any process, for this trial or its parent."""
        references, own = frozen.read_references(values), values.get("weights", [])
        count = len(self._weights)
        if len(references) + len(own) != count:
            raise ConfigError(
                f"The builder made {count} weights, but {len(references) + len(own)} are stored. "
                "A builder must make the same model whenever it gets the same parameters."
            )
        self.settle()
        still_frozen = set(self._weights.frozen())
        keys = self._keys({n: digest for n, digest in references.items() if n in still_frozen})
        self._shared = {n: each for n, each in self._shared.items() if each.key == keys.get(n)}
        lacking = {n: digest for n, digest in references.items() if n not in self._shared}
        fetched = self._pool.fetch(lacking.values()) if lacking else {}
        others = (position for position in range(count) if position not in references)
        arrays = dict(zip(others, own, strict=True))
        self._weights.assign(arrays | {n: fetched[digest] for n, digest in lacking.items()})
        for position in lacking.keys() & keys.keys():
            self._join(position, keys[position], lacking[position])

    def shared_arrays(self) -> Iterator[tuple[str, Array]]:
        """Each shared weight's digest and values."""
        return ((s.digest, self._weights.peek(n)) for n, s in self._shared.items())

    def store(self, array: Array) -> str:
        """Stores something else that the search's trials have in common, and gives its digest."""
        digest = digest_weight(array)
        self._pool.store({digest: lambda: array})
        return digest

    def fetch_copy(self, digest: str) -> Array:
        """A copy of the stored weight that has this digest, in any process."""
        for position, shared in self._shared.items():
            if shared.digest == digest and self._weights.is_unchanged(position, shared.tensor):
                return self._weights.read([position])[0]
        return self._pool.fetch([digest])[digest].copy()

    def _keys(self, digests: References) -> dict[int, Hashable]:
        """Each weight's key in the pool.

        Equal weights of one model, such as biases of zero, get different keys, since one of them
        may change alone.
        """
        seen, keys = Counter[Hashable](), dict[int, Hashable]()
        for position, digest in sorted(digests.items()):
            content = digest, self._weights.kind(position)
            seen[content] += 1
            keys[position] = content, seen[content]
        return keys

    def _join(self, position: int, key: Hashable, digest: str) -> None:
        shared = self._pool.tensors.get(key)
        if shared is None:
            shared = self._pool.tensors[key] = _Shared(key, digest, self._weights.tensor(position))
        self._weights.use(position, shared.tensor)
        self._shared[position] = shared
