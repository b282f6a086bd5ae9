"""Whatever a PyTorch trial changes goes along on each hop, and into its stored model."""

import copy
import itertools
import random
import threading
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.optim.swa_utils import AveragedModel

from cerebro.errors import ConfigError
from cerebro.torch import Callback
from cerebro.tune import GridSearch, hp_choice, load_result
from cerebro.usercode.digest import Digest
from tests.models import features, make_table, search
from tests.torch import plain
from tests.torch.plain import make_estimator, predict

# Sources of numbers, each with its state in another sort of place


def from_a_dict():
    state = {"calls": [0]}

    def following():
        state["calls"] = [*state["calls"][-2:], state["calls"][-1] + 1]
        return sum(state["calls"]) % 7 / 7

    return following


def from_a_deque():
    recent = deque([0.1, 0.7], maxlen=3)
    return lambda: recent.append(sum(recent) % 1) or recent[0]


def from_torch():
    generator = torch.Generator().manual_seed(0)
    return lambda: torch.rand((), generator=generator).item()


def from_a_view():
    whole = torch.zeros(2, 3)
    row = whole[1]
    return lambda: (row.add_(0.3), whole.sum().item() % 1)[1]


def from_an_array():
    values = np.zeros(3)
    return lambda: np.add(values, 0.3, out=values)[0] % 1


def from_a_cycle():
    return itertools.cycle([0.2, 0.9, 0.4]).__next__


def from_a_generator():
    """It cannot travel."""
    yielding = (n % 3 / 3 for n in itertools.count())
    return lambda: next(yielding)


SOURCES = [
    *(from_a_dict, from_a_deque, from_torch, from_a_view, from_an_array, from_a_cycle),
    lambda: np.random.default_rng(0).random,
    lambda: random.Random(0).random,
]


