"""A PyTorch trial's weights, as `FrozenWeights` shares them."""

from collections.abc import Hashable

from cerebro.data.tensors.decoding import Array
from cerebro.torch.frozen.snapshots import Snapshot, fills_own_memory, peek
from cerebro.torch.state.weights import Weights
from cerebro.torch.tensors import to_array
from cerebro.training.frozen.weights import LEAST_BYTES


class SharedWeights:
    """The `ModelWeights` of a PyTorch trial. A handle on memory is a `Snapshot`, or None.

    Memory is shared by copy on write, so nothing has to be undone when a weight thaws or changes.
    A weight that is mapped from a file stays where it is, since the system shares it that way.
    """

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        others = range(len(weights.parameters), len(weights)) if weights.frozen() else ()
        self._constants = [n for n in others if weights.at(n).nbytes >= LEAST_BYTES]

    def __len__(self) -> int:
        return len(self._weights)

    def frozen(self) -> list[int]:
        """Counts in a pretrained model's large buffers, such as masks, until they change."""
        return sorted({*self._weights.frozen(), *self._constants})

    def kind(self, position: int) -> Hashable:
        tensor = self._weights.at(position)
        return tensor.dtype, tensor.stride(), fills_own_memory(tensor)

    def peek(self, position: int) -> Array:
        return peek(self._weights.at(position))

    def count_bytes(self, position: int) -> int:
        return int(self._weights.at(position).nbytes)

    def digest(self, position: int) -> str:
        return Snapshot.find_digest(self._weights.at(position))

    def tensor(self, position: int) -> Snapshot | None:
        tensor = self._weights.at(position)
        return Snapshot.take(tensor) if fills_own_memory(tensor) else None

    def use(self, position: int, tensor: Snapshot | None) -> None:
        if tensor:
            tensor.lend_to(self._weights.at(position))

    def is_unchanged(self, position: int, tensor: Snapshot | None) -> bool:
        return bool(tensor and tensor.shares_memory_with(self._weights.at(position)))

    def read(self, positions: list[int]) -> list[Array]:
        return [to_array(self._weights.at(position)) for position in positions]

    def assign(self, arrays: dict[int, Array]) -> None:
        self._weights.assign_some(arrays)
