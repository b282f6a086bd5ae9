"""Fused trials have the bits of plain ones, whatever their layers, losses and optimizers."""

import random
import warnings

import pytest
import torch
import torchmetrics
from torch import nn, optim
from torch.nn import functional
from torch.optim import lr_scheduler
from torchmetrics.classification import MulticlassHingeLoss

from cerebro.torch import Callback, EarlyStopping, Frozen
from cerebro.torch.metrics import Metrics
from cerebro.tune import Scorer
from tests.torch.fused.compare import WIDTH, estimate, mlp, run_both_ways


class Residual(nn.Module):
    """It has a number of its own in `forward`, tied weights, and work that is done in place."""

    def __init__(self, scale):
        super().__init__()
        self.scale, self.norm, self.batch_norm = scale, nn.LayerNorm(WIDTH), nn.BatchNorm1d(WIDTH)
        self.inner, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(2 * WIDTH, 3)
        self.gates = nn.Parameter(torch.ones(2, WIDTH))
        self.unused = nn.Parameter(torch.ones(3))
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.mean(0), 0.1)
            x = x + self.scale * torch.randn_like(x)
        x = x - self.mean
        x = x + functional.gelu(self.inner(self.norm(x))) * self.scale
        y = self.inner(self.batch_norm(x)).relu_()
        y = y.clone()
        y[:, [0, 2]] = 0
        return self.head(torch.cat([x * self.gates[0], y * self.gates[1].sigmoid()], 1))


class Attentive(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 8, padding_idx=0), nn.Embedding(6, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, tokens):
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1]))
        return self.head(self.layer(x).mean(1))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell, self.head = kind(4, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.cell(x.reshape(len(x), 3, 4))[0][:, -1])


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -0.1 * gradient


def convolutional(dropout):
    layers = nn.Conv2d(1, 4, 2, padding=1), nn.BatchNorm2d(4), nn.SiLU(), nn.MaxPool2d(2)
    head = nn.Dropout2d(dropout), nn.Flatten(), nn.Linear(16, 3)
    model = nn.Sequential(nn.Unflatten(1, (1, 3, 4)), *layers, *head)
    return model.to(memory_format=torch.channels_last)


def penalised(model, inputs, labels):
    outputs = model(inputs)
    penalty = sum(Reverse.apply(each).square().sum() for each in model.parameters())
    return functional.cross_entropy(outputs, labels, label_smoothing=0.1) + penalty / 1e3, outputs


def jitter(inputs, labels):
    return inputs * (torch.rand(inputs.shape) > 0.1), labels


class Anneal(Callback):
    """Changes a rate of dropout, a learning rate and what is frozen, between epochs."""

    def on_epoch_begin(self, epoch, logs):
        self.model[2].p = 0.4 / (epoch + 1)
        self.model[0].requires_grad_(epoch == 1)
        self.optimizer.param_groups[0]["lr"] *= 0.7


def warmed_up(n, **options):
    model = mlp()
    optimizer = optim.SGD(model.parameters(), n, momentum=0.9)
    scheduler = lr_scheduler.OneCycleLR(optimizer, n, total_steps=80)
    options |= {"lr_scheduler": scheduler, "scheduler_interval": "step"}
    return estimate(model, n, optimizer=optimizer, **options)


def with_groups(n):
    model = mlp()
    groups = [[p for p in model[3:].parameters() if p.ndim == axes] for axes in (1, 2)]
    settings = [{"params": groups[0], "weight_decay": 0}, {"params": groups[1], "lr": n / 2}]
    optimizer = optim.Adam(settings, n / 9, betas=(0.9 - n, 0.99), weight_decay=n)
    return estimate(model, n, optimizer=optimizer, gradient_clip_val=n)


def optimized_by(kind, **settings):
    def build(n):
        model = mlp()
        return estimate(model, n, optimizer=kind(model.parameters(), n / 9, **settings))

    return build


def regression(n):
    metrics = {"mae": torchmetrics.MeanAbsoluteError()}
    return estimate(mlp(n, 1), n / 9, loss=nn.MSELoss(), label_columns=["amount"], metrics=metrics)


