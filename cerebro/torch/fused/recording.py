"""Taking one of a trial's own steps under a `Recorder`, and deciding whether it may be repeated."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from cerebro.models.signature import fill
from cerebro.torch.frozen.module import Frozen, get_answer, intercepting
from cerebro.torch.fused import internals
from cerebro.torch.fused.program import NotFused, Program, Slot, find_leaves
from cerebro.torch.fused.purity import Watch, noticing_effects, reaches_any
from cerebro.torch.fused.recorder import TOO_LARGE, Recorder, is_plain
from cerebro.torch.internals import flatten, is_compiled, storage_id, unflatten
from cerebro.torch.loop import PassTally
from cerebro.torch.objective import Scored
from cerebro.torch.state.generators import Generators
from cerebro.torch.stepping.step import Batch
from cerebro.torch.tensors import device
from cerebro.torch.trial_model import TorchTrialModel

_MOST_TRAINED_BYTES = 4 << 20
_MOST_BYTES_PER_INSTRUCTION = 256 << 10  # writing these takes as long as the Python that is saved


class Trained(NamedTuple):
    """A parameter that a step gives a gradient, and the slots of both."""

    parameter: Any
    weight: Slot
    gradient: Slot


@dataclass(frozen=True, eq=False)
class Recording:
    """A trial's step on a full batch, which may be repeated while its `watch` finds no change.

    Attributes:
        held: By storage, the trial's own tensors that the program reads, and may write to.
        feeds: By slot, which array has its rows: a window's own, and then the kept outputs.
        results: The flattened loss, outputs, divisor, labels and weights, which `nesting` nests.
        kept: The calls of `Frozen` parts that kept outputs answered.
    """

    program: Program
    watch: Watch
    held: dict[int, Any]
    feeds: dict[Slot, int]
    results: list[Any]
    nesting: Any
    trained: list[Trained]
    kept: list[Any]

    def pick_results(self, with_outputs: bool) -> list[Slot | None]:
        """Pick all the results, or else only the loss and its divisor."""
        if with_outputs:
            return self.results
        scored = self.scored
        return [slot if slot in (scored.loss, scored.divisor) else None for slot in self.results]

    @property
    def scored(self) -> Scored:
        """The slots of the step's results."""
        scored: Scored = unflatten(self.results, self.nesting)[0]
        return scored

    def is_current(self, model: TorchTrialModel) -> bool:
        return self.watch.has_roots(_list_roots(model)) and not self.watch.find_change()


