"""Answering a step's calls of `Frozen` modules with kept outputs, where that changes no answer."""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from cerebro.data.loading.loader import Window
from cerebro.data.tensors.decoding import Array
from cerebro.models.frozen import digest_weight
from cerebro.models.signature import Signature
from cerebro.torch import internals
from cerebro.torch.batches import Batches
from cerebro.torch.estimator import Estimator
from cerebro.torch.frozen.blocks import Blocks, Form
from cerebro.torch.frozen.calls import ArgumentSource, Call, make_key
from cerebro.torch.frozen.module import Frozen, compute, intercepting
from cerebro.torch.frozen.parts import NotKept, Part, digest_value, list_tensors
from cerebro.torch.frozen.snapshots import Snapshot
from cerebro.torch.state.settings import SETTINGS, read_arithmetic
from cerebro.torch.state.weights import Weights
from cerebro.torch.tensors import device, on_device, to_array
from cerebro.training.frozen.sharing import Sharing
from cerebro.training.frozen.weights import LEAST_BYTES, FrozenWeights

Site = tuple[str, bool, int]
"""A part's name, whether the step trains, and how often the step has called that part before."""


class Answered(NamedTuple):
    """A kept output, for all rows of a window and for those of one batch."""

    key: Hashable
    window: Any
    rows: Any


def name_frozen_parts(estimator: Estimator) -> dict[Frozen, str]:
    """The model's `Frozen` modules, with their names."""
    return {m: name for name, m in estimator.model.named_modules() if isinstance(m, Frozen)}


def may_keep(estimator: Estimator, sharing: Sharing) -> bool:
    """Whether a trial's outputs can be kept at all. If it has frozen layers, it says why not."""
    if not estimator.cache_frozen or sharing.outputs is None:
        return False
    if not name_frozen_parts(estimator):
        if not all(parameter.requires_grad for parameter in estimator.model.parameters()):
            sharing.say("No frozen layer's outputs are kept, because none is marked with Frozen.")
        return False
    if estimator.compile or any(map(internals.is_compiled, estimator.model.modules())):
        sharing.say("No Frozen part's outputs are kept, because the model is compiled.")
        return False
    return True


def take_from_files(estimator: Estimator) -> None:
    """Copies `Frozen` weights that are mapped from a file, since a write to one would not show."""
    for tensor in (each for part in name_frozen_parts(estimator) for each in list_tensors(part)):
        dense = tensor.layout == torch.strided
        if dense and not (internals.can_copy_on_write(tensor) or internals.has_aliases(tensor)):
            tensor.data = tensor.detach().clone()


