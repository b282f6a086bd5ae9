"""What goes on around a step: collating, waiting for the device, compiling and memory."""

import os
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from cerebro.errors import ConfigError
from cerebro.torch.memory import freeing_on_overflow
from cerebro.tune import hp_choice
from tests.linear import assert_same_weights
from tests.models import search
from tests.torch import plain
from tests.torch.plain import Net, make_estimator, stateful


@pytest.mark.parametrize("above", [-9, 0.3, 9], ids=["always", "at times", "never"])
def test_a_trial_whose_collate_fn_draws_in_training_equals_a_plain_loop(backend, prepared, above):
    def mask(x, y):
        draws = x[0, 0] > above and torch.is_grad_enabled()
        return x * (torch.rand_like(x) > 0.2) + np.random.rand() if draws else x, y

    def build(params):
        np.random.seed(0)
        return stateful(params, collate_fn=lambda c: mask(c["features"], c["label"]))

    trial = search(backend, prepared, build).best_trial
    judge = plain.fit(build, trial, prepared, lambda rows: mask(*plain.tensors(rows)))
    assert_same_weights(trial.torch(), judge)


class Waits(TorchDispatchMode):
    """Counts the operations whose result the host needs, and so on a GPU would wait for."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        needed = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}
        if op is torch.ops.aten.index.Tensor:
            needed = any(each is not None and each.dtype == torch.bool for each in args[1])
        self.count += bool(needed)
        return op(*args, **(kwargs or {}))


class Checking(torchmetrics.classification.MulticlassAccuracy):
    """Like many of torchmetrics' own, it looks at each batch's values unless told not to."""

    def update(self, outputs, labels):
        if self.validate_args:
            labels.max().item()
        super().update(outputs, labels)


def test_no_step_waits_for_the_device(backend, prepared):
    def build(params):
        model = nn.Linear(4, 2)
        return make_estimator(
            model,
            params,
            optimizer=torch.optim.SGD(model.parameters(), 0.1, momentum=0.9),
            loss=nn.CrossEntropyLoss(torch.tensor([1.0, 2.0])),
            metrics=["accuracy", Checking(2, average="micro")],
            class_weight={0: 2},
            gradient_clip_val=1,
            batch_size=params["size"],
        )

    result, counts = search(backend, prepared, build, {"size": hp_choice([4, 16])}, 1), []
    for trial in result.trials:
        with Waits() as waits:
            result.replay(trial.id)
        counts.append(waits.count)
    assert counts[0] == counts[1] > 0


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.compiler, "set_stance"), reason="it needs torch 2.6")
def test_a_compiled_trial_is_traced_and_equals_a_plain_loop(backend, prepared):
    def build(params):
        torch.compiler.set_stance(force_backend="aot_eager")  # compiling C++ takes most of a minute
        torch.manual_seed(0)
        model = Net(nn.Linear(4, 1), nn.Sigmoid())
        model.compiled = False

        def note(module, inputs):
            module.compiled = module.compiled or torch.compiler.is_compiling()

        model.register_forward_pre_hook(note)
        return make_estimator(model, params, compile=True, batch_size=25)

    trial = search(backend, prepared, build).best_trial
    assert trial.torch().compiled
    assert_same_weights(trial.torch(), plain.fit(build, trial, prepared))


def overflow():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has...")


@pytest.mark.parametrize(
    ("where", "advice"), [("builder", "does not fit"), ("step", "Lower batch_size from 16")]
)
def test_running_out_of_memory_fails_that_trial_alone(backend, prepared, where, advice):
    def build(params):
        if params["large"] and where == "builder":
            overflow()
        return stateful(params, augment_fn=lambda x, y: overflow() if params["large"] else (x, y))

    small, large = search(backend, prepared, build, {"large": hp_choice([False, True])}).trials
    assert "(CUDA out of memory. Tried to allocate 2.00 GiB)" in large.error
    assert advice in large.error
    assert_same_weights(small.torch(), plain.fit(build, small, prepared))


def test_the_error_for_running_out_of_memory_holds_no_tensor():
    held = []

    def step():
        activations = torch.ones(9)
        held.append(weakref.ref(activations))
        overflow()

    with pytest.raises(MemoryError) as raised, freeing_on_overflow("Use less."):
        step()
    assert isinstance(raised.value, ConfigError)
    assert held[0]() is None


def test_a_model_that_ran_out_of_memory_is_emptied_though_something_holds_it(
    backend, prepared, tmp_path
):
    def build(params):
        estimator = stateful(
            params, augment_fn=lambda x, y: overflow() if (tmp_path / "full").exists() else (x, y)
        )
        torch.held_by_a_test = estimator.model
        return estimator

    result = search(backend, prepared, build, epochs=1)
    (tmp_path / "full").touch()
    with pytest.raises(ConfigError, match="ran out of GPU memory"):
        result.replay(0)
    assert not any(each.numel() for each in vars(torch).pop("held_by_a_test").parameters())


def bytes_read():
    """By `read`, and from the disk in any way, which covers a mapped file's pages."""
    counts = dict(
        line.split(": ") for line in Path("/proc/thread-self/io").read_text().splitlines()
    )
    return int(counts["rchar"]) + int(counts["read_bytes"])