def find_obstacle(model: TorchTrialModel) -> str | None:
    """Say what keeps a trial from being fused, as far as that shows without a step."""
    estimator, optimization = model.estimator, model.optimization
    trained = [each for each in model.module_weights.trained if each.requires_grad]
    modules, optimizer = list(estimator.model.modules()), optimization.optimizers[0]
    settings = [value for group in optimizer.param_groups for value in _settings(group)]
    obstacles = {
        "fusing is for CPUs, and it is on a GPU": device().type != "cpu",
        TOO_LARGE: sum(each.nbytes for each in trained) > _MOST_TRAINED_BYTES,
        "its data set makes each row in Python": model.signature.items is not None,
        "its collate_fn makes each batch in Python": estimator.collate_fn is not None,
        "its model takes text": any(wire.dtype == "string" for wire in model.signature.wires),
        "its model is compiled": estimator.compile
        or any(is_compiled(m) or isinstance(m, torch.jit.ScriptModule) for m in modules),
        'precision="16" looks at the gradients before each step': estimator.precision == "16",
        "a callback follows each of its steps": optimization.on_step is not None,
        "it has a list of optimizers": isinstance(estimator.optimizer, list),
        "its optimizer is not one of torch's own, or has hooks": len(optimization.optimizers) > 1
        or not internals.has_stock_step(optimizer),
        "a setting of its optimizer is a tensor": any(find_leaves(settings, torch.Tensor)),
        "a hook is registered for all modules or optimizers": internals.has_global_hooks(),
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def has_gradients(model: TorchTrialModel) -> bool:
    return any(parameter.grad is not None for parameter in model.module_weights.trained)


def record_step(
    model: TorchTrialModel, batch: Batch, tally: PassTally, training: bool
) -> Recording:
    """Take a whole step, as the plain loop does. Only then raise `NotFused`, if need be."""
    weights = model.module_weights.tensors()
    watch = Watch(_list_roots(model), model.state.kinds, weights)
    parameters = model.module_weights.trained if training else []
    _give_gradients_own_memory(parameters)
    gathered = [parameter.grad for parameter in parameters]
    known = [each for each in (*watch.objects, *gathered) if isinstance(each, torch.Tensor)]
    recorder, generators = Recorder(known), Generators.current()
    scored, labels, feeds = _run_recorded(model, batch, training, recorder)
    recording = None
    try:
        if any(old is not None and p.grad is not old for p, old in zip(parameters, gathered)):  # noqa: B905
            raise NotFused("its step clears the gradients that it is to accumulate")
        if not training and not model.optimization.pending and has_gradients(model):
            raise NotFused("its step leaves gradients behind in validation")
        results = scored, labels, batch.weights
        recording = _describe(model, recorder, watch, feeds, results, parameters)
    except NotFused as reason:
        recorder.refuse(str(reason))
    generators.states["torch"] = Generators.current().states["torch"]  # the recorder saw those
    if training:
        model.optimization.count_batch()
    tally.add(batch, scored, labels)
    if not generators.are_current():
        recorder.refuse("it draws random numbers from NumPy or Python, or in a metric or schedule")
    if change := watch.find_change():
        recorder.refuse(f"{change} changes from step to step")
    recorder.check()
    _check_bystanders(model, weights)
    assert recording is not None
    return recording


def _list_roots(model: TorchTrialModel) -> dict[str, Any]:
    """List all that a step's Python starts from."""
    estimator = model.estimator
    names = "model", "loss", "step_fn", "augment_fn", "batch_size"
    roots = {name: getattr(estimator, name) for name in names}
    settings = {"default_dtype": torch.get_default_dtype()}
    return roots | settings | {"class_weight": model.step.objective.class_weights}


def _settings(group: dict[str, Any]) -> list[Any]:
    return [value for name, value in group.items() if name != "params"]


def _run_recorded(
    model: TorchTrialModel, batch: Batch, training: bool, recorder: Recorder
) -> tuple[Scored, Any, dict[Slot, int]]:
    """Run the forward and the backward pass. Also tell which array each input is from."""
    signature, keeper, feeds = model.signature, model.keeper, dict[Slot, int]()
    wires = range(len(batch.window.arrays))
    sources = flatten(fill((signature.inputs, signature.labels, signature.weights), wires))[0]
    keeps = keeper is not None and bool(keeper.answered)
    with ExitStack() as stack:
        inputs = stack.enter_context(model.step.answering(batch, training))
        tensors = flatten((inputs, batch.labels, batch.weights))[0]
        declared: dict[int, Slot] = {}
        for tensor, source in zip(tensors, sources, strict=True):
            if tensor is not None and id(tensor) not in declared:
                declared[id(tensor)] = recorder.declare(tensor)
                feeds[declared[id(tensor)]] = source
        answer = get_answer()

        def answer_unseen(frozen: Frozen, args: Any, kwargs: Any) -> Any:
            assert keeper is not None
            assert answer is not None
            with recorder.paused():
                count, outputs = len(keeper.answered), answer(frozen, args, kwargs)
                for number in range(count, len(keeper.answered)):
                    feeds[recorder.declare(keeper.answered[number].rows)] = len(wires) + number
            return outputs

        stack.enter_context(intercepting(answer_unseen if keeps else None))
        stack.enter_context(noticing_effects(recorder))
        stack.enter_context(recorder)
        scored, labels = model.step.score(inputs, batch, training)
        count = _read_count(model, scored, recorder) if training else None
        if recorder.has_refused:
            stack.close()  # some of autograd's formulas are others under a recorder
        if training:
            model.optimization.add_gradients(scored.loss, count)
            _give_gradients_own_memory(model.module_weights.trained)
    return scored, labels, feeds


def _read_count(model: TorchTrialModel, scored: Scored, recorder: Recorder) -> float | None:
    """Read how many items count, unseen. A batch that is a whole step is not weighted by that."""
    if scored.count is None:
        return None
    with recorder.paused():
        count = float(scored.count)
    if model.optimization.every > 1:
        recorder.refuse("the batches that it accumulates are weighted by their counted labels")
    elif not count:
        recorder.refuse("no label counted in the batches that it was tried on")
    return count


def _give_gradients_own_memory(parameters: list[Any]) -> None:
    """Copy each gradient that autograd has left as a part of a larger tensor."""
    gradients = [(each, each.grad) for each in parameters if each.grad is not None]
    gradients = [pair for pair in gradients if is_plain(pair[1])]
    users = Counter(storage_id(gradient) for _, gradient in gradients)
    for parameter, gradient in gradients:
        is_like = gradient.stride() == parameter.stride() and _fills_storage(gradient)
        if users[storage_id(gradient)] > 1 or not is_like:
            parameter.grad = torch.empty_like(parameter).copy_(gradient)


def _fills_storage(tensor: Any) -> bool:
    return bool(tensor.nbytes == tensor.untyped_storage().nbytes())


def _describe(
    model: TorchTrialModel,
    recorder: Recorder,
    watch: Watch,
    feeds: dict[Slot, int],
    results: Any,
    parameters: list[Any],
) -> Recording:
    recorder.check()
    leaves, nesting = flatten(results)
    if not all(leaf is None or isinstance(leaf, torch.Tensor) for leaf in leaves):
        raise NotFused("its outputs or labels are not all tensors")
    slots = [None if leaf is None else recorder.find_slot(leaf) for leaf in leaves]
    parameters = [each for each in parameters if each.grad is not None]
    trained = [Trained(p, recorder.find_slot(p), recorder.find_slot(p.grad)) for p in parameters]
    is_shared = len({each.weight.storage for each in trained}) < len(trained)
    if is_shared or not all(_fills_storage(p) and not p.is_complex() for p in parameters):
        raise NotFused("one of its parameters is complex, or is a view of another tensor")
    gradients = [each.gradient for each in trained]
    program = recorder.finish([*filter(None, slots), *gradients])
    made = sum(size for n, size in enumerate(program.sizes) if n not in program.given)
    if made > _MOST_BYTES_PER_INSTRUCTION * len(program.instructions):
        raise NotFused(TOO_LARGE)
    held = dict(recorder.held)
    for gradient in gradients:
        held.pop(gradient.storage, None)
    kept = model.keeper.list_answered_keys() if model.keeper else []
    return Recording(program, watch, held, feeds, slots, nesting, trained, kept)


def _check_bystanders(model: TorchTrialModel, weights: list[Any]) -> None:
    """Refuse a metric or a schedule that could look at the weights, as it runs at another time."""
    estimator = model.estimator
    bystanders = list(model.metrics.objects.values())
    bystanders += [each.scheduler for each in model.optimization.rates.schedules if each.by_step]
    if reaches_any(bystanders, model.state.kinds, weights, estimator.optimizer):
        raise NotFused("one of its metrics, or its scheduler, refers to the model")