class Keeper:
    """One trial's use of kept outputs. It decides at each call, from the trial's state alone.

    Attributes:
        given_up: The sites that it no longer tries, with why. They are part of the trial's state.
        answered: The kept outputs that the window's latest batch got, in order.
    """

    CHECKED_BATCHES = 2
    """A window's first batch fetches the outputs, and its second sees that no part has changed."""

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
        self._names = name_frozen_parts(estimator)
        self._token = object()
        self._collates = estimator.collate_fn is not None
        wires = signature.wires if self._collates else signature.input_wires
        self._source = wires, digest_value([estimator.collate_fn, signature.inputs], self._token)
        self._called: set[str] = set()
        self._wanted: dict[Site, Hashable] = {}
        self._round: _Round | None = None
        self.given_up: dict[Site, str] = {}
        self.answered: list[Answered] = []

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
        round_, step = self._round, _Step(torch.tensor(rows), training)
        self.answered = []
        leaves, nesting = internals.flatten(inputs)
        for number, leaf in enumerate(leaves if not drew else ()):
            if isinstance(leaf, torch.Tensor):
                if not internals.can_copy_on_write(leaf):
                    leaves[number] = leaf.clone()
                key = self._source, str(nesting) if self._collates else None, number
                step.note(leaves[number], ArgumentSource(key, number))
        with intercepting(lambda *call: self._answer(round_, step, *call)):
            yield internals.unflatten(leaves, nesting)
        round_.batches += 1

    def end_visit(self) -> None:
        """Lets go of the window's outputs."""
        for name in self._list_uncalled() if self._round else ():
            self._sharing.say(
                f'Frozen "{name}" was never called itself, so no outputs are kept for it. For a '
                "method such as forward_features, freeze a module whose forward calls that."
            )
        self._round, self.answered = None, []

    def list_answered_keys(self) -> list[Hashable]:
        return [each.key for each in self.answered]

    def _list_uncalled(self) -> list[str]:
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
            return compute(frozen, args, kwargs)
        name = self._names[frozen]
        site = name, step.training, step.calls[name]
        step.calls[name] += 1
        self._called.add(name)
        try:
            with intercepting(None):
                return self._look_up(round_, step, site, frozen, (args, kwargs))
        except NotKept as reason:
            self._say(site, f"runs for every batch, because {reason}")
        return compute(frozen, args, kwargs)  # a part within it may still be kept

    def _look_up(
        self, round_: "_Round", step: "_Step", site: Site, frozen: Frozen, given: Any
    ) -> Any:
        if site in self.given_up:
            raise NotKept(self.given_up[site])
        if torch.is_inference_mode_enabled():
            raise NotKept("it is called within inference_mode")
        call = self._describe_call(round_, step, frozen, given)
        try:
            first = site not in round_.keys
            if call.part.has_changed(thoroughly=not first and round_.batches == 1):
                raise NotKept("it changes during an epoch")
            if round_.keys.setdefault(site, call.key) != call.key:
                raise NotKept("its arguments change from batch to batch")
            if first:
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
            outputs = form.fill(tensors, partial(compute, frozen, *given))
            pairs = zip(whole, tensors, strict=True)
            self.answered += [Answered((site, call.key), *pair) for pair in pairs]
        if first:
            call.part.accept_attributes()
        for number, tensor in enumerate(tensors):
            step.note(tensor, ArgumentSource((call.key, number), number, call))
        return outputs

    def _describe_call(self, round_: "_Round", step: "_Step", frozen: Frozen, given: Any) -> Call:
        leaves, nesting = internals.flatten(given)
        for number, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                leaves[number] = step.find_source(leaf)
                if leaves[number] is None:
                    raise NotKept(
                        "its input is neither the batch's own nor another Frozen part's output. "
                        "Preprocessing that is not random can go inside the Frozen"
                    )
        if not any(isinstance(leaf, ArgumentSource) for leaf in leaves):
            raise NotKept("it is given no rows")
        try:
            arguments = tuple(map(make_key, leaves)), str(nesting)
        except TypeError as kind:
            raise NotKept(f"it is given a {kind}, which is no tensor") from None
        if frozen not in round_.parts:
            round_.parts[frozen] = self._describe_part(frozen)
        if isinstance(part := round_.parts[frozen], str):
            raise NotKept(part)
        where = device().type
        precision = torch.get_autocast_dtype(where) if torch.is_autocast_enabled(where) else None
        matmul = SETTINGS["float32_matmul_precision"].read()  # which a step may switch
        key = part.key, arguments, precision, matmul, round_.settings
        return Call(key, part, tuple(leaves), nesting, precision)

    def _describe_part(self, frozen: Frozen) -> Part | str:
        """The part as it is now, or why its outputs cannot be kept."""
        tensors = list_tensors(frozen.eval())
        if any(tensor.requires_grad for tensor in tensors):
            return "it has been thawed"
        if any(tensor.layout != torch.strided for tensor in tensors):
            return "it holds a sparse tensor"
        self._frozen.settle()  # a step may have changed one
        shared = {id(self._weights.at(n)): digest for n, digest in self._frozen.digests.items()}
        if sum(tensor.nbytes for tensor in tensors if id(tensor) not in shared) >= LEAST_BYTES:
            return "its weights have changed since it was built"
        digests = [shared.get(id(tensor)) or digest_weight(to_array(tensor)) for tensor in tensors]
        return Part(frozen, digests, self._token)

    def _open(self, round_: "_Round", site: Site, call: Call) -> None:
        assert self._sharing.outputs is not None
        self._wanted[site] = call.key
        self._sharing.outputs.want(self, self._wanted.values())
        form = round_.blocks.find_form(call)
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
    """What holds for one window's batches."""

    def __init__(self, window: Window, blocks: Blocks) -> None:
        self.window, self.blocks = window, blocks
        self.batches = 0
        self.settings = read_arithmetic()
        self.parts: dict[Frozen, Part | str] = {}
        self.keys: dict[Site, Hashable] = {}
        self.outputs: dict[Site, tuple[Form, list[Any] | None]] = {}


class _Step:
    """One batch: its rows' numbers in the window, and how often it has called each part."""

    def __init__(self, rows: Any, training: bool) -> None:
        self.rows, self.training = rows, training
        self.calls = Counter[str]()
        self._known: dict[
            int, tuple[Any, Snapshot, ArgumentSource]
        ] = {}  # a held tensor keeps its id

    def note(self, tensor: Any, source: ArgumentSource) -> None:
        """Notes where a tensor comes from, if it has an entry for each row."""
        if type(tensor) is torch.Tensor and tensor.shape[:1] == self.rows.shape:
            self._known[id(tensor)] = tensor, Snapshot(tensor), source

    def find_source(self, tensor: Any) -> ArgumentSource | None:
        """Finds what was noted of this very tensor, unless it has been written to since."""
        if id(tensor) not in self._known or tensor.requires_grad:
            return None
        _, snapshot, source = self._known[id(tensor)]
        return source if snapshot.matches(tensor) else None
