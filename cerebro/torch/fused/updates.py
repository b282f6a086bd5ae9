"""A member's optimizer steps, on its rows of a group's memory.

Many parameters lie side by side there, so SGD and Adam go over them all at once, with the
operations of torch's own in their order. NumPy does those with a plain number, for which torch
would first make two tensors. Any other optimizer takes its own step, on copies.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from cerebro.torch.fused import internals
from cerebro.torch.fused.program import Slot
from cerebro.torch.fused.recording import Recording, Trained
from cerebro.torch.fused.stacks import Runs, Stacks
from cerebro.torch.trial_model import TorchTrialModel

Settings = dict[str, Any]
"""A parameter group, as it was at one step."""

_SPECIAL = ("amsgrad", "maximize", "capturable", "differentiable")
_NO_GROUP = -1


def sort_into_runs(model: TorchTrialModel, recording: Recording) -> list[tuple[int, list[Trained]]]:
    """Gather the parameters that one update can treat alike, each lot with its group's number."""
    optimizer = model.estimator.optimizer
    groups = {id(p): n for n, group in enumerate(optimizer.param_groups) for p in group["params"]}
    runs = defaultdict(list)
    for each in recording.trained:
        state = optimizer.state.get(each.parameter, {})
        group = groups.get(id(each.parameter), _NO_GROUP)
        runs[group, float(state.get("step", 0)), len(state), each.weight.dtype].append(each)
    return [(key[0], run) for key, run in runs.items()]


def list_run_storages(model: TorchTrialModel, recording: Recording) -> Runs:
    runs = [run for _, run in sort_into_runs(model, recording)]
    weights = [tuple(each.weight.storage for each in run) for run in runs]
    return (*weights, *(tuple(each.gradient.storage for each in run) for run in runs))


class _Run:
    """Parameters that lie side by side in one member's row, with their gradients."""

    def __init__(self, group: int, trained: list[Trained], stacks: Stacks, member: int) -> None:
        first = trained[0]
        self.group, self.parameters = group, [each.parameter for each in trained]
        self.weights = stacks.view_run(first.weight.storage, first.weight.dtype)[member]
        self.gradients = stacks.view_run(first.gradient.storage, first.weight.dtype)[member]
        self.each_weight = [stacks.view_rows(each.weight)[member] for each in trained]
        self.each_gradient = [stacks.view_rows(each.gradient)[member] for each in trained]
        self._places: list[tuple[Slot, int]] = [
            (each.weight, stacks.find_start(each.weight)) for each in trained
        ]
        self._joined: list[tuple[list[Any], list[Any]]] = []

    def join(self, tensors: list[Any]) -> Any:
        """Copy a tensor for each parameter into one like `weights`, which `split` copies back."""
        joined = torch.zeros_like(self.weights)
        views = self.view_each(joined)
        internals.copy_each(views, tensors)
        self._joined.append((tensors, views))
        return joined

    def view_each(self, joined: Any) -> list[Any]:
        return [joined.as_strided(slot.shape, slot.stride, at) for slot, at in self._places]

    def split(self) -> None:
        for tensors, views in self._joined:
            internals.copy_each(tensors, views)


class _Sgd:
    def __init__(self, run: _Run, states: list[Any]) -> None:
        self._run = run
        buffers = [state.get("momentum_buffer") for state in states]
        self._velocity: Any = None if buffers[0] is None else run.join(buffers)

    def step(self, settings: Settings) -> None:
        weights, change, momentum = self._run.weights, self._run.gradients, settings["momentum"]
        if settings["weight_decay"]:
            change.add_(weights, alpha=settings["weight_decay"])
        if momentum:
            velocity = self._velocity
            np.multiply(velocity.numpy(), float(momentum), out=velocity.numpy())
            velocity.add_(change, alpha=1 - settings["dampening"])
            change = change.add_(velocity, alpha=momentum) if settings["nesterov"] else velocity
        weights.add_(change, alpha=-settings["lr"])

    def finish(self) -> None:
        self._run.split()


class _Adam:
    def __init__(self, run: _Run, states: list[Any]) -> None:
        self._run, self._counters = run, [state["step"] for state in states]
        self._count = float(self._counters[0])
        self._mean = run.join([state["exp_avg"] for state in states])
        self._square = run.join([state["exp_avg_sq"] for state in states])
        self._scale = torch.empty_like(run.weights)
        self._arrays = run.weights.numpy(), self._square.numpy(), self._scale.numpy()

    def step(self, settings: Settings) -> None:
        run, (weights, square, scale) = self._run, self._arrays
        rate, decay, (beta1, beta2) = settings["lr"], settings["weight_decay"], settings["betas"]
        self._count += 1
        if decay and settings["decoupled_weight_decay"]:
            weights *= float(1 - rate * decay)
        elif decay:
            run.gradients.add_(run.weights, alpha=decay)
        self._mean.lerp_(run.gradients, 1 - beta1)
        square *= float(beta2)
        self._square.addcmul_(run.gradients, run.gradients, value=1 - beta2)
        torch.sqrt(self._square, out=self._scale)  # NumPy's rounds differently
        scale /= float((1 - beta2**self._count) ** 0.5)
        scale += float(settings["eps"])
        run.weights.addcdiv_(self._mean, self._scale, value=-(rate / (1 - beta1**self._count)))

    def finish(self) -> None:
        self._run.split()
        for counter in self._counters:
            counter.fill_(self._count)


