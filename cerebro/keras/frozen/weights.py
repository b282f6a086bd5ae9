"""A Keras model's weights, as `FrozenWeights` takes them."""

from collections.abc import Hashable
from typing import Any

import keras

from cerebro.data.tensors.decoding import Array
from cerebro.keras import backends, internals, variables
from cerebro.models.frozen import digest_weight


class KerasWeights:
    """The `ModelWeights` of a Keras model.

    Both Keras backends copy a tensor before they change it, so no trial can spoil a shared one.

    A layer that is not frozen may keep state in weights that do not train. Batch norm's never
    counts as frozen. Nor does any layer's if the trial `is_parallel`, since copies average it.
    """

    def __init__(self, model: Any, is_parallel: bool) -> None:
        self._backend = backends.current()
        self._weights = list({id(weight): weight for weight in model.weights}.values())
        self._raw = list(map(internals.raw, self._weights))
        self._stateful = {
            id(weight): layer
            for layer in internals.all_layers(model)  # so a weight's own layer comes last
            if is_parallel or isinstance(layer, keras.layers.BatchNormalization)
            for weight in layer.weights
        }

    def __len__(self) -> int:
        return len(self._weights)

    def belong_to(self, model: Any) -> bool:
        """Whether the model still has just these weights; its first trace may make more."""
        return set(map(id, model.weights)) == set(map(id, self._weights))

    def variable(self, position: int) -> Any:
        return self._raw[position]

    def frozen(self) -> list[int]:
        """Goes by the variables' flags: a model's `trainable=False` need not reach its layers."""
        learning = {key for key, layer in self._stateful.items() if layer.trainable}
        return [n for n, w in enumerate(self._weights) if not w.trainable and id(w) not in learning]

    def kind(self, position: int) -> Hashable:
        return "keras", self._weights[position].dtype

    def peek(self, position: int) -> Array:
        return self._backend.peek(self.tensor(position))

    def count_bytes(self, position: int) -> int:
        return self.peek(position).nbytes

    def digest(self, position: int) -> str:
        return digest_weight(self.peek(position))

    def tensor(self, position: int) -> Any:
        return self._backend.get_tensor(self._raw[position])

    def use(self, position: int, tensor: Any) -> None:
        self._backend.use_tensor(self._raw[position], tensor)

    def is_unchanged(self, position: int, tensor: Any) -> bool:
        return self._backend.same_values(self.tensor(position), tensor)

    def read(self, positions: list[int]) -> list[Array]:
        return variables.read(self._raw[position] for position in positions)

    def assign(self, arrays: dict[int, Array]) -> None:
        variables.assign([self._raw[position] for position in arrays], list(arrays.values()))
