"""Searches on the GPU that `make test-gpu` names. Without one, stand-ins cause the faults."""

import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import peft
import pytest
import torch
import torchmetrics
import transformers
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from cerebro.backend import LocalBackend
from cerebro.events import HopFinished, HopLost
from cerebro.torch import Frozen
from cerebro.tune import GridSearch, hp_choice
from tests import faults
from tests.linear import assert_same_weights
from tests.models import features, make_table, search
from tests.torch import plain
from tests.torch.plain import DEVICE, make_estimator, stateful

ON_GPU = DEVICE == "cuda"
BAD_OR_NOT = {"bad": hp_choice([True, False])}


def test_the_journal_names_the_device_that_trains(backend, prepared):
    def check(x, y):
        assert x.device.type == DEVICE
        return x, y

    search(backend, prepared, lambda params: stateful(params, augment_fn=check), name="s")
    kinds = {hop.place.device[:3] for hop in faults.journalled(prepared, "s", HopFinished)}
    assert kinds == {"gpu" if os.environ.get("CEREBRO_TEST_GPU") else "cpu"}


def test_a_killed_worker_and_a_resume_change_no_weight(backend, prepared, tmp_path):
    def build(params):
        def strike(model, epoch, logs):
            if epoch == 1 and not (tmp_path / "struck").exists():
                (tmp_path / "struck").touch()
                faults.kill()

        return stateful(params, on_epoch_end=strike)

    search(backend, prepared, build, epochs=2, name="s")
    (trial,) = search(backend, prepared, build, epochs=3, name="s").trials
    assert len(faults.journalled(prepared, "s", HopLost)) == 1
    assert_same_weights(trial.torch(), plain.fit(stateful, trial, prepared))


def assert_near_plain(trial, store):
    """A lone worker has more threads than the judge, and rounds otherwise."""
    rows = features(make_table(20))
    models = trial.torch(), plain.fit(stateful, trial, store)
    np.testing.assert_allclose(*(plain.predict(each, rows) for each in models), atol=0.02)


