"""A PyTorch trial's weights, as `FrozenWeights` shares them."""

from collections.abc import Hashable

from cerebro.data.tensors.decoding import Array
from cerebro.torch.frozen.snapshots import Snapshot, fills_own_memory
from cerebro.torch.state.weights import Weights
from cerebro.torch.tensors import as_array, to_array


class SharedWeights:
    """The `ModelWeights` of a PyTorch trial. A handle on memory is a `Snapshot`, or None.

    Memory is shared by copy on write, so nothing has to be undone when a weight thaws or changes.
    A weight that is mapped from a file stays where it is, since the system shares it that way.
    """

    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def __len__(self) -> int:
        return len(self._weights)

    def frozen(self) -> list[int]:
        return self._weights.frozen()

    def kind(self, position: int) -> Hashable:
        tensor = self._weights.at(position)
        return tensor.dtype, tensor.stride(), fills_own_memory(tensor)

    def peek(self, position: int) -> Array:
        tensor = self._weights.at(position)  # NumPy's view of memory would end its sharing
        return to_array(tensor) if tensor.untyped_storage().resizable() else as_array(tensor)

    def tensor(self, position: int) -> Snapshot | None:
        tensor = self._weights.at(position)
        return Snapshot(tensor) if fills_own_memory(tensor) else None

    def use(self, position: int, tensor: Snapshot | None) -> None:
        if tensor:
            tensor.lend_to(self._weights.at(position))

    def is_unchanged(self, position: int, tensor: Snapshot | None) -> bool:
        return bool(tensor and tensor.shares_memory_with(self._weights.at(position)))

    def read(self, positions: list[int]) -> list[Array]:
        return [to_array(self._weights.at(position)) for position in positions]

    def assign(self, arrays: dict[int, Array]) -> None:
        self._weights.assign_some(arrays)
