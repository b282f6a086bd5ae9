"""A setting of torch's that a trial makes holds for all of its hops, and for nothing else."""

import torch

from cerebro.torch import Callback, Estimator
from cerebro.torch.state.settings import SETTINGS
from cerebro.tune import hp_choice
from cerebro.usercode.surroundings import Surroundings
from tests.models import make_table, search
from tests.torch.plain import stateful


def test_a_builders_and_a_callbacks_settings_are_their_trials_alone(backend, prepared):
    class Switch(Callback):
        def __init__(self, is_on):
            self.is_on = is_on

        def on_train_begin(self, logs):
            if self.is_on:
                torch.backends.cudnn.benchmark = True

        def on_epoch_end(self, epoch, logs):
            logs["high"] = float(torch.get_float32_matmul_precision() == "high")
            logs["benchmark"] = float(torch.backends.cudnn.benchmark)

    def build(params):
        if params["sets"]:
            torch.set_float32_matmul_precision("high")
        return stateful(params, callbacks=[Switch(params["sets"])])

    first = search(backend, prepared, build, {"sets": hp_choice([True, False])}, 3)
    later = search(backend, prepared, build, {"sets": False}, 3)
    first.replay(0)
    for name in ("high", "benchmark"):
        seen = [trial.history[name] for trial in (*first.trials, *later.trials)]
        assert seen == [[1] * 3, [0] * 3, [0] * 3]
    assert torch.get_float32_matmul_precision() == "highest"
    assert not torch.backends.cudnn.benchmark


class Mixing(torch.nn.Linear):
    def forward(self, rows):
        return super().forward(rows.double() @ torch.eye(4))


def test_a_model_predicts_under_its_builders_settings(backend, prepared):
    def build(params):
        torch.set_default_dtype(torch.float64)
        model = Mixing(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return Estimator(model=model, optimizer=optimizer, loss=torch.nn.CrossEntropyLoss())

    result, table = search(backend, prepared, build, epochs=1), make_table()
    assert len(result.transform(table)) == len(table)
    assert result.evaluate(table)["value"].notna().all()
    assert torch.get_default_dtype() == torch.float32


def test_every_setting_is_put_back_and_comes_again():
    def read():
        return {name: setting.read() for name, setting in SETTINGS.items()}

    def older():
        torch.set_float32_matmul_precision("medium")
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.enable_flash_sdp(False)
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.set_flush_denormal(True)
        torch.set_grad_enabled(False)
        torch.set_default_device("meta")

    def newer():
        torch.backends.fp32_precision = "tf32"
        torch.backends.cudnn.conv.fp32_precision = "ieee"

    usual = read()
    for change in (older, newer) if "fp32_precision" in SETTINGS else (older,):
        own = Surroundings(SETTINGS)
        with own.in_use():
            change()
            changed = read()
        assert read() == usual != changed
        with own.in_use():
            assert read() == changed
        assert read() == usual