def binary(n):
    loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1 + n]))
    metrics = {"accuracy": "accuracy", "auroc": torchmetrics.AUROC("binary")}
    return estimate(mlp(n, 1), n / 9, loss=loss, label_columns=["flag"], metrics=metrics)


class Variational(Callback):
    """A step that samples from a distribution, and whose penalty grows with the epochs."""

    def on_epoch_begin(self, epoch, logs):
        self.beta = epoch / 2

    def step(self, model, inputs, labels):
        mean, spread = model(inputs).chunk(2, 1)
        outputs = torch.distributions.Normal(mean, spread.exp()).rsample()
        penalty = getattr(self, "beta", 0) * (mean.square() - spread).mean()
        return functional.cross_entropy(outputs, labels) + penalty, outputs


def variational(n):
    own = Variational()
    return estimate(mlp(n, 6), n / 9, loss=None, step_fn=own.step, callbacks=[own])


def lists_a_weight_twice(n):
    model = mlp()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        optimizer = optim.SGD([*model.parameters(), model[0].weight], n / 9)
    return estimate(model, n, optimizer=optimizer)


def leave_gradients(model, epoch, logs):
    model(torch.ones(4, WIDTH)).sum().backward()


def changing_its_batches(n):
    def shrink(model, epoch, logs):
        estimator.batch_size = 5

    estimator = estimate(mlp(), n / 9, on_epoch_end=shrink)
    return estimator


CASES = {
    "smaller batches": changing_its_batches,
    "variational": variational,
    "left gradients": lambda n: estimate(mlp(), n / 9, on_epoch_end=leave_gradients),
    "a weight twice": lists_a_weight_twice,
    "hinge": lambda n: estimate(mlp(), n / 9, metrics=[MulticlassHingeLoss(3)]),
    "mlp": lambda n: estimate(mlp(n), n / 9),
    "own forward": lambda n: estimate(Residual(n), n / 9),
    "attention": lambda n: estimate(Attentive(n), n / 9, feature_columns=["tokens"]),
    "convolution": lambda n: estimate(convolutional(n), n / 9),
    "lstm": lambda n: estimate(Recurrent(nn.LSTM), n / 9),
    "gru": lambda n: estimate(Recurrent(nn.GRU), n / 9),
    "step_fn": lambda n: estimate(mlp(), n / 9, loss=None, step_fn=penalised, augment_fn=jitter),
    "weighted": lambda n: estimate(mlp(), 0.01, class_weight={0: n}, sample_weight_column="weight"),
    "callbacks": lambda n: estimate(mlp(), n / 9, callbacks=[Anneal(), EarlyStopping()]),
    "bf16": lambda n: estimate(mlp(n), n / 9, precision="bf16"),
    "schedule": warmed_up,
    "accumulation": lambda n: warmed_up(n, accumulate_grad_batches=4, gradient_clip_val=n),
    "groups": with_groups,
    "sgd": optimized_by(optim.SGD, momentum=0.8, nesterov=True, weight_decay=0.01),
    "fused adamw": optimized_by(optim.AdamW, fused=True),
    "amsgrad": optimized_by(optim.Adam, amsgrad=True),
    "rmsprop": optimized_by(optim.RMSprop),
    "regression": regression,
    "binary": binary,
}


@pytest.mark.parametrize("case", CASES)
def test_trials_that_differ_in_numbers_are_fused_and_keep_their_bits(backend, store, case):
    def build(params):
        return CASES[case](params["n"])

    metric = "auroc" if case == "binary" else "loss"
    space = {"n": [0.1, 0.2, 0.3, 0.4]}
    result, alone = run_both_ways(backend, store, build, space, evaluation_metric=metric)
    assert {trial.error for trial in result.trials} == {None}
    assert not alone


class Double(nn.Module):
    def forward(self, x):
        return x.double()