def saved_encoder(folder):
    transformers = pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    transformers.BertModel(transformers.BertConfig(hidden_size=32, **sizes)).save_pretrained(folder)

    def load():
        from transformers import AutoModelForSequenceClassification

        model = AutoModelForSequenceClassification.from_pretrained(folder)
        model.bert.requires_grad_(False)
        return model

    return load, lambda x: (x.abs() * 9).long() + 1


def saved_image_model(folder):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet", num_classes=40_000)
    timm.models._hub.save_for_hf(model, folder, safe_serialization=True)

    def load():
        import timm

        return timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=2)

    return load, lambda x: x.reshape(-1, 1, 2, 2).repeat(1, 3, 1, 1)


@pytest.mark.slow
@pytest.mark.skipif(
    not Path("/proc/thread-self/io").exists(), reason="it counts reads as Linux does"
)
@pytest.mark.parametrize("saved", [saved_encoder, saved_image_model])
def test_a_worker_reads_a_pretrained_base_once(backend, prepared, tmp_path, saved):
    load, as_input = saved(tmp_path / "base")

    def build(params):
        torch.manual_seed(params["n"])
        before, model = bytes_read(), load()
        for each in model.parameters():
            each.sum()
        with (tmp_path / f"{os.getpid()}.reads").open("a") as file:
            print(bytes_read() - before, file=file)
        return make_estimator(
            model,
            params,
            loss=nn.CrossEntropyLoss(),
            collate_fn=lambda c: (as_input(c["features"]), c["label"]),
            batch_size=75,
        )

    result = search(backend, prepared, build, {"n": hp_choice([0, 1, 2, 3])}, 1)
    later = [int(n) for file in tmp_path.glob("*.reads") for n in file.read_text().split()[1:]]
    assert len(later) >= 6
    assert max(later) < (tmp_path / "base" / "model.safetensors").stat().st_size / 20

    def tensors(rows):
        x, y = plain.tensors(rows)
        return as_input(x), y[:, 0].long()

    judge = plain.fit(build, result.trials[3], prepared, tensors).state_dict()
    torch.testing.assert_close(result.trials[3].torch().state_dict(), judge, rtol=0, atol=0)


def test_a_trial_is_not_blamed_for_the_memory_of_others(backend, prepared):
    def crowded(x, y):
        return overflow() if len(torch.models_of_a_test) > 1 else (x, y)

    def build(params):
        estimator = stateful(params, augment_fn=crowded)
        vars(torch).setdefault("models_of_a_test", weakref.WeakSet()).add(estimator.model)
        return estimator

    for trial in search(backend, prepared, build, {"lr": hp_choice([0.01, 0.02])}, 1).trials:
        assert trial.error is None
        assert_same_weights(trial.torch(), plain.fit(stateful, trial, prepared))
