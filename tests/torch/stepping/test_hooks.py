"""The hooks around a trial's steps and its validation, and the reports of those steps."""

import pandas as pd
import pytest
import torch
from torch import nn

from cerebro.errors import ConfigError
from cerebro.torch import Callback
from tests.linear import assert_same_weights
from tests.models import make_table, search
from tests.torch import plain
from tests.torch.plain import Net, make_estimator, stateful


class Diary(Callback):
    def on_train_begin(self, logs):
        self.model.calls, self.model.losses = [], []

    def on_step_end(self, step, logs):
        self.model.calls.append(step)
        self.model.losses.append(logs["loss"])
        self.model.stop_training = step == 6

    def on_validation_begin(self):
        self.model.calls.append("training" if self.model.training else "begin")

    def on_validation_end(self):
        self.model.calls.append("end")

    def on_epoch_end(self, epoch, logs):
        self.model.calls.append("epoch")


def test_hooks_come_in_order_and_one_may_stop_within_an_epoch(backend, prepared):
    def build(params):
        options = {"callbacks": [Diary()], "accumulate_grad_batches": 3}
        return make_estimator(
            Net(nn.Linear(4, 1), nn.Sigmoid()), {"lr": 0.0}, batch_size=15, **options
        )

    trial = search(backend, prepared, build, epochs=3).best_trial
    model, around = trial.torch(), ["begin", "end", "epoch"]
    assert model.calls == [1, 2, 3, 4, *around, 5, 6, *around]
    rows = pd.concat(plain.partitions(prepared.train_path)[n] for n in trial.visits[0])
    batches = (plain.tensors(rows[start : start + 45]) for start in range(0, 150, 45))
    expected = [nn.BCELoss()(model(x), y).item() for x, y in batches]
    assert model.losses[:4] == pytest.approx(expected, 1e-5)


class Average(Callback):
    """Validates a moving average of the weights, and ends with it."""

    def on_train_begin(self, logs):
        self.others = [each.detach().clone() for each in self.model.parameters()]

    def on_step_end(self, step, logs):
        for other, own in zip(self.others, self.model.parameters(), strict=True):
            other.lerp_(own.detach(), 0.1)

    @torch.no_grad()
    def swap(self, logs=None):
        for other, own in zip(self.others, self.model.parameters(), strict=True):
            held = own.clone()
            own.copy_(other)
            other.copy_(held)

    on_validation_begin = on_validation_end = swap

    def on_train_end(self, logs):
        self.swap()


def averaged(params):
    torch.manual_seed(0)
    return make_estimator(Net(nn.Linear(4, 1), nn.Sigmoid()), {"lr": 0.1}, callbacks=[Average()])


def test_an_average_of_the_weights_is_validated_and_stored(backend, prepared):
    result = search(backend, prepared, averaged)
    judge = averaged({})
    (average,) = judge.callbacks
    average.model = judge.model
    average.on_train_begin({})
    judge.optimizer.register_step_post_hook(lambda *_: average.on_step_end(0, {}))
    plain.fit(lambda params: judge, result.best_trial, prepared)
    average.swap()
    assert_same_weights(result.torch(), judge.model)
    x, y = plain.tensors(pd.concat(plain.partitions(prepared.val_path)))
    expected = nn.BCELoss()(judge.model(x), y).item()
    assert [result.best_score, result.get_history()["val_loss"][-1]] == pytest.approx(
        [expected] * 2
    )


def test_a_refit_ends_with_the_average_too(backend, store):
    class Marked(Average):
        def on_train_end(self, logs):
            self.swap()
            self.model.bias_at_the_end = self.model[0].bias.item()

    def build(params):
        return make_estimator(Net(nn.Linear(4, 1), nn.Sigmoid()), {}, callbacks=[Marked()])

    table = make_table()
    model = search(backend, store, build, data=table).refit(table, verbose=0).torch()
    assert model[0].bias.item() == model.bias_at_the_end


@pytest.mark.parametrize("name", ["on_batch_end", "on_train_epoch_end", "onEpochEnd", "setup"])
def test_a_hook_that_would_never_be_called_is_refused(name):
    callback = type("Own", (Callback,), {name: lambda self, *arguments: None})()
    with pytest.raises(ConfigError, match=f"would never call Own.{name}"):
        stateful({}, callbacks=[callback])


def test_a_hook_with_another_librarys_parameters_is_refused_and_a_helper_is_not():
    class Lightning(Callback):
        def on_validation_end(self, trainer, module): ...

    class Helped(Callback):
        def on_epoch_end(self, epoch, logs):
            self.on_improvement()

        def on_improvement(self): ...

    stateful({}, callbacks=[Helped()])
    with pytest.raises(ConfigError, match=r"on_validation_end must be a function of \(\)"):
        stateful({}, callbacks=[Lightning()])
