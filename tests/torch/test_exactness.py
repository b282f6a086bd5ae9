"""A trial equals its builder followed by a plain loop, bit for bit, wherever its state lies."""

import os
import random
import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from cerebro.torch import Callback
from cerebro.tune import ASHASearch, GridSearch, hp_choice, hp_loguniform
from tests.linear import assert_same_weights
from tests.models import search
from tests.torch import plain
from tests.torch.plain import Net, make_estimator, network, stateful


def scheduled(params, **overrides):
    """Five batches in a partition and three in a step, so that gradients wait across hops."""
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), params.get("lr", 0.01))
    return make_estimator(
        model,
        params,
        optimizer=optimizer,
        lr_scheduler=lr_scheduler.OneCycleLR(optimizer, params.get("lr", 0.01), total_steps=20),
        scheduler_interval="step",
        accumulate_grad_batches=3,
        gradient_clip_val=0.5,
        **overrides,
    )


def in_half(precision):
    def build(params):
        model = Net(*list(network())[:-1])
        return make_estimator(model, params, loss=nn.BCEWithLogitsLoss(), precision=precision)

    return build


class Odd(Net):
    """Tied weights, a non-persistent buffer that is replaced, and a counter that is no tensor."""

    def __init__(self):
        torch.manual_seed(1)
        super().__init__(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1), nn.Sigmoid())
        self[1].weight, self.steps = self[0].weight, 0
        self.register_buffer("mean", torch.zeros(4), persistent=False)

    def forward(self, x):
        if self.training:
            self.mean, self.steps = 0.9 * self.mean + 0.1 * x.mean(0), self.steps + 1
        return super().forward((x - self.mean) * (1 + self.steps / 50))


class Buckets(nn.Module):
    def forward(self, x):
        return (x > 0).long() + 2 * torch.arange(4)


def sparse(params):
    torch.manual_seed(1)
    model = Net(Buckets(), nn.EmbeddingBag(8, 1, sparse=True), nn.Sigmoid())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return make_estimator(model, params, optimizer=optimizer, accumulate_grad_batches=2)


def channels_last(params):
    torch.manual_seed(1)
    layers = nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 3, 1), nn.Conv2d(3, 1, 2), nn.Flatten()
    return make_estimator(Net(*layers, nn.Sigmoid()).to(memory_format=torch.channels_last), params)


class Thaw(Callback):
    def on_epoch_begin(self, epoch, logs):
        self.seen = getattr(self, "seen", 0) + 1
        if self.seen == 1:
            self.model[1].eval()
        if self.seen == 2:
            self.model[0].requires_grad_(True)
            self.model[2].p = 0.1
            self.optimizer.add_param_group({"params": self.model[0].parameters(), "lr": 0.003})


def thawed(params):
    model = network()
    model[0].requires_grad_(False)
    optimizer, rates = torch.optim.Adam(model[3].parameters(), 0.01), []

    def halve(model, epoch, logs):
        rates.append(0.5)
        optimizer.param_groups[0]["lr"] = 0.01 * np.prod(rates).item()

    return make_estimator(
        model, params, optimizer=optimizer, callbacks=[Thaw()], on_epoch_end=halve
    )


def augmented(params):
    random.seed(1)
    np.random.seed(1)
    calls = 0

    def augment(x, y):
        return x + random.random() / 9 + np.random.rand() / 9 + torch.rand_like(x) / 9, y

    def step(model, x, y):
        nonlocal calls
        calls += model.training
        outputs = model(x)
        return nn.functional.binary_cross_entropy(outputs, y) * min(1, calls / 12), outputs

    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    decay = lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch)
    options = {"optimizer": optimizer, "lr_scheduler": decay, "augment_fn": augment}
    return make_estimator(model, params, loss=None, metrics=None, step_fn=step, **options)


NOISE = np.random.default_rng(0)


class Noisy:
    def __init__(self):
        self.rng = np.random.default_rng(1)

    def apply(self, x, y):
        return x + self.rng.random() / 9, y


class Annealed:
    scale = 1.0

    def __call__(self, outputs, labels):
        return nn.functional.binary_cross_entropy(outputs, labels) * self.scale


