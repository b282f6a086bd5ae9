"""How many steps a trial takes, and the learning rate of each."""

import math
from functools import partial

import pyarrow.compute as pc
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from cerebro.errors import ConfigError
from cerebro.torch import Callback, DataParallel
from cerebro.torch.stepping.schedules import Schedule
from cerebro.tune import ASHASearch, GridSearch, KFold, hp_choice
from tests.linear import assert_same_weights
from tests.models import make_table, search
from tests.torch import plain
from tests.torch.plain import Net, make_estimator


class Rates(Callback):
    """Logs the rate of each step in an epoch."""

    def on_epoch_begin(self, epoch, logs):
        self.rates = []

    def on_step_end(self, step, logs):
        self.rates.append(logs["lr"])

    def on_epoch_end(self, epoch, logs):
        logs["rates"] = self.rates


def list_rates(trial):
    return [rate for epoch in trial.history["rates"] for rate in epoch]


def decay(optimizer, total_steps):
    return lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total_steps)


def line(total, start=0, end=None, peak=0.1):
    return [peak * (1 - step / total) for step in range(start, end or total)]


def planned(params, schedule=decay, **options):
    """On the `prepared` rows, an epoch has 10 batches."""
    torch.manual_seed(0)
    model = Net(nn.Linear(4, 1), nn.Sigmoid())
    optimizer = torch.optim.SGD(model.parameters(), params.get("lr", 0.1))
    options = {"lr_scheduler": schedule, "callbacks": [Rates()]} | options
    return make_estimator(model, {}, optimizer=optimizer, **options)


@pytest.mark.parametrize("epochs_per_pass", [1, 8])
def test_a_schedule_ends_with_the_last_step_and_short_epochs_add_none(
    backend, prepared, epochs_per_pass
):
    choices = [{}, {"accumulate_grad_batches": 3}, {"batch_size": 7}]
    choices += [{"batch_size": 4, "filtered": True}]

    def build(params):
        options = dict(params)
        return planned(
            {}, row_filter=pc.field("label") > 0 if options.pop("filtered", 0) else None, **options
        )

    epochs, options = 2 * epochs_per_pass, {"epochs_per_pass": epochs_per_pass, "shuffle": True}
    trials = search(backend, prepared, build, hp_choice(choices), epochs, **options).trials
    rates = list(map(list_rates, trials))
    assert list(map(len, rates[:3])) == [20, 8, 44]
    assert len(rates[3]) <= {1: 38, 8: 48}[epochs_per_pass]  # a filter leaves short batches
    for own in rates:
        assert own == pytest.approx(line(len(own)))


def test_a_promoted_trial_follows_the_schedule_of_the_whole_search(backend, prepared):
    asha = ASHASearch(
        backend, prepared, planned, {"lr": hp_choice([0.1, 0.2, 0.3])}, 3, 3, verbose=0
    )
    trials = asha.fit_on_prepared_data().trials
    assert {len(trial.visits) for trial in trials} == {1, 3}
    for trial in trials:
        expected = line(30, 0, 10 * len(trial.visits), trial.params["lr"])
        assert list_rates(trial) == pytest.approx(expected)


def test_a_schedule_is_laid_out_again_for_more_epochs_and_is_replayed_so(backend, prepared):
    space = {"lr": hp_choice([0.1])}
    search(backend, prepared, planned, space, 1, name="s")
    live = GridSearch(
        backend, prepared, planned, space, 2, name="s", shuffle=False, verbose=0
    ).start()
    live.result()
    clone, added = live.clone(0, {"lr": 0.2}, epochs=2), live.add({"lr": 0.1}, epochs=1)
    live.extend(0, 1)
    result = live.result()
    before = line(10) + line(20, 10)
    assert list_rates(result.trials[0]) == pytest.approx(before + line(30, 20))
    assert list_rates(result.trials[clone]) == pytest.approx(before + line(40, 20, peak=0.2))
    assert list_rates(result.trials[added]) == pytest.approx(line(10))
    for trial in result.trials:
        assert_same_weights(trial.torch(), result.replay(trial.id))


def test_folds_and_a_refit_each_get_their_own_number_of_steps(backend, store):
    table = make_table(240)
    options = {"data": table, "validation": KFold(3), "epochs_per_pass": 2}
    result = search(backend, store, planned, epochs=2, **options)
    assert list_rates(result.best_trial) == pytest.approx(line(10))
    rates = result.refit(table, verbose=0).getHistory()["rates"]
    assert [rate for epoch in rates for rate in epoch] == pytest.approx(line(16))


def test_a_data_parallel_copy_goes_through_the_whole_schedule(backend, prepared):
    trial = search(
        backend, prepared, partial(planned, data_parallel=DataParallel("average"))
    ).best_trial
    assert list_rates(trial) == pytest.approx(line(10))