class _FusedAdam:
    """`Adam(fused=True)`, whose kernel rounds the end of each parameter in its own way."""

    def __init__(self, run: _Run, states: list[Any]) -> None:
        moments = [[state[name] for state in states] for name in ("exp_avg", "exp_avg_sq")]
        self._tensors = [run.each_weight, run.each_gradient, *moments]
        self._counters = [state["step"] for state in states]

    def step(self, settings: Settings) -> None:
        internals.step_fused_adam(self._tensors, self._counters, settings)

    def finish(self) -> None:
        """Do nothing, since it has worked on the optimizer's own state."""


class Updates:
    """What follows each of one member's next batches: accumulating, clipping and stepping.

    Args:
        schedule: The parameter groups at each optimizer step.
    """

    def __init__(
        self,
        model: TorchTrialModel,
        recording: Recording,
        stacks: Stacks,
        member: int,
        schedule: list[list[Settings]],
    ) -> None:
        self._optimizer, self._optimization = model.estimator.optimizer, model.optimization
        self._every, self._clip = model.optimization.every, model.optimization.clip
        self._runs = [_Run(*run, stacks, member) for run in sort_into_runs(model, recording)]
        self._parameters = [each.parameter for each in recording.trained]
        self._weights = [stacks.view_rows(each.weight)[member] for each in recording.trained]
        self._gradients = [stacks.view_rows(each.gradient)[member] for each in recording.trained]
        self._schedule = deque(schedule)
        count = recording.scored.count
        self._count = None if count is None else stacks.view_rows(count)[member].numpy()
        stepped = [run for run in self._runs if run.group != _NO_GROUP]
        self._rules = [(run.group, self._find_rule(run, schedule)) for run in stepped]
        listed = [id(p) for group in self._optimizer.param_groups for p in group["params"]]
        steps_some_twice = len(set(listed)) < len(listed)
        self._steps_itself = steps_some_twice or not all(rule for _, rule in self._rules)

    def follow_batch(self) -> None:
        optimization = self._optimization
        optimization.pending = (optimization.pending + 1) % self._every
        if optimization.pending:
            return
        groups = self._schedule.popleft()
        if self._count is not None and not self._count:  # as in `Optimization.step`
            return
        if self._clip is not None:
            norm = torch.linalg.vector_norm(torch.stack(internals.measure_norms(self._gradients)))
            factor = (self._clip / (norm + 1e-6)).clamp_(max=1.0)
            for run in self._runs if factor.item() != 1 else ():
                run.gradients.mul_(factor)
        if self._steps_itself:
            self._step_on_copies(groups)
        else:
            for group, rule in self._rules:
                rule.step(groups[group])
        if self._every > 1:
            for run in self._runs:
                run.gradients.zero_()

    def read_position(self) -> tuple[int, Callable[[], float]]:
        """Read its steps and its learning rate. The optimizer's own have been run ahead."""
        groups = self._schedule[0] if self._schedule else self._optimizer.param_groups
        return self._optimization.steps - len(self._schedule), lambda: float(groups[0]["lr"])

    def finish(self) -> None:
        """Leave the optimizer's state and the gradients as the plain loop would have."""
        for _, rule in () if self._steps_itself else self._rules:
            rule.finish()
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            parameter.grad = gradient.clone() if self._optimization.pending else None

    def _find_rule(self, run: _Run, schedule: list[list[Settings]]) -> Any:
        """Find what steps a whole run at once. There is none until the optimizer has its state."""
        kind, group = type(self._optimizer), self._optimizer.param_groups[run.group]
        states = [self._optimizer.state.get(parameter, {}) for parameter in run.parameters]
        if any(group.get(name) for name in _SPECIAL) or run.weights.itemsize < 4:
            return None
        if kind in (torch.optim.Adam, torch.optim.AdamW) and all(states):
            return (_FusedAdam if group["fused"] else _Adam)(run, states)
        if kind is torch.optim.SGD and not group["fused"]:
            has_momentum = any(groups[run.group]["momentum"] for groups in schedule)
            if not has_momentum or all(each.get("momentum_buffer") is not None for each in states):
                return _Sgd(run, states)
        return None

    def _step_on_copies(self, groups: list[Settings]) -> None:
        optimizer, latest = self._optimizer, self._optimizer.param_groups
        internals.copy_each(self._parameters, self._weights)
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            parameter.grad = gradient
        optimizer.param_groups = groups
        try:
            optimizer.step()
        finally:
            optimizer.param_groups = latest
        internals.copy_each(self._weights, self._parameters)


def run_schedule(model: TorchTrialModel, batches: int) -> list[list[Settings]]:
    """Take the scheduler through so many batches, and list the parameter groups at each step."""
    optimizer, optimization = model.estimator.optimizer, model.optimization
    steps = (optimization.pending + batches) // optimization.every
    optimization.steps += steps
    if not optimization.rates.by_step:
        optimization.rates.steps += steps
        return [optimizer.param_groups] * steps
    internals.note_step(optimizer)
    schedule, state, optimizer.state = [], optimizer.state, None  # it would be out of date
    try:
        for _ in range(steps):
            schedule.append([dict(group) for group in optimizer.param_groups])
            optimization.rates.follow_step()
    finally:
        optimizer.state = state
    return schedule
