"""Deciding which outputs a Keras trial keeps, and telling the user."""

import keras

from cerebro.checks import listed
from cerebro.data.tensors.view import View
from cerebro.errors import ConfigError
from cerebro.keras import internals
from cerebro.keras.estimator import Estimator
from cerebro.keras.frozen.constants import Constants
from cerebro.keras.frozen.cut import Cut
from cerebro.keras.frozen.graph import Graph, has_graph
from cerebro.keras.frozen.weights import KerasWeights
from cerebro.keras.hooks.callbacks import hears_batches
from cerebro.keras.sequences.stateful import stateful_layers
from cerebro.layout import Layout
from cerebro.models.signature import Signature
from cerebro.training.frozen.outputs import largest_window, too_large
from cerebro.training.frozen.sharing import Sharing
from cerebro.training.frozen.weights import FrozenWeights

_STEP_METHODS = ("train_step", "test_step", "compute_loss", "compute_metrics")

Cuts = tuple[Cut | None, Cut | None]
"""The cut for training, and the cut for validation."""


class FrozenPart:
    """A trial's frozen weights, and where its model is cut.

    The cuts follow from the model and from which weights it shares, so every worker makes the same.
    """

    def __init__(
        self,
        estimator: Estimator,
        signature: Signature,
        view: View,
        layout: Layout,
        sharing: Sharing,
    ) -> None:
        self._model, self._signature, self._sharing = estimator.model, signature, sharing
        self._window = largest_window(layout, view, estimator.batch_size)
        self._wanted = estimator.cache_frozen and sharing.outputs is not None
        self._is_parallel = estimator.data_parallel is not None
        self._obstacle, self._augments = _obstacle(estimator), estimator.augment_fn is not None
        self._shared: tuple[KerasWeights, FrozenWeights] | None = None
        self._planned: dict[int, str] | None = None
        self._relied_on: set[int] = set()

    def weights(self) -> FrozenWeights:
        """The first call begins to share them, so the model must have made all of its weights."""
        if self._shared is None or not self._shared[0].belong_to(self._model):
            own = KerasWeights(self._model, self._is_parallel)
            self._shared = own, FrozenWeights(own, self._sharing.weights)
            if self._wanted and self._obstacle and self._digests():
                self.give_up(self._obstacle)
        return self._shared[1]

    def plan(self) -> Cuts:
        """Finds the cuts for the model as it now is."""
        if self._obstacle or not self._wanted:
            return None, None
        self.weights()
        self._planned, self._relied_on = self._digests(), set()
        if not self._planned:
            return None, None
        graph = Graph(self._model, self._signature)
        (train, in_training), (test, in_validation) = (self._cut(graph, t) for t in (True, False))
        if in_training == in_validation:
            self._sharing.say(f"Frozen layers: {in_training}.")
        else:
            self._sharing.say(
                f"Frozen layers: in training, {in_training}. In validation, {in_validation}."
            )
        return train, test

    def give_up(self, because: str) -> None:
        self._sharing.say(f"Frozen layers: all run at every step, because {because}.")

    def is_outdated(self) -> bool:
        """Whether the cuts may have changed since the last `plan`, as when a layer has thawed."""
        if self._planned is None:
            return False
        now = self._digests()
        return not (self._relied_on <= now.keys() and now.items() <= self._planned.items())

    def require_untouched(self) -> None:
        """Refuses a step that has changed a weight behind the kept outputs."""
        if self._relied_on and self.is_outdated():
            raise ConfigError(
                "A step changed the weights of a frozen layer whose outputs are kept. Pass "
                "cache_frozen=False to the Estimator."
            )

    def _digests(self) -> dict[int, str]:
        """The digests of the shared weights, by the ids of their variables."""
        assert self._shared is not None
        own, frozen = self._shared
        frozen.settle()
        return {id(own.variable(position)): digest for position, digest in frozen.digests.items()}

    def _cut(self, graph: Graph, training: bool) -> tuple[Cut | None, str]:
        """One pass's cut, and a phrase that tells of it."""
        if training and self._augments:
            return None, "all run at every step, because what an augment_fn gives may vary"
        sharing, columns = self._sharing, self._signature.columns
        assert sharing.outputs is not None and self._planned  # noqa: PT018
        constants = Constants(graph, columns, self._planned, sharing.findings, training)
        cut = Cut(graph, constants.found, self._signature, sharing.outputs, self._window, training)
        weights = [[id(internals.raw(weight)) for weight in call.weights] for call in graph.calls]
        self._relied_on.update(weight for number in cut.relied_on for weight in weights[number])
        left = [
            number
            for number, own in enumerate(weights)
            if number not in cut.skipped and any(weight in self._planned for weight in own)
        ]
        phrases = []
        if cut.kept:
            names = listed(_get_name(graph, number) for number in cut.kept)
            phrases.append(f"those up to {names} run once for each row")
        if left or not cut.kept:
            causes = (constants.causes[number] for number in left if number in constants.causes)
            cause = next(causes, None) or self._explain_not_kept(graph, constants, left)
            phrases.append(f"{'others' if cut.kept else 'all'} run at every step, because {cause}")
        return cut if cut.kept else None, "; ".join(phrases)

    def _explain_not_kept(self, graph: Graph, constants: Constants, calls: list[int]) -> str:
        """Why the last of these constant calls has no outputs kept."""
        if not calls:
            return "no layer uses their weights alone"
        name, last = _get_name(graph, calls[-1]), constants.found[calls[-1]]
        if too_large(last.row_bytes, self._window):
            return f'the outputs of "{name}" take {last.row_bytes:,} bytes a row, which is too much'
        why = "have a mask" if last.masked else "are quicker to compute than to keep"
        return f'the outputs of "{name}" {why}'


def _obstacle(estimator: Estimator) -> str | None:
    """What keeps a model from being cut anywhere."""
    if estimator.transformation_fn:
        return "what a transformation_fn gives may vary"
    if stateful_layers(estimator.model):
        return "the model is stateful"
    if not has_graph(estimator.model):
        return "the model is not Sequential or Functional"
    if not internals.has_own(estimator.model, *_STEP_METHODS):
        return f"the model replaces one of {listed(_STEP_METHODS)}"
    return "a callback runs between batches" if hears_batches(estimator) else None


def _get_name(graph: Graph, number: int) -> str:
    """The name of that call's layer, or of the last before it."""
    while not isinstance(graph.calls[number].operation, keras.Operation):
        number = graph.calls[number].sources[0].call
    return str(graph.calls[number].operation.name)
