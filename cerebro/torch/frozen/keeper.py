"""Answering a step's calls of `Frozen` modules with kept outputs, where that changes no answer."""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from cerebro.data.loading.loader import Window
from cerebro.data.tensors.decoding import Array
from cerebro.models.frozen import digest_of
from cerebro.models.signature import Signature
from cerebro.torch import internals
from cerebro.torch.batches import Batches
from cerebro.torch.estimator import Estimator
from cerebro.torch.frozen.blocks import Blocks, Form
from cerebro.torch.frozen.expressions import (
    Call,
    Input,
    Operation,
    Output,
    current_precision,
    plain_key,
)
from cerebro.torch.frozen.module import Frozen, computed, interceptor
from cerebro.torch.frozen.parts import NotKept, Part, key_of, tensors_of
from cerebro.torch.frozen.tracing import Constants, Tracer
from cerebro.torch.state.settings import SETTINGS, read_arithmetic
from cerebro.torch.state.weights import Weights
from cerebro.torch.tensors import on_device, to_array
from cerebro.training.frozen.sharing import Sharing
from cerebro.training.frozen.weights import LEAST_BYTES, FrozenWeights

Site = tuple[str, bool, int]
"""A part's name, whether the step trains, and how often the step has called that part before."""


def frozen_parts(estimator: Estimator) -> dict[Frozen, str]:
    """The model's `Frozen` modules, with their names."""
    return {m: name for name, m in estimator.model.named_modules() if isinstance(m, Frozen)}


def may_keep(estimator: Estimator, sharing: Sharing) -> bool:
    """Whether a trial's outputs can be kept at all. If it has frozen layers, it says why not."""
    if not estimator.cache_frozen or sharing.outputs is None:
        return False
    if not frozen_parts(estimator):
        if not all(parameter.requires_grad for parameter in estimator.model.parameters()):
            sharing.say("No frozen layer's outputs are kept, because none is marked with Frozen.")
        return False
    if estimator.compile or any(map(internals.is_compiled, estimator.model.modules())):
        sharing.say("No Frozen part's outputs are kept, because the model is compiled.")
        return False
    return True


def take_from_files(estimator: Estimator) -> None:
    """Copies `Frozen` weights that are mapped from a file, since a write to one would not show."""
    for tensor in (each for part in frozen_parts(estimator) for each in tensors_of(part)):
        dense = tensor.layout == torch.strided
        if dense and not (internals.can_copy_on_write(tensor) or internals.has_aliases(tensor)):
            tensor.data = tensor.detach().clone()