def fill_the_card(x, y):
    if not ON_GPU:
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate()`")
    held = []
    while True:
        held.append(torch.empty(1 << 30, device=x.device))


def test_a_trial_that_fills_the_card_fails_alone(prepared):
    def build(params):
        return stateful(params, augment_fn=fill_the_card if params["bad"] else None)

    bad, good = search(LocalBackend(1), prepared, build, BAD_OR_NOT).trials
    assert "ran out of GPU memory" in bad.error
    assert "Lower batch_size from 16" in bad.error
    assert_near_plain(good, prepared)


def assert_on_the_device(x, y):
    if ON_GPU:
        return x[torch.full([len(x)], len(x), device=x.device)], y

    def fail(*arguments):
        raise RuntimeError("CUDA error: device-side assert triggered")

    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, fail
    nn.Linear.forward = fail  # for all later trials in this process
    return fail()


def test_a_device_assert_fails_its_trial_and_its_worker_is_replaced(prepared):
    def build(params):
        return stateful(params, augment_fn=assert_on_the_device if params["bad"] else None)

    options = {"name": "s", "fuse": False}  # a group's members would first be tried apart
    bad, good = search(LocalBackend(1), prepared, build, BAD_OR_NOT, **options).trials
    assert "CUDA error" in bad.error
    assert "CUDA_LAUNCH_BLOCKING=1" in bad.error
    assert [lost.trial for lost in faults.journalled(prepared, "s", HopLost)] == [bad.id]
    assert_near_plain(good, prepared)


def test_small_trials_at_the_defaults_are_each_a_plain_run(backend, store):
    backend.prepare_data(store, make_table(1000), 0.2)
    result = search(backend, store, stateful, {"lr": hp_choice([0.03, 0.01, 0.003, 0.001])})
    for trial in result.trials:
        assert_same_weights(trial.torch(), plain.fit(stateful, trial, store))


@dataclass(frozen=True)
class Inputs:
    steps: PackedSequence
    grey: torch.Tensor


class Awkward(nn.Module):
    """It has a plain tensor, and passes a gradient through a frozen RNN."""

    def __init__(self):
        super().__init__()
        self.scale = torch.full([2], 0.5)
        self.first, self.last = nn.Linear(1, 2), nn.Linear(2 + 3, 1)
        self.rnn = Frozen(nn.GRU(2, 2, num_layers=2, dropout=0.5))

    def forward(self, inputs):
        steps = inputs.steps._replace(data=self.first(inputs.steps.data) * self.scale)
        return self.last(torch.cat([self.rnn(steps)[1][-1], inputs.grey], 1)).sigmoid()


def collate_awkwardly(columns):
    rows = columns["features"]
    steps = pack_padded_sequence(rows[..., None], [4] * len(rows), batch_first=True)
    return Inputs(steps, rows[:, :1].expand(-1, 3)), columns["label"]


def test_all_of_a_batch_and_of_a_model_reaches_the_device(backend, prepared):
    def build(params):
        torch.manual_seed(0)
        return make_estimator(Awkward(), params, collate_fn=collate_awkwardly)

    trained = search(backend, prepared, build).best_trial.torch()
    assert not torch.equal(trained.first.weight.cpu(), build({}).model.first.weight)


def test_a_loss_of_probabilities_works_in_mixed_precision(backend, prepared):
    scores = [
        search(
            backend, prepared, lambda params, p=p: stateful(params, precision=p)
        ).best_trial.score
        for p in ("32", "bf16")
    ]
    assert scores[0] != scores[1] == pytest.approx(scores[0], rel=0.1)


def test_a_trainer_with_lora_gets_the_weights_of_its_own_train(store, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path / "base")
    rows = [{"input_ids": [1 + n % 8, 2, n % 3], "label": n % 2} for n in range(24)]

    def build(params):
        transformers.set_seed(0)
        base = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "base")
        arguments = transformers.TrainingArguments(
            tmp_path / "trainer",
            learning_rate=params["lr"],
            adam_epsilon=1e-4,
            num_train_epochs=2,
            train_sampling_strategy="sequential",
            save_strategy="no",
        )
        model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS"))
        return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)

    space, options = {"lr": hp_choice([0.02, 0.01])}, {"shuffle": "never", "verbose": 0}
    for trial in GridSearch(LocalBackend(1), store, build, space, 2, **options).fit().trials:
        trainer = build(trial.params)
        trainer.train()
        expected = {name: each.cpu() for name, each in trainer.model.state_dict().items()}
        torch.testing.assert_close(trial.state_dict(), expected, rtol=0, atol=1e-4)


def with_fused_adam(params):
    model = plain.network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    metrics = [torchmetrics.MeanAbsoluteError()]
    return make_estimator(model, params, optimizer=optimizer, metrics=metrics)


ON_A_CPU = """
import sys
from cerebro.backend import LocalBackend
from cerebro.tune import load_result
from tests.models import features, make_table, search
from tests.torch.gpu.test_on_the_card import with_fused_adam

print(*load_result(sys.argv[1], "s", with_fused_adam).transform(make_table(5))["label__output"])
search(LocalBackend(1), sys.argv[1], with_fused_adam, epochs=2, name="s")
"""


def test_a_model_loads_on_a_cpu_and_its_checkpoint_goes_there_and_back(backend, prepared):
    result = search(backend, prepared, with_fused_adam, epochs=1, name="s")
    outputs = result.transform(make_table(5))["label__output"]
    command = [sys.executable, "-c", ON_A_CPU, prepared.prefix_path]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output(command, env=hidden, text=True)
    np.testing.assert_allclose(np.array(printed.split(), float), outputs, atol=1e-4)
    (trial,) = search(backend, prepared, with_fused_adam, epochs=3, name="s").trials
    assert (trial.status, len(trial.history["val_loss"])) == ("completed", 3)