class Counting(torch.optim.SGD):
    steps = 0

    def step(self, closure=None):
        self.steps += 1
        self.param_groups[0]["momentum"] = 1 / (1 + self.steps)
        return super().step()


def aliased(params):
    """Its hook changes the training through other names for its parts."""
    model, loss = network(), Annealed()
    optimizer = Counting(model.parameters(), 0.1)
    group, live = optimizer.param_groups[0], model.state_dict()

    def meddle(model, epoch, logs):
        group["lr"] /= 2
        loss.scale *= 3
        live["0.bias"].mul_(0.5)
        model[2].p = np.linspace(0.1, 0.5, 3)[epoch]

    options = {"on_epoch_end": meddle, "augment_fn": Noisy().apply, "metrics": None}
    return make_estimator(model, params, optimizer=optimizer, loss=loss, **options)


def globally_noisy(params):
    NOISE.bit_generator.state = np.random.default_rng(0).bit_generator.state
    return stateful(params, augment_fn=lambda x, y: (x + NOISE.random() / 9, y))


class Centred(Net):
    """It has a tensor that is no buffer, and that training changes."""

    def __init__(self):
        super().__init__(nn.Linear(4, 1), nn.Sigmoid())
        self.shift = torch.randn(4)

    def forward(self, x):
        if self.training:
            self.shift = self.shift * 0.99
        return super().forward(x + self.shift)


BUILDERS = {
    "aliases, a bound method and an optimizer's own attribute": aliased,
    "a global generator": globally_noisy,
    "a tensor as a plain attribute": lambda p: make_estimator(
        (torch.manual_seed(1), Centred())[1], p
    ),
    "one cycle, accumulated and clipped": scheduled,
    "bf16": in_half("bf16"),
    "16, with a scaler": in_half("16"),
    "tied and unregistered state": lambda params: make_estimator(Odd(), params),
    "sparse gradients": sparse,
    "channels last": channels_last,
    "thawed by a callback": thawed,
    "a step_fn with a counter, and random augmentation": augmented,
}


def assert_sequential(result, builder, store):
    for trial in result.trials:
        assert trial.error is None
        assert_same_weights(trial.torch(), plain.fit(builder, trial, store))


@pytest.mark.parametrize("name", BUILDERS)
def test_hopping(backend, prepared, name):
    result = search(backend, prepared, BUILDERS[name], {"n": hp_choice([0, 1])}, epochs=3)
    assert_sequential(result, BUILDERS[name], prepared)


def test_a_lazy_model_is_called_once_after_its_builder(backend, prepared):
    def build(params, call=False):
        torch.manual_seed(1)
        model = Net(nn.LazyLinear(3), nn.Dropout(), nn.LazyLinear(1), nn.Sigmoid())
        if call:
            plain.predict(model, np.zeros((2, 4), "f4"))
        return make_estimator(model, params)

    assert_sequential(search(backend, prepared, build), lambda p: build(p, True), prepared)


def test_through_a_killed_worker(backend, prepared, tmp_path):
    def strike(x, y):
        with (tmp_path / "batches").open("a") as file:
            file.write(".")
        if (tmp_path / "batches").stat().st_size == 17:
            os.kill(os.getpid(), signal.SIGKILL)
        return x, y

    result = search(backend, prepared, lambda p: scheduled(p, augment_fn=strike), epochs=3)
    assert (tmp_path / "batches").stat().st_size > 30
    assert_sequential(result, scheduled, prepared)


def test_through_promotions(backend, prepared):
    space = {"lr": hp_loguniform(-6, -3)}
    asha = ASHASearch(backend, prepared, scheduled, space, 4, 3, shuffle=False, verbose=0)
    result = asha.fit_on_prepared_data()
    assert len({len(trial.visits) for trial in result.trials}) > 1
    assert_sequential(result, scheduled, prepared)


def test_a_clone_takes_its_parents_weights_and_keeps_its_own_rate(backend, prepared):
    space = {"lr": hp_choice([0.01])}
    live = GridSearch(backend, prepared, stateful, space, 1, shuffle=False, verbose=0).start()
    live.result()
    still = live.clone(0, {"lr": 0.0}, epochs=1)
    trials = live.result().trials
    for own, parents in zip(*(trials[n].torch().parameters() for n in (still, 0)), strict=True):
        assert torch.equal(own, parents)