class Keeper:
    """One trial's use of kept outputs. It decides at each call, from the trial's state alone.

    Attributes:
        given_up: The sites that it no longer tries, with why. They are part of the trial's state.
    """

    def __init__(
        self,
        estimator: Estimator,
        signature: Signature,
        batches: Batches,
        weights: Weights,
        frozen: FrozenWeights,
        sharing: Sharing,
        most_rows: int,
    ) -> None:
        self._batches, self._weights, self._frozen = batches, weights, frozen
        self._sharing, self._most_rows = sharing, most_rows
        self._names = frozen_parts(estimator)
        self._token = object()
        self._collates = estimator.collate_fn is not None
        wires = signature.wires if self._collates else signature.input_wires
        self._source = wires, key_of([estimator.collate_fn, signature.inputs], self._token)
        self._constants: Constants = {}
        self._called: set[str] = set()
        self._wanted: dict[Site, Hashable] = {}
        self._round: _Round | None = None
        self.given_up: dict[Site, str] = {}

    @contextmanager
    def answering(
        self, window: Window, rows: Array, inputs: Any, training: bool, drew: bool
    ) -> Iterator[Any]:
        """Around one batch's forward pass. It gives the inputs to use.

        `rows` are the batch's numbers in the window. `drew` is whether collating it drew random
        numbers.
        """
        if self._round is None or self._round.window is not window:
            made = Blocks(window, self._batches, self._collates, self._most_rows, self._sharing)
            self._round = _Round(window, made)
        round_, tracer = self._round, Tracer(len(rows), self._constants)
        leaves, nesting = internals.flatten(inputs)
        for number, leaf in enumerate(leaves if not drew else ()):
            if isinstance(leaf, torch.Tensor):
                if not internals.can_copy_on_write(leaf):
                    leaves[number] = leaf.clone()
                key = self._source, str(nesting) if self._collates else None, number
                tracer.note(leaves[number], Input(key, number))
        step = _Step(tracer, torch.tensor(rows), training)
        token = interceptor.set(lambda *call: self._answer(round_, step, *call))
        if not round_.batches or round_.traced_calls:
            tracer.start()
        try:
            yield internals.unflatten(leaves, nesting)
        finally:
            tracer.stop()
            interceptor.reset(token)
            round_.batches += 1

    def end_visit(self) -> None:
        """Lets go of the window's outputs."""
        for name in self._uncalled() if self._round else ():
            self._sharing.say(
                f'Frozen "{name}" was never called itself, so no outputs are kept for it. For a '
                "method such as forward_features, freeze a module whose forward calls that."
            )
        self._round, self._constants = None, {}

    def _uncalled(self) -> list[str]:
        """The outermost parts that no step has called. One within a kept part never is."""
        names = list(self._names.values())
        outermost = [
            n for n in names if not any(n.startswith(f"{o}.") or (n and not o) for o in names)
        ]
        return [name for name in outermost if name not in self._called]

    def _answer(
        self, round_: "_Round", step: "_Step", frozen: Frozen, args: Any, kwargs: Any
    ) -> Any:
        if frozen not in self._names:  # as one that a step_fn holds
            return computed(frozen, args, kwargs)
        name = self._names[frozen]
        site = name, step.training, step.calls[name]
        step.calls[name] += 1
        self._called.add(name)
        try:
            with step.tracer.paused(), _unintercepted():
                outputs = self._kept(round_, step, site, frozen, (args, kwargs))
        except NotKept as reason:
            self._say(site, f"runs for every batch, because {reason}")
            outputs = computed(frozen, args, kwargs)  # a part within it may still be kept
        if round_.batches and step.calls.total() >= round_.traced_calls:
            step.tracer.stop()
        return outputs

    def _kept(self, round_: "_Round", step: "_Step", site: Site, frozen: Frozen, given: Any) -> Any:
        if site in self.given_up:
            raise NotKept(self.given_up[site])
        if step.tracer.recording or torch.is_inference_mode_enabled():
            raise NotKept("it is called within a mode of torch's, such as inference_mode")
        call = self._call(round_, step, frozen, given)
        if any(isinstance(leaf, Operation) for leaf in call.leaves):
            round_.traced_calls = max(round_.traced_calls, step.calls.total())
        try:
            first = site not in round_.keys
            if not first and call.part.has_changed(thoroughly=round_.batches == 1):
                raise NotKept("it changes during an epoch")
            if round_.keys.setdefault(site, call.key) != call.key:
                raise NotKept("what is done to its input changes from batch to batch")
            if first:
                if call.part.has_changed():
                    raise NotKept("it changes during an epoch")
                with self._batches.collating:  # so that no other thread draws meanwhile
                    self._open(round_, site, call)
        except NotKept as reason:
            self.given_up[site] = str(reason)
            raise
        form, whole = round_.outputs[site]
        if whole is None:  # but a dearer part that follows it may be kept
            outputs = call.part.run(*given)
            tensors = [t for t in internals.flatten(outputs)[0] if isinstance(t, torch.Tensor)]
        else:
            tensors = on_device([each.index_select(0, step.rows) for each in whole])
            outputs = form.filled(tensors)
        if first:
            call.part.accept_attributes()
        for number, tensor in enumerate(tensors):
            step.tracer.note(tensor, Output((call.key, number), call, number))
        return outputs

    def _call(self, round_: "_Round", step: "_Step", frozen: Frozen, given: Any) -> Call:
        leaves, nesting = internals.flatten(given)
        for number, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                leaves[number] = step.tracer.expression_of(leaf)
                if leaves[number] is None:
                    raise NotKept(
                        "its input is not known to depend on the row alone, as after augmentation, "
                        "dropout or a layer that is not Frozen"
                    )
        if not any(isinstance(leaf, Input | Operation | Output) for leaf in leaves):
            raise NotKept("it is given no rows")
        try:
            arguments = plain_key(leaves), str(nesting)
        except TypeError as kind:
            raise NotKept(f"it is given a {kind}, which is no tensor") from None
        if frozen not in round_.parts:
            round_.parts[frozen] = self._part(frozen)
        if isinstance(part := round_.parts[frozen], str):
            raise NotKept(part)
        precision = current_precision()
        matmul = SETTINGS["float32_matmul_precision"].read()  # which a step may switch
        key = part.key, arguments, precision, matmul, round_.settings
        return Call(key, part, tuple(leaves), nesting, precision)

    def _part(self, frozen: Frozen) -> Part | str:
        """The part as it is now, or why its outputs cannot be kept."""
        tensors = tensors_of(frozen.eval())
        if any(tensor.requires_grad for tensor in tensors):
            return "it has been thawed"
        if any(tensor.layout != torch.strided for tensor in tensors):
            return "it holds a sparse tensor"
        self._frozen.settle()  # a step may have changed one
        shared = {id(self._weights.at(n)): digest for n, digest in self._frozen.digests.items()}
        if sum(tensor.nbytes for tensor in tensors if id(tensor) not in shared) >= LEAST_BYTES:
            return "its weights have changed since it was built"
        digests = [shared.get(id(tensor)) or digest_of(to_array(tensor)) for tensor in tensors]
        return Part(frozen, digests, self._token)

    def _open(self, round_: "_Round", site: Site, call: Call) -> None:
        assert self._sharing.outputs is not None
        self._wanted[site] = call.key
        self._sharing.outputs.want(self, self._wanted.values())
        form = round_.blocks.form_of(call)
        if round_.blocks.is_worth_keeping(form):
            round_.outputs[site] = form, round_.blocks.for_window(call)
            self._say(site, "runs once for each row, and its outputs serve all trials and epochs")
        else:
            round_.outputs[site] = form, None
            self._say(site, "runs for every batch, because its outputs cost more to keep")

    def _say(self, site: Site, text: str) -> None:
        name = f'Frozen "{site[0]}"' if site[0] else "The Frozen model"
        self._sharing.say(f"In {'training' if site[1] else 'validation'}, {name} {text}.")


class _Round:
    """What holds for one window's batches.

    Attributes:
        traced_calls: How many of a step's calls it takes to pass the last that follows operations.
    """

    def __init__(self, window: Window, blocks: Blocks) -> None:
        self.window, self.blocks = window, blocks
        self.batches = self.traced_calls = 0
        self.settings = read_arithmetic()
        self.parts: dict[Frozen, Part | str] = {}
        self.keys: dict[Site, Hashable] = {}
        self.outputs: dict[Site, tuple[Form, list[Any] | None]] = {}


class _Step:
    """One batch: its rows' numbers in the window, and how often it has called each part."""

    def __init__(self, tracer: Tracer, rows: Any, training: bool) -> None:
        self.tracer, self.rows, self.training = tracer, rows, training
        self.calls = Counter[str]()


@contextmanager
def _unintercepted() -> Iterator[None]:
    token = interceptor.set(None)
    try:
        yield
    finally:
        interceptor.reset(token)