class Noise(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.parts = {"source": source}

    def forward(self, x):
        return x * (1 + self.parts["source"]()) if self.training else x


class Lookahead(torch.optim.Optimizer):
    """Wraps another optimizer, and keeps slow weights by their ids."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.slow, self.steps = inner, {}, 0
        self.param_groups = inner.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        self.steps += 1
        for fast in self.param_groups[0]["params"] if self.steps % 3 == 0 else ():
            fast.copy_(self.slow.setdefault(id(fast), fast.clone()).lerp_(fast, 0.5))


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class Weighted(nn.BCELoss):
    def __init__(self, source):
        super().__init__()
        self.source = source

    def forward(self, outputs, labels):
        loss = super().forward(outputs, labels)
        return loss * (1 + self.source()) if outputs.requires_grad else loss


class AnyType(nn.Linear):
    def forward(self, x):
        return super().forward(x.to(self.weight.dtype)).float()


# What a callback may do in the middle of training


def hook_a_module(model, optimizer, source):
    def shift(module, inputs, outputs):
        return outputs + source() if module.training else outputs

    model.handle = model.first.register_forward_hook(shift)


def unhook(model, optimizer, source):
    model.handle.remove()


def hook_a_gradient(model, optimizer, source):
    model.first.bias.register_hook(lambda gradient: gradient * source())


def replace_a_layer(model, optimizer, source):
    model.spare = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    optimizer.add_param_group({"params": model.spare.parameters(), "lr": 0.003})


def prune_a_layer(model, optimizer, source):
    prune.l1_unstructured(model.last, "weight", 0.25)


def parametrize_a_layer(model, optimizer, source):
    parametrize.register_parametrization(model.first, "weight", Doubled())


def change_a_type(model, optimizer, source):
    optimizer.state.clear()
    getattr(optimizer, "inner", optimizer).state.clear()
    model.typed.to(torch.bfloat16)
    getattr(optimizer, "slow", {}).clear()


def swap_data(model, optimizer, source):
    """As averages of weights are commonly swapped in: the two then share their memory."""
    model.backup = {"bias": model.last.bias.data}
    model.last.bias.data = model.shadow["bias"]


EVENTS = [
    *(hook_a_module, unhook, hook_a_gradient, replace_a_layer),
    *(prune_a_layer, parametrize_a_layer, change_a_type, swap_data),
]


class Meddle(Callback):
    def __init__(self, plan, source, average):
        self.plan, self.source, self.average = plan, source, average

    def on_epoch_begin(self, epoch, logs):
        with torch.no_grad():
            self.model.first.bias.lerp_(self.average.module.bias, 0.5)
            self.model.shadow["bias"].mul_(0.9)
        for event in self.plan.pop(epoch, ()):
            event(self.model, self.optimizer, self.source)


def random_trial(params):
    choices = random.Random(params["seed"])
    torch.manual_seed(params["seed"])

    def source():
        return choices.choice(SOURCES)()

    model = nn.Sequential()
    model.first, model.spare, model.typed = nn.Linear(4, 8), nn.Identity(), AnyType(8, 8)
    model.noise = Noise(from_a_generator() if params["seed"] % 10 == 9 else source())
    model.last, model.end = nn.Linear(8, 1), nn.Sigmoid()
    model.shadow = {"bias": torch.ones(1)}
    model.handle = model.typed.register_forward_pre_hook(lambda _, inputs: inputs[0].tanh())
    optimizer = choices.choice([torch.optim.AdamW, torch.optim.RMSprop])(model.parameters(), 0.01)
    average, draw = AveragedModel(model.first), source()
    watched = copy.copy(model.first)  # which has the same parameters, whatever becomes of the layer
    watched._parameters = dict(watched._parameters)
    optimizer.register_step_post_hook(lambda *_: average.update_parameters(watched))
    if choices.random() < 0.5:
        optimizer = Lookahead(optimizer)
    plan = {}
    for event in choices.sample(EVENTS, 4):
        plan.setdefault(choices.randrange(3), []).append(event)
    return make_estimator(
        model,
        params,
        optimizer=optimizer,
        lr_scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        loss=Weighted(source()),
        metrics=None,
        augment_fn=lambda x, y: (x + draw(), y),
        callbacks=[Meddle(plan, source(), average)],
        accumulate_grad_batches=choices.choice([1, 3]),
    )


def assert_same_model(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)
    rows = features(make_table(9))
    np.testing.assert_array_equal(predict(one, rows), predict(other, rows))


def test_random_trials_equal_their_plain_loops_or_fail_by_name(backend, prepared):
    space = {"seed": hp_choice(list(range(20)))}
    for trial in search(backend, prepared, random_trial, space, 3).trials:
        if trial.params["seed"] % 10 == 9:
            assert "model.noise.parts.source.yielding cannot travel" in trial.error
        else:
            assert trial.error is None
            assert_same_model(trial.torch(), plain.fit(random_trial, trial, prepared))


def changing(params):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1), nn.Sigmoid())
    model.options = {"seen": deque()}

    def change(model, epoch, logs):
        model.options["seen"].append(epoch)
        if epoch == 0 and params["how"] == "layers":
            model[1] = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
            prune.l1_unstructured(model[0], "weight", 0.5)
        if epoch == 0 and params["how"] == "hook":
            model[1].register_forward_hook(lambda _, __, outputs: -outputs)
        if epoch == 0 and params["how"] == "lock":
            model.options["lock"] = threading.Lock()

    return make_estimator(model, params, on_epoch_end=change)


def test_a_loaded_result_has_a_models_new_data_and_layers_but_runs_no_stored_code(
    backend, prepared
):
    space = {"how": hp_choice(["layers", "hook", "lock"])}
    trials = search(backend, prepared, changing, space, name="s").trials
    assert "model.options.lock cannot travel" in trials[2].error
    for trial in trials[:2]:
        assert_same_model(trial.torch(), plain.fit(changing, trial, prepared))
    loaded = load_result(prepared, "s", changing).trials
    assert_same_model(loaded[0].torch(), trials[0].torch())
    assert list(loaded[0].torch().options["seen"]) == [0, 1]
    with pytest.raises(ConfigError, match="Run the search again"):
        loaded[1].torch()
    again = search(backend, prepared, changing, space, name="s").trials
    assert_same_model(again[1].torch(), trials[1].torch())


def test_the_best_epoch_is_kept_without_the_changes_that_came_after_it(backend, prepared):
    def build(params):
        def spoil(model, epoch, logs):
            logs["val_loss"] = epoch
            if epoch == 1:
                model[2] = nn.Linear(8, 1)
                model[0].double()
                model[0].register_forward_pre_hook(lambda _, inputs: inputs[0].double())
                model[0].register_forward_hook(lambda _, __, outputs: outputs.float())

        estimator = changing({"how": None})
        estimator.on_epoch_end, estimator.optimizer = (
            spoil,
            torch.optim.SGD(estimator.model.parameters()),
        )
        return estimator

    best = search(backend, prepared, build, epochs=3, keep="best").best_trial
    assert_same_model(best.torch(), search(backend, prepared, build, epochs=1).torch())


def test_a_clone_goes_on_with_a_wrapped_optimizer_and_new_layers_at_its_own_rate(backend, prepared):
    def build(params):
        estimator = changing({"how": "layers" if params["new"] else None})
        inner = torch.optim.Adam(estimator.model.parameters(), params["lr"])
        estimator.optimizer = optimizer = Lookahead(inner)
        change = estimator.on_epoch_end

        def note(model, epoch, logs):
            change(model, len(model.options["seen"]), logs)
            logs["steps"] = optimizer.steps + inner.state[model[2].bias]["step"].item()
            logs["lr"] = inner.param_groups[0]["lr"]
            inner.param_groups[0]["lr"] /= 2

        estimator.on_epoch_end = note
        return estimator

    live = GridSearch(backend, prepared, build, {"lr": 0.01, "new": True}, 1, verbose=0).start()
    live.result()
    number = live.clone(0, {"lr": 0.03}, epochs=1)
    result = live.result()
    clone, steps = result.trials[number], result.trials[0].history["steps"][0]
    assert (clone.history["steps"], clone.history["lr"]) == ([steps, 2 * steps], [0.01, 0.03])
    assert_same_model(clone.torch(), result.replay(number))


@pytest.mark.parametrize("hook", ["on_epoch_end", "on_train_end"])
def test_a_model_whose_attribute_changes_after_validation_is_scored_again(backend, prepared, hook):
    def build(params):
        estimator = changing({"how": None})
        gate, estimator.on_epoch_end = estimator.model.options, None
        estimator.model[2].register_forward_hook(lambda _, __, y: y * gate.get("scale", 1))
        estimator.callbacks = [callback := Callback()]
        setattr(callback, hook, lambda *_: gate.update(scale=0))
        return estimator

    trial = search(backend, prepared, build, epochs=1).best_trial
    assert trial.history["val_loss"][-1] != trial.score == pytest.approx(np.log(2))


def test_a_data_loaders_iterator_that_has_advanced_is_refused_by_name(backend, prepared):
    def build(params):
        unlabelled = iter(torch.utils.data.DataLoader(torch.ones(99, 4)))
        estimator = changing({"how": None})
        estimator.on_epoch_end = lambda model, epoch, logs: model(next(unlabelled))
        return estimator

    with pytest.raises(ConfigError, match=r"unlabelled\.\w+ cannot travel"):
        search(backend, prepared, build)


def test_making_an_optimizer_of_ones_own_class_leaves_its_code_the_same():
    class Inheriting(torch.optim.Rprop):
        pass

    class Overriding(Inheriting):
        def step(self, closure=None):
            return super().step()

    before = Digest([Inheriting, Overriding]).text
    for kind in (Inheriting, Overriding):
        kind([nn.Parameter(torch.ones(1))])
    assert Digest([Inheriting, Overriding]).text == before