def build_at_random(params):
    """Trials with one `shape` have the same layers, and their own numbers and optimizers."""
    torch.set_default_dtype(torch.float64)
    shape, own = random.Random(params["shape"]), random.Random(str(params))
    layers, width = [Double()], WIDTH
    for _ in range(shape.randint(1, 3)):
        linear = nn.Linear(width, width := shape.randint(2, 40), bias=shape.random() < 0.8)
        norm = shape.choice([nn.Identity, nn.LayerNorm, nn.BatchNorm1d, nn.RMSNorm])(width)
        bends = nn.ELU(own.random()), nn.LeakyReLU(own.random()), nn.PReLU(), nn.Mish(), nn.RReLU()
        noise = shape.choice([nn.Dropout, nn.AlphaDropout])(own.choice([0, own.random() / 2]))
        layers += [linear, norm, shape.choice(bends), noise]
    model = nn.Sequential(*layers, nn.Linear(width, 3))
    settings = {"lr": 10 ** own.uniform(-3, -1.5), "weight_decay": own.choice([0, own.random()])}
    kind = own.choice([optim.SGD, optim.Adam, optim.AdamW, optim.NAdam, optim.Adagrad])
    if kind is optim.SGD:
        settings |= {"momentum": own.choice([0, 0.9]), "dampening": own.choice([0, 0.1])}
    optimizer = kind(model.parameters(), **settings)
    schedule = own.choice([None, lr_scheduler.ExponentialLR(optimizer, 0.99)])
    return estimate(
        model,
        0.1,
        optimizer=optimizer,
        loss=nn.CrossEntropyLoss(label_smoothing=shape.choice([0, own.random() / 9])),
        lr_scheduler=schedule,
        scheduler_interval=own.choice(["epoch", "step"]) if schedule else "epoch",
        gradient_clip_val=own.choice([None, own.random()]),
        accumulate_grad_batches=own.choice([1, 1, 3]),
    )


def test_random_networks_and_optimizers_keep_their_bits_in_double_precision(backend, store):
    space, options = {"shape": range(6), "seed": range(6)}, {"evaluation_metric": "accuracy"}
    result, alone = run_both_ways(backend, store, build_at_random, space, **options)
    assert {trial.error for trial in result.trials} == {None}
    assert not alone


def test_a_sum_is_not_reordered_because_its_first_terms_were_zeros(backend, store):
    def build(params):
        model = nn.Sequential(nn.Linear(WIDTH, 40), nn.Tanh(), nn.Linear(40, 20), nn.Linear(20, 1))
        nn.init.zeros_(model[3].weight)
        optimizer = optim.AdamW(model.parameters(), params["rate"])
        scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 10))
        options = {"optimizer": optimizer, "lr_scheduler": scheduler, "scheduler_interval": "step"}
        options |= {"loss": nn.MSELoss(), "label_columns": ["flag"], "metrics": None}
        return estimate(model, 0, batch_size=16, **options)

    space = {"rate": [0.01, 0.02, 0.03, 0.04]}
    _, alone = run_both_ways(backend, store, build, space, epochs=3, validation=0.1)
    assert not alone


def test_heads_on_kept_outputs_are_fused(backend, store):
    def build(params):
        torch.manual_seed(0)
        base = nn.Sequential(nn.Linear(WIDTH, 600), nn.Tanh(), nn.Linear(600, WIDTH))
        return estimate(nn.Sequential(Frozen(base), mlp(params["n"])), 0.01)

    result, alone = run_both_ways(backend, store, build, {"n": [0.1, 0.2, 0.3, 0.4]})
    assert {trial.error for trial in result.trials} == {None}
    assert not alone


def test_a_scorer_gets_the_predictions_of_fused_trials(backend, store):
    scorer = Scorer(lambda labels, outputs: float(outputs[labels == 1, 1].mean()), "max", "lift")
    space, options = {"n": [0.1, 0.2, 0.3, 0.4]}, {"evaluation_metric": scorer}
    result, alone = run_both_ways(backend, store, lambda p: CASES["mlp"](p["n"]), space, **options)
    assert len({trial.score for trial in result.trials}) == 4
    assert not alone


def test_batches_that_are_tallied_together_have_the_probabilities_of_each_alone():
    def collect(*batches, **options):
        curve = torchmetrics.AUROC("binary")
        estimator = estimate(mlp(outputs=1), 0.1, loss=nn.BCEWithLogitsLoss(), metrics=[curve])
        for logits in batches:
            Metrics(estimator).update(logits, (logits > 0).float(), **options)
        return torch.cat(curve.preds)

    logits = torch.linspace(-9, 9, 2000)
    assert torch.equal(collect(logits, batch_size=50), collect(*logits.split(50)))
