"""Predicting with several Keras models at once, so that the layers that they share run once."""

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import keras

from cerebro.data.tensors.decoding import Array
from cerebro.keras.frozen.graph import Graph, LayerCall, Ref, has_graph
from cerebro.keras.stored.loading import LoadedKeras
from cerebro.keras.stored.predicting import KerasForward
from cerebro.models.predictor import JointForward
from cerebro.storage.checksums import checksum


def join_forwards(loaded: Sequence[LoadedKeras]) -> JointForward | None:
    """Gives None unless the models are graphs in which some layers with weights are the same."""
    signature = loaded[0].signature
    for each in loaded:
        is_plain = has_graph(each.native) and not each.signature.transformed
        has_base = any(not layer.trainable and layer.weights for layer in each.native.layers)
        if not (is_plain and has_base and each.signature.inputs == signature.inputs):
            return None
    joint = _Joint([Graph(each.native, each.signature) for each in loaded], signature.inputs)
    if not joint.shares_weights():
        return None
    forward = KerasForward(joint, signature, None)
    ends = list(accumulate((len(each.signature.outputs) for each in loaded), initial=0))

    def predict(arrays: list[Array], batch_rows: int) -> list[list[Array]]:
        outputs = forward(arrays, batch_rows)
        return [outputs[start:stop] for start, stop in pairwise(ends)]

    return predict


class _Joint(keras.Model):  # type: ignore[misc]
    """Gives all graphs' outputs in one list. Calls that are alike are made only once."""

    def __init__(self, graphs: list[Graph], nesting: Any) -> None:
        super().__init__(name="members")
        self.members = [graph.model for graph in graphs]
        numbers: dict[Hashable, int] = {}
        plans = [(graph, _number_calls(graph, numbers)) for graph in graphs]
        self._get_plans: Callable[[], Any] = lambda: plans  # so that Keras does not track them
        self._wires, self.built = tuple(keras.tree.flatten(nesting)), True

    def shares_weights(self) -> bool:
        plans = self._get_plans()
        weighty = [n for g, own in plans for c, n in zip(g.calls, own, strict=True) if c.weights]
        return len(set(weighty)) < len(weighty)

    def call(self, inputs: Any) -> list[Any]:
        tensors = zip(self._wires, keras.tree.flatten(inputs), strict=True)
        results, outputs = {wire: [tensor] for wire, tensor in tensors}, list[Any]()
        for graph, numbers in self._get_plans():

            def look_up(source: Ref, numbers: list[int] = numbers) -> Any:
                return results[numbers[source.call]][source.output]

            for call, number in zip(graph.calls, numbers, strict=True):
                if number not in results:
                    results[number] = call.run(look_up)
            outputs += map(look_up, keras.tree.flatten(graph.outputs))
        return outputs


def _number_calls(graph: Graph, numbers: dict[Hashable, int]) -> list[int]:
    """Gives equal numbers to the calls, in any graphs, that must have equal results."""
    own: list[int] = []
    for place, call in enumerate(graph.calls):
        key: Hashable = place
        if call.operation is not None:
            key = _describe(call), repr(call.arguments(lambda ref: (own[ref.call], ref.output)))
        own.append(numbers.setdefault(key, len(numbers)))
    return own


def _describe(call: LayerCall) -> Hashable:
    """A layer is known by its settings and weights only if it holds no code of the user's."""
    operation = call.operation
    if not isinstance(operation, keras.Operation):
        return operation  # type: ignore[no-any-return]
    functions = (each for each in vars(operation).values() if callable(each))
    modules = (str(getattr(each, "__module__", "")) for each in (operation, *functions))
    is_own = all(module.startswith("keras.") for module in modules)
    if not is_own or isinstance(operation, keras.Model) or hasattr(operation, "layer"):
        return object()
    config = {name: value for name, value in operation.get_config().items() if name != "name"}
    weights = (keras.ops.convert_to_numpy(weight).tobytes() for weight in call.weights)
    return id(type(operation)), repr(config), tuple(map(checksum, weights))