def test_a_clone_takes_plain_tensors_and_what_a_plateau_has_done(backend, prepared):
    def build(params):
        model = Centred()
        optimizer = torch.optim.SGD(model.parameters(), params["lr"])
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)

        def note(model, epoch, logs):
            logs["lr"] = optimizer.param_groups[0]["lr"]

        return make_estimator(
            model, {}, optimizer=optimizer, lr_scheduler=plateau, on_epoch_end=note
        )

    live = GridSearch(backend, prepared, build, {"lr": hp_choice([0.1])}, 2, verbose=0).start()
    live.result()
    clone = live.clone(0, {"lr": 0.2}, epochs=1)
    trials = live.result().trials
    assert trials[clone].history["lr"] == pytest.approx([0.1, 0.01, 0.002])
    torch.testing.assert_close(trials[clone].torch().shift, trials[0].torch().shift * 0.99**10)


def test_clones_share_no_moments_with_their_parent_or_each_other(backend, prepared):
    space, options = {"lr": hp_choice([0.01])}, {"shuffle": False, "verbose": 0}
    live = GridSearch(backend, prepared, scheduled, space, 1, **options).start()
    live.result()
    clones = [live.clone(0, {}, epochs=1) for _ in range(2)]
    live.extend(0, 1)
    result = live.result()
    assert_same_weights(result.trials[0].torch(), plain.fit(scheduled, result.trials[0], prepared))
    for clone in clones:
        assert_same_weights(result.trials[clone].torch(), result.replay(clone))


def test_one_cycle_names_itself_when_a_trial_is_extended_past_it(backend, prepared):
    live = GridSearch(backend, prepared, scheduled, {"n": hp_choice([0, 1])}, 5, verbose=0).start()
    live.result()
    live.extend(1, 1)
    assert "OneCycleLR has run out, after 20 steps" in live.result().trials[1].error


def test_batch_norm_without_gradients_still_learns_its_statistics(backend, prepared):
    def build(params):
        torch.manual_seed(1)
        base = nn.Linear(4, 2048), nn.BatchNorm1d(2048)
        model = Net(*(part.requires_grad_(False) for part in base), nn.Linear(2048, 1))
        return make_estimator(model, params, loss=nn.BCEWithLogitsLoss())

    result = search(backend, prepared, build, {"lr": hp_choice([0.01, 0.02])})
    assert_sequential(result, build, prepared)
    assert result.torch()[1].running_mean.any()


def lazy(params):
    return make_estimator(Net(nn.LazyLinear(1), nn.Sigmoid()), params)


@pytest.mark.parametrize("build", [lambda p: make_estimator(Odd(), p), channels_last, lazy, sparse])
def test_the_stored_file_has_what_safetensors_refuses(backend, prepared, build):
    result = search(backend, prepared, build, epochs=1)
    torch.testing.assert_close(result.state_dict(), result.torch().state_dict(), rtol=0, atol=0)


class Mixed(Net):
    def forward(self, x):
        return super().forward((self.links @ x.T).T)


def test_a_sparse_tensor_moves_as_an_attribute_and_is_refused_as_a_buffer(backend, prepared):
    def build(params):
        torch.manual_seed(1)
        model = Mixed(nn.Linear(4, 1), nn.Sigmoid())
        keep = model.register_buffer if params["buffer"] else model.__setattr__
        keep("links", torch.eye(4).flip(0).to_sparse())
        return make_estimator(model, params)

    kept, refused = search(backend, prepared, build, {"buffer": hp_choice([False, True])}).trials
    assert_same_weights(kept.torch(), plain.fit(build, kept, prepared))
    assert "keep it as a plain attribute" in refused.error


def test_short_epochs_keep_schedulers_and_callbacks_exact(backend, prepared):
    for build in (scheduled, thawed):
        trial = search(backend, prepared, build, epochs=5, epochs_per_pass=3).best_trial
        assert_same_weights(trial.torch(), plain.fit(build, trial, prepared, epochs_per_pass=3))
