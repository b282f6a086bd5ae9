"""A step that might not do the same again is not repeated, and a member's fate is its own."""

import random
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from cerebro.torch import Callback
from tests.torch.fused.compare import assert_same_state, estimate, mlp, run, run_both_ways


class Through(nn.Module):
    """A network whose inputs first pass through `change(self, x)`."""

    def __init__(self, change):
        super().__init__()
        self.change, self.layers, self.calls = change, mlp(), 0
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        return self.layers(self.change(self, x) if self.training else x)


def count(self, x):
    self.calls += 1
    return x * (1 + self.calls / 50)


def replace_buffer(self, x):
    self.seen = self.seen + 0.1
    return x + self.seen


def look_at_the_clock(self, x):
    return x * (time.time() > 0)


def reseed(self, x):
    torch.default_generator.manual_seed(3)
    return x


CHANGES = {
    "a counter": (count, "model.calls changes from step to step"),
    "a replaced buffer": (replace_buffer, "model.seen changes from step to step"),
    "a branch": (lambda _, x: x if x[0, 0] > 0 else -x, "reads a tensor's values"),
    "a list": (lambda _, x: x * x[0].tolist()[0], "reads a tensor's values"),
    "an array": (lambda _, x: torch.from_numpy(np.sort(x.numpy())), "reads a tensor's values"),
    "a tensor of sums": (lambda _, x: x + torch.tensor([x.sum() / 9]), "reads a tensor's values"),
    "a mask": (lambda _, x: x - x[x > 0].mean(), "shape depends on the rows"),
    "NumPy's generator": (lambda _, x: x * np.random.uniform(0.5, 1), "draws random numbers"),
    "Python's generator": (lambda _, x: x * random.random(), "calls Random.random()"),
    "the clock": (look_at_the_clock, "calls time()"),
    "a seed": (reseed, "calls Generator.manual_seed()"),
    "recomputation": (
        lambda _, x: checkpoint(functional.dropout, x.requires_grad_(), use_reentrant=False),
        "calls Generator.get_state()",
    ),
}


def follows_the_schedule(accumulate):
    model = mlp()
    optimizer = optim.SGD(model.parameters(), 0.1)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.99)

    def step(model, inputs, labels):
        outputs = model(inputs)
        return functional.cross_entropy(outputs, labels) * scheduler.last_epoch / 50, outputs

    options = {"lr_scheduler": scheduler, "scheduler_interval": "step", "optimizer": optimizer}
    return estimate(
        model, 0, loss=None, step_fn=step, accumulate_grad_batches=accumulate, **options
    )


def schedules_dropout():
    model = mlp()
    optimizer = optim.SGD(model.parameters(), 0.1)

    def rate(step):
        model[2].p = 0.1 if step < 9 else 0.5
        return 1

    options = {"lr_scheduler": lr_scheduler.LambdaLR(optimizer, rate), "scheduler_interval": "step"}
    return estimate(model, 0, optimizer=optimizer, **options)


def hooked():
    estimator = estimate(mlp(), 0.01)

    def shrink(*_):
        estimator.model[0].weight.data.mul_(0.99)

    estimator.optimizer.register_step_post_hook(shrink)
    return estimator


class ReadsItsRate(Callback):
    def step(self, model, inputs, labels):
        outputs = model(inputs)
        rate = self.optimizer.param_groups[0]["lr"] if self.optimizer else 1
        return functional.cross_entropy(outputs, labels) * rate, outputs


def reads_its_rate():
    own = ReadsItsRate()
    return estimate(mlp(), 0.1, loss=None, step_fn=own.step, callbacks=[own])


def multiplies():
    model = mlp()
    model.register_forward_hook(lambda _, x, y: y * y.sigmoid().prod(1, keepdim=True))
    return estimate(model, 0.1)


def wrapped():
    estimator = estimate(mlp(), 0.01)
    estimator.optimizer.step = partial(optim.AdamW.step, estimator.optimizer)
    return estimator


OTHERS = {
    "a wrapped optimizer": (wrapped, "has hooks"),
    "a step that reads a callback's optimizer": (reads_its_rate, "a callback's optimizer"),
    "a product": (multiplies, "calls prod"),
    "a step that reads its schedule": (lambda: follows_the_schedule(1), "from step to step"),
    "the same, accumulating": (lambda: follows_the_schedule(5), "depend on each other"),
    "a schedule that sets dropout": (schedules_dropout, "refers to the model"),
    "an optimizer's hook": (hooked, "has hooks"),
    "few batches": (lambda: estimate(mlp(), 0.01, batch_size=64), "too few of its batches"),
}


def test_steps_that_cannot_be_repeated_run_alone_and_say_why(backend, store):
    def build(params):
        if params["case"] in OTHERS:
            return OTHERS[params["case"]][0]()
        return estimate(Through(CHANGES[params["case"]][0]), 0.01)

    cases = CHANGES | OTHERS
    result, alone = run_both_ways(
        backend, store, build, {"case": cases}, evaluation_metric="accuracy"
    )
    for trial in result.trials:
        assert trial.error is None
        assert cases[trial.params["case"]][1] in alone.get(trial.id, ""), trial.params


@pytest.mark.parametrize("loss", [nn.BCELoss, nn.MSELoss], ids=["raises", "diverges"])
def test_a_member_that_blows_up_fails_as_it_would_alone_and_harms_no_other(backend, store, loss):
    def build(params):
        model = nn.Sequential(mlp(outputs=1), nn.Sigmoid())
        optimizer = optim.SGD(model.parameters(), 0.1, weight_decay=params["decay"])
        options = {"loss": loss(), "label_columns": ["flag"], "metrics": None}
        return estimate(model, 0, optimizer=optimizer, **options)

    result, alone = run_both_ways(backend, store, build, {"decay": [0.01, 1e6, 0.02, 0.03]})
    assert [trial.status == "completed" for trial in result.trials] == [True, False, True, True]
    assert not alone


def factorize(self, x):
    torch.linalg.cholesky(torch.eye(2) * (40 - self.seen.add_(1)))
    return x


def sample(self, x):
    return torch.distributions.Normal(x, 40 - self.seen.add_(1)).sample()


def test_a_check_of_torchs_that_fails_in_a_later_step_fails_the_trial(backend, store):
    def build(params):
        if params["case"] == "sound":
            return estimate(mlp(), 0.01)
        return estimate(Through({"factor": factorize, "sample": sample}[params["case"]]), 0.01)

    result, _ = run_both_ways(backend, store, build, {"case": ["sound", "factor", "sample"]})
    assert "not positive-definite" in result.trials[1].error
    assert "Expected parameter scale" in result.trials[2].error


def test_a_trial_under_a_profiler_loses_no_batch(backend, store):
    def watch_until_forward(frame, *_):  # so that the warm worker is left with no profiler
        if frame.f_code.co_name == "forward":
            sys.setprofile(None)

    class Profile(Callback):
        def on_epoch_begin(self, epoch, logs):
            sys.setprofile(watch_until_forward)

    def build(params):
        return estimate(mlp(), params["rate"], callbacks=[Profile()])

    result, _ = run_both_ways(backend, store, build, {"rate": [0.01]})
    assert result.trials[0].error is None


def test_a_trial_does_not_depend_on_its_companions(backend, store):
    def build(params):
        return estimate(mlp(params["dropout"]), 0.01)

    lone, _ = run(backend, store, build, {"dropout": [0.3]})
    among_many, _ = run(backend, store, build, {"dropout": [0.3, 0, 0.1, 0.5, 0.6, 0.7, 0.8]})
    assert_same_state(lone.trials[0], among_many.trials[0])