def test_several_optimizers_and_their_schedules_equal_a_plain_loop(backend, prepared):
    def build(params):
        model = plain.network().double()
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
        first, rest = model[0].parameters(), [*model.parameters()][2:]
        optimizers = [torch.optim.SGD(first, 0.1, momentum=0.9), torch.optim.Adam(rest, 0.01)]
        schedules = [decay, lr_scheduler.ExponentialLR(optimizers[1], 0.5)]
        options = {"optimizer": optimizers, "lr_scheduler": schedules, "gradient_clip_val": 0.2}
        return make_estimator(
            model, {}, loss=lambda p, y: (p - y).square().mean(), metrics=None, **options
        )

    result = search(backend, prepared, build)
    judge, tables = build({}), plain.partitions(prepared.train_path)
    by_step = decay(judge.optimizer[0], 20)
    for visited in result.best_trial.visits:
        for rows in (tables[n][at : at + 16] for n in visited for at in range(0, 75, 16)):
            x, y = plain.tensors(rows)
            judge.loss(judge.model(x), y).backward()
            nn.utils.clip_grad_norm_(judge.model.parameters(), 0.2)
            for optimizer in judge.optimizer:
                optimizer.step()
                optimizer.zero_grad()
            by_step.step()
        judge.lr_scheduler[1].step()
    torch.testing.assert_close(
        result.torch().state_dict(), judge.model.state_dict(), rtol=0, atol=0
    )


def test_optimizers_that_share_a_parameter_are_refused():
    model = nn.Linear(4, 1)
    with pytest.raises(ConfigError, match="have the same parameter"):
        make_estimator(model, {}, optimizer=[torch.optim.SGD(model.parameters()) for _ in "ab"])


@pytest.mark.filterwarnings("ignore:PlateauLRScheduler is deprecated")
def test_timms_schedulers_get_the_epoch_the_step_or_the_score(backend, prepared):
    timm = pytest.importorskip("timm.scheduler")

    def build(params):
        model = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        schedule = {
            "epoch": lambda: timm.CosineLRScheduler(optimizer, 3, warmup_t=1, warmup_lr_init=0.01),
            "step": lambda: timm.CosineLRScheduler(optimizer, 30, t_in_epochs=False),
            "planned": lambda: timm.CosineLRScheduler,
            "score": lambda: timm.PlateauLRScheduler(optimizer, 0.5, 0, threshold=0.9, mode="min"),
        }[params["by"]]()
        options = {"optimizer": optimizer, "lr_scheduler": schedule, "callbacks": [Rates()]}
        return make_estimator(model, {}, **options)

    space = {"by": hp_choice(["epoch", "step", "planned", "score"])}
    by_epoch, *by_step, by_score = map(
        list_rates, search(backend, prepared, build, space, 3).trials
    )
    assert by_epoch[::10] == pytest.approx([0.01, 0.075, 0.025])
    assert (
        by_step
        == [pytest.approx([0.05 + 0.05 * math.cos(math.pi * n / 30) for n in range(30)])] * 2
    )
    assert by_score[::10] == pytest.approx([0.1, 0.1, 0.05])


def test_a_schedule_of_steps_that_would_be_stepped_by_epoch_is_refused(backend, prepared):
    def build(params):
        model = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        schedule = lr_scheduler.CosineAnnealingLR(optimizer, 20)
        return make_estimator(model, {}, optimizer=optimizer, lr_scheduler=schedule, **params)

    space = {"scheduler_interval": hp_choice(["epoch", "step", None])}
    *declared, refused = search(backend, prepared, build, space).trials
    assert [trial.error for trial in declared] == [None, None]
    assert "laid out for 20 steps, and the trial takes 20 optimizer steps" in refused.error
    assert not refused.visits


def by_function(function):
    return partial(lr_scheduler.LambdaLR, lr_lambda=function)


def warm_then_decay(optimizer):
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.1, 1, 5),
        lr_scheduler.CosineAnnealingLR(optimizer, 995),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [5])


@pytest.mark.parametrize(
    ("make", "counts_steps"),
    [
        (partial(lr_scheduler.OneCycleLR, max_lr=1, total_steps=200), True),
        (partial(lr_scheduler.LinearLR, start_factor=0.1, total_iters=100), True),
        (warm_then_decay, True),
        (by_function(lambda n: min(1, n / 50)), True),
        (by_function(lambda n: 1 - n / 990), True),
        (by_function(lambda n: 0.55 + 0.45 * math.cos(math.pi * n / 1000)), True),
        (partial(lr_scheduler.OneCycleLR, max_lr=1, total_steps=5), False),
        (partial(lr_scheduler.CosineAnnealingLR, T_max=100), False),
        (partial(lr_scheduler.StepLR, step_size=30), False),
        (by_function(lambda n: min(1, (n + 1) / 5)), False),
        (by_function(lambda n: 0.999**n), False),
        (by_function(lambda n: [1, 1, 0.5, 0.5, 0.1, 0.1][n]), False),
        (by_function(lambda n: 0.5 + 0.5 * math.cos(math.pi * n / 7)), False),
    ],
)
def test_what_shows_that_a_schedule_counts_steps(make, counts_steps):
    schedule = Schedule(make(torch.optim.SGD(nn.Linear(1, 1).parameters())), False, False)
    try:
        schedule.check_interval(5, lambda: 1000)
    except ConfigError:
        assert counts_steps
    else:
        assert not counts_steps
