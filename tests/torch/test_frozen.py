"""Sharing frozen weights and their outputs never changes an answer, and saves what it should."""

import logging
import os
import pickle
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional

from cerebro.data.loading import loader
from cerebro.errors import ConfigError
from cerebro.torch import Callback, DataParallel, Frozen
from cerebro.torch.frozen.weights import SharedWeights
from cerebro.torch.internals import address
from cerebro.torch.state.weights import Weights
from cerebro.training.frozen.weights import FrozenWeights, WeightPool
from cerebro.tune import GridSearch, hp_choice, load_result
from tests.linear import assert_same_weights
from tests.models import make_table, search
from tests.torch import plain
from tests.torch.plain import Net

WIDTH, ROWS = 256, 200
PROOF = 3  # the rows that are computed again, to show that they do not depend on their batch
FIXED = {"visit_order": "fixed"}


class Tally(nn.Module):
    """Counts in a file the rows that pass it in the loop or in a block, across processes."""

    def __init__(self, file):
        super().__init__()
        self.file = file and str(file)

    def forward(self, x):
        if self.file and len(x) > PROOF + 5:
            with Path(self.file).open("a") as file:
                file.write("." * len(x))
        return x


def rows_in(file):
    """How many it has counted since this was last asked."""
    count = file.stat().st_size if file.exists() else 0
    file.unlink(missing_ok=True)
    return count


def base(file=None, seed=0, features=4, extra=()):
    torch.manual_seed(seed)
    norm = nn.BatchNorm1d(WIDTH)
    norm.running_mean.normal_()
    layers = nn.Linear(features, WIDTH), norm, nn.Dropout(), nn.Tanh(), nn.Linear(WIDTH, WIDTH)
    return nn.Sequential(Tally(file), *layers, *extra)


def headed(params, *parts, **options):
    """Plain SGD, under which a difference in rounding stays one."""
    torch.manual_seed(1)
    random.seed(1)
    model = Net(*parts, nn.SiLU(inplace=True), nn.Dropout(0.2), nn.Linear(WIDTH, 1))
    optimizer = torch.optim.SGD(model.parameters(), params.get("lr", 0.05), momentum=0.5)
    defaults = {"loss": nn.BCEWithLogitsLoss(), "cache_frozen": params.get("cache", True)}
    return plain.make_estimator(model, params, optimizer=optimizer, **{**defaults, **options})


def assert_close(model, other, tolerance=2e-5):
    for own, theirs in zip(model.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_allclose(own, theirs, atol=tolerance)


def assert_plain(result, build, store, **options):
    for trial in result.trials:
        assert trial.error is None
        assert_close(trial.torch(), plain.fit(build, trial, store, **options))


def said_in_replay(result, caplog, trial=0):
    """What a replay says of sharing. It must also give the trial's very bits."""
    caplog.clear()
    with caplog.at_level(logging.INFO, "cerebro"):
        assert_same_weights(result.replay(trial), result.trials[trial].torch())
    return "\n".join(caplog.messages)


# The module


def test_importing_the_package_does_not_load_pytorch():
    code = "import sys; from cerebro.torch import *; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_it_has_no_gradients_stays_in_eval_mode_and_is_picklable():
    model, x = nn.Sequential(nn.Linear(4, 4), Frozen(base())), torch.ones(2, 4)
    again = pickle.loads(pickle.dumps(model)).train()
    again[1].module[3].train()
    assert torch.equal(again(x), model(x))
    again(x).sum().backward()
    assert [p.grad is not None for p in again.parameters()] == [True] * 2 + [False] * 6
    assert Frozen(nn.Linear(2, 5)).out_features == 5
    with pytest.raises(ConfigError, match=r"takes an nn\.Module"):
        Frozen(torch.relu)


# Weights


def sharing(pool):
    estimator = headed({}, Frozen(base()))
    return estimator.model, FrozenWeights(SharedWeights(Weights(estimator)), pool)


WRITES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "through data": lambda layer: layer.weight.data.mul_(2),
    "through NumPy": lambda layer: layer.weight.numpy().fill(2),
    "through a state_dict": lambda layer: layer.state_dict()["weight"][0].zero_(),
    "by a fused kernel": lambda layer: torch._foreach_mul_([layer.weight.data], 2),
    "by a lookup": lambda layer: functional.embedding(torch.arange(3), layer.weight, max_norm=0.1),
    "by new data": lambda layer: setattr(layer.weight, "data", layer.weight.data.t()),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("writer", [0, 1])
def test_trials_share_memory_until_one_writes(name, writer):
    pool = WeightPool(None)
    models, weights = zip(*(sharing(pool) for _ in range(2)), strict=True)
    layers = [model[0].module[5] for model in models]
    models[0](torch.ones(2, 4)).sum().backward()
    assert address(layers[0].weight) == address(layers[1].weight)
    WRITES[name](layers[writer])
    before = [len(each.digests) for each in weights]
    for each in weights:
        each.settle()
    assert np.subtract(before, [len(each.digests) for each in weights]).tolist() == [
        1 - writer,
        writer,
    ]
    for untouched in (layers[1 - writer], sharing(pool)[0][0].module[5]):
        assert torch.equal(untouched.weight, base()[5].weight)


def stored_bytes(store):
    return sum(file.stat().st_size for file in Path(store.runs_path).rglob("*") if file.is_file())


def test_a_base_without_the_mark_is_stored_once_and_trains_to_the_same_bits(backend, prepared):
    def build(params):
        return headed(params, base().append(nn.Linear(WIDTH, WIDTH)).requires_grad_(False))

    result = search(backend, prepared, build, {"lr": hp_choice([0.1, 0.05, 0.01])}, name="s")
    assert stored_bytes(prepared) < 2 * (2 * WIDTH * WIDTH * 4)  # and not six times
    for trial in result.trials:
        assert_same_weights(trial.torch(), plain.fit(build, trial, prepared))
    whole = load_result(prepared, "s").state_dict()
    torch.testing.assert_close(whole, result.torch().state_dict(), rtol=0, atol=0)


class Meddle(Callback):
    def on_train_begin(self, logs):
        self.live = None

    def on_epoch_begin(self, epoch, logs):
        self.live = getattr(self, "live", None) or self.model.state_dict()
        if epoch == 1:
            self.live["0.module.5.weight"].mul_(0.5)


class Thaw(Callback):
    def __init__(self, part):
        self.part = part

    def on_epoch_begin(self, epoch, logs):
        self.model.get_submodule(self.part).requires_grad_(epoch == 1)


class Teacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = base(), Frozen(base())

    def forward(self, x):
        if self.training:
            for own, other in zip(
                self.teacher.parameters(), self.student.parameters(), strict=True
            ):
                own.data.lerp_(other.data, 0.3)
        return self.student(x) + self.teacher(x)


def tied():
    layers = base().append(nn.Linear(WIDTH, WIDTH))
    layers[6].weight = layers[5].weight
    return layers


def aliased(params):
    part = base()
    live = part.state_dict()
    return headed(params, Frozen(part), on_epoch_end=lambda *_: live["5.weight"].mul_(0.5))


CHANGES = {
    "a callback's alias": lambda p: headed(p, Frozen(base()), callbacks=[Meddle()]),
    "the builder's alias": aliased,
    "a thaw and a freeze": lambda p: headed(p, Frozen(tied()), callbacks=[Thaw("0.module.6")]),
    "an averaged teacher": lambda p: headed(p, Teacher()),
    "a setting": lambda p: headed(
        p,
        Frozen(base()),
        on_epoch_end=lambda model, epoch, logs: setattr(model[0].module[2], "eps", epoch + 1.0),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_trial_that_changes_its_base_changes_no_other(backend, prepared, caplog, name):
    def build(params):
        return CHANGES[name](params) if params["changes"] else headed(params, Frozen(base()))

    space = {"changes": hp_choice([True, False]), "cache": hp_choice([True, False])}
    result = search(backend, prepared, build, space, 3)
    assert_plain(result, build, prepared)
    for trial in result.trials:
        if not trial.params["cache"]:
            assert_same_weights(trial.torch(), plain.fit(build, trial, prepared))
    said_in_replay(result, caplog)


# Outputs


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_base_runs_once_for_each_row(backend, prepared, tmp_path, caplog, shuffle):
    def build(params):
        return headed(params, Frozen(base(tmp_path / "rows")), batch_size=params["size"])

    space = {"lr": hp_choice([0.1, 0.05]), "size": hp_choice([16, 25])}
    result = search(backend, prepared, build, space, 3, shuffle=shuffle, name="kept", **FIXED)
    assert rows_in(tmp_path / "rows") == ROWS
    assert said_in_replay(result, caplog, 3).count('Frozen "0" runs once for each row') == 2
    space["cache"] = False
    judge = search(backend, prepared, build, space, 3, shuffle=shuffle, name="plain", **FIXED)
    for own, other in zip(result.trials, judge.trials, strict=True):
        assert_close(own.torch(), other.torch())
        assert own.history["val_loss"] == pytest.approx(other.history["val_loss"], rel=1e-5)


def test_over_short_epochs_too_the_base_runs_once_for_each_row(backend, prepared, tmp_path):
    def build(params):
        return headed(params, Frozen(base(tmp_path / "rows")))

    result = search(backend, prepared, build, {"lr": hp_choice([0.1, 0.05])}, 7, epochs_per_pass=3)
    assert rows_in(tmp_path / "rows") == ROWS
    for trial in result.trials:
        assert_close(trial.torch(), plain.fit(build, trial, prepared, epochs_per_pass=3))


def test_windows_that_cut_through_blocks_change_no_bit(backend, prepared, caplog, monkeypatch):
    result = search(backend, prepared, lambda params: headed(params, Frozen(base())))
    monkeypatch.setattr(loader, "WINDOW_BYTES", 1000)
    assert "every batch" not in said_in_replay(result, caplog)


@pytest.mark.parametrize("nested", [False, True])
def test_depths_share_their_prefix_and_a_thaw_ends_it_there(backend, prepared, tmp_path, nested):
    def build(params):
        first, second = Frozen(base(tmp_path / "first")), base(tmp_path / "second", 2, WIDTH)
        second[3] = nn.Identity()
        if params["depth"] == 1:
            return headed(params, first, second[1:])
        parts = (Frozen(nn.Sequential(first, second)),) if nested else (first, Frozen(second))
        thaws = [Thaw("0.module.1" if nested else "1")] if params["depth"] == "thaws" else []
        return headed(params, *parts, callbacks=thaws)

    result = search(backend, prepared, build, {"depth": hp_choice([1, 2, "thaws"])}, 2)
    assert rows_in(tmp_path / "first") == (2 if nested else 1) * ROWS
    assert rows_in(tmp_path / "second") == 2 * ROWS  # once for all, and in the one thawed epoch
    assert_plain(result, build, prepared)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_bases_that_differ_in_anything_do_not_share(backend, prepared):
    def build(params):
        way, before = params["way"], []
        scale = 2 if way == "a closure" else 1
        last = Apply((lambda x: x + scale) if way == "code" else (lambda x: x * scale))
        part = base(seed=way == "weights", extra=[last])
        part[2].eps = 1.0 if way == "an attribute" else part[2].eps
        part[2].running_var += way == "a buffer"
        part[4] = nn.Sigmoid() if way == "a layer" else part[4]
        if way == "a hook":
            part[1].register_forward_hook(lambda module, args, output: -output)
        if way == "input":
            before = [Frozen(Apply(lambda x: x + 1))]
        return headed(params, *before, Frozen(part))

    ways = ["none", "weights", "a buffer", "an attribute", "a layer", "a hook", "a closure", "code"]
    ways += ["input"]
    result = search(backend, prepared, build, {"way": hp_choice(ways)}, 1)
    assert_plain(result, build, prepared)


def test_precisions_do_not_share(backend, prepared, tmp_path, caplog):
    def build(params):
        return headed(params, Frozen(base(tmp_path / "rows")), precision=params["precision"])

    result = search(backend, prepared, build, {"precision": hp_choice(["bf16", "32"])}, 2)
    assert rows_in(tmp_path / "rows") == 2 * ROWS
    for trial, tolerance in zip(result.trials, (5e-3, 2e-5), strict=True):
        assert_close(trial.torch(), plain.fit(build, trial, prepared), tolerance)
    said_in_replay(result, caplog)


@pytest.mark.parametrize("place", ["inside", "in a Frozen of its own", "outside"])
def test_preprocessing_is_kept_only_within_a_frozen_part(backend, prepared, tmp_path, place):
    def build(params):
        scale, part = Apply(lambda x: (x - torch.arange(4.0)) / 2), base(tmp_path / "rows")
        if place == "inside":
            return headed(params, Frozen(nn.Sequential(scale, part)))
        return headed(params, scale if place == "outside" else Frozen(scale), Frozen(part))

    result = search(backend, prepared, build, {"lr": hp_choice([0.05, 0.01])})
    assert (rows_in(tmp_path / "rows") == ROWS) == (place != "outside")
    assert_plain(result, build, prepared)


def written(change):
    return Apply(lambda x: (change(x), x)[1])


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += len(x)
        return x


class Tap(nn.Module):
    """It reads a layer within the base through a hook."""

    def __init__(self):
        super().__init__()
        self.part, taken = Frozen(base()), {}
        self.part.module[1].register_forward_hook(lambda m, a, output: taken.update(early=output))
        self.early = lambda: taken["early"]

    def forward(self, x):
        return self.part(x) + self.early()


class Scheduled(nn.Module):
    def __init__(self):
        super().__init__()
        self.part, self.steps = Frozen(base()), 0

    def forward(self, x):
        self.steps += self.training
        self.part.module[2].eps = 1 + self.steps / 5
        return self.part(x)


class Varying(nn.Module):
    def __init__(self):
        super().__init__()
        self.part = Frozen(Several(None))

    def forward(self, x):
        return self.part(x, scale=x.mean().item())["pair"][0]


def before(layer):
    return lambda: [layer(), Frozen(base())]


def within(function):
    return lambda: [Frozen(base(extra=[Apply(function)]))]


UNKNOWN, MIXES = "can go inside the Frozen", "on the other rows"
NEVER_KEPT = {
    "dropout before it": (before(nn.Dropout), UNKNOWN),
    "a layer that trains before it": (before(lambda: nn.BatchNorm1d(4)), UNKNOWN),
    "the batch's mean": (before(lambda: Apply(lambda x: x - x.mean(0))), UNKNOWN),
    "an argument that varies": (lambda: [Varying()], "from batch to batch"),
    "a write": (before(lambda: written(lambda x: x[:, 0].zero_())), UNKNOWN),
    "a write through data": (before(lambda: written(lambda x: x.data.mul_(2))), UNKNOWN),
    "a write through NumPy": (before(lambda: written(lambda x: x.numpy().sort())), UNKNOWN),
    "its own dropout": (within(functional.dropout), "draws random"),
    "Python's generator": (within(lambda x: x + random.random()), "draws random"),
    "mixed rows": (within(lambda x: x - x.mean(0)), MIXES),
    "a row's place": (within(lambda x: x + torch.arange(len(x))[:, None] / 9), MIXES),
    "a counter": (lambda: [Frozen(base(extra=[Counter()]))], "changes its state"),
    "a hook that takes an output": (lambda: [Tap()], "changes its state"),
    "a setting at each step": (lambda: [Scheduled()], "changes during an epoch"),
    "a write to its input": (
        lambda: [Frozen(nn.Sequential(nn.ReLU(inplace=True), base()))],
        "writes to its input",
    ),
    "a cheap part": (lambda: [Frozen(base()[:2])], "cost more to keep"),
}


@pytest.mark.parametrize("name", NEVER_KEPT)
def test_what_varies_is_never_kept(backend, prepared, caplog, name):
    parts, why = NEVER_KEPT[name]

    def build(params):
        return headed(params, *parts())

    result = search(backend, prepared, build)
    assert_plain(result, build, prepared)
    said = [line for line in said_in_replay(result, caplog).splitlines() if "training" in line]
    assert why in said[-1]


def test_validation_shares_though_training_augments(backend, prepared, tmp_path):
    def build(params):
        part = Frozen(base(tmp_path / "rows"))
        return headed(params, part, augment_fn=lambda x, y: (x + torch.randn_like(x), y))

    result = search(backend, prepared, build, {"lr": hp_choice([0.05, 0.01])}, 3)
    assert rows_in(tmp_path / "rows") == 150 * 6 + 50
    for trial in result.trials:
        assert_same_weights(trial.torch(), plain.fit(build, trial, prepared))


class Several(nn.Module):
    def __init__(self, file):
        super().__init__()
        self.layers = base(file)

    def forward(self, x, *, scale):
        y = self.layers(x) * scale
        return {"pair": (y, y.argmax(1)), "none": None, "half": y.bfloat16()}


class Spoiling(nn.Module):
    def __init__(self, file):
        super().__init__()
        self.part = Frozen(Several(file))

    def forward(self, x):
        found = self.part(x, scale=2)
        assert found["none"] is None
        return found["pair"][0].mul_(0.5) + found["pair"][1][:, None] / 999 + found["half"] * 0


def test_nested_outputs_are_kept_and_a_later_write_does_not_spoil_them(backend, prepared, tmp_path):
    def build(params):
        return headed(params, Spoiling(tmp_path / "rows"))

    result = search(backend, prepared, build, epochs=3)
    assert rows_in(tmp_path / "rows") == ROWS
    assert_plain(result, build, prepared)


class Encoder(nn.Module):
    def __init__(self, file, pooling):
        super().__init__()
        self.words, self.pooling = nn.Embedding(5, 4), pooling
        self.layers = base(file)

    def forward(self, ids):
        mask = (ids > 0)[..., None] | (self.pooling == "over the padding too")
        return self.layers((self.words(ids) * mask).sum(1) / mask.sum(1))


def texts():
    rng = np.random.default_rng(0)
    text = ["".join(rng.choice(list("1234"), size)) for size in np.sort(rng.integers(1, 9, ROWS))]
    return pd.DataFrame({"text": text, "label": [each.count("1") % 2 for each in text]})


def padded(text, labels, way):
    order = np.argsort([*map(len, text)], stable=True) if way == "sorted" else np.arange(len(text))
    rows = [torch.tensor([*map(int, text[n])]) for n in order]
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    if way == "masked at random" and torch.is_grad_enabled():
        ids = torch.where((torch.rand(ids.shape) < 0.3) & (ids > 0), 1, ids)
    return ids, torch.as_tensor(labels)[order].float()[:, None]


@pytest.mark.parametrize("way", ["pooled", "over the padding too", "sorted", "masked at random"])
def test_under_a_collate_fn_that_pads(backend, store, tmp_path, way):
    def build(params):
        torch.manual_seed(0)
        part = Frozen(Encoder(tmp_path / "rows", way))
        return headed(params, part, collate_fn=lambda c: padded(c["text"], c["label"], way))

    space = {"lr": hp_choice([0.05, 0.01])}
    backend.prepare_data(store, texts(), 0.25)
    ranking = {"evaluation_metric": "accuracy"}  # comparing losses would run a batch of its own
    result = search(backend, store, build, space, feature_columns=["text"], **ranking)
    assert (rows_in(tmp_path / "rows") <= ROWS) == (way == "pooled")
    options = {"to_tensors": lambda rows: padded([*rows["text"]], [*rows["label"]], way)}
    assert_plain(result, build, store, **options)


class Classifier(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = Frozen(encoder)

    def forward(self, pair):
        found = self.encoder(input_ids=pair[0], attention_mask=pair[1])
        return found.last_hidden_state[:, 0] + found.pooler_output


@pytest.mark.slow
@pytest.mark.parametrize(("length", "said"), [(9, "runs once for each row"), (0, "their padding")])
def test_a_transformers_outputs_for_each_token(backend, store, tmp_path, caplog, length, said):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=5, intermediate_size=8, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path / "base")

    def tensors(columns):
        ids, labels = padded([*columns["text"]], [*columns["label"]], "pooled")
        ids = functional.pad(ids, (0, max(0, length - ids.shape[1])))
        return (ids, (ids > 0).long()), labels

    def build(params):
        from transformers import AutoModel

        encoder = AutoModel.from_pretrained(tmp_path / "base")
        return headed({"lr": 0.001}, Classifier(encoder), collate_fn=tensors)

    backend.prepare_data(store, texts(), 0.25)
    result = search(backend, store, build, feature_columns=["text"])
    assert_plain(result, build, store, to_tensors=tensors)
    assert said in said_in_replay(result, caplog).splitlines()[-1]


# Faults, clones and teams


def test_a_kill_and_a_resume_give_the_same_bits(backend, prepared, tmp_path):
    def strike(model, epoch, logs):
        if epoch == 1 and (tmp_path / "armed").exists():
            (tmp_path / "armed").unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    def build(params):
        parts = Frozen(base()), Frozen(base(None, 2, WIDTH))
        return headed(params, *parts, callbacks=[Thaw("1")], on_epoch_end=strike)

    options = {"verbose": 0, **FIXED}
    calm = GridSearch(backend, prepared, build, {}, 3, name="calm", **options)
    (tmp_path / "armed").touch()
    GridSearch(backend, prepared, build, {}, 2, name="hit", **options).fit_on_prepared_data()
    assert not (tmp_path / "armed").exists()
    live = GridSearch(backend, prepared, build, {}, 2, name="hit", **options).start()
    live.result()
    live.extend(0, 1)
    assert_same_weights(live.result().torch(), calm.fit_on_prepared_data().torch())


def test_a_clone_takes_a_base_that_its_own_build_lacks(backend, prepared, caplog):
    def build(params, trial_id):
        return headed(params, Frozen(base(seed=trial_id)))

    live = GridSearch(backend, prepared, build, {"lr": hp_choice([0.05])}, 1, verbose=0).start()
    live.result()
    clone = live.clone(0, {"lr": 0.0}, epochs=1)
    result = live.result()
    assert_same_weights(result.trials[clone].torch(), result.trials[0].torch())
    assert result.trials[clone].score == result.trials[0].score
    assert "runs for every batch" not in said_in_replay(result, caplog, clone)


def test_a_data_parallel_trial_shares_too(backend, store, tmp_path):
    def build(params):
        part = Frozen(base(tmp_path / "rows" if params["cache"] else None))
        return headed(params, part, data_parallel=DataParallel("average"))

    results = [
        search(backend, store, build, {"cache": cache}, data=make_table())
        for cache in (True, False)
    ]
    assert rows_in(tmp_path / "rows") <= ROWS
    assert_close(results[0].torch(), results[1].torch())
    assert torch.equal(results[0].torch()[0].module[2].running_mean, base()[2].running_mean)


def test_a_callbacks_copy_of_the_base_does_not_travel(backend, prepared):
    class FirstEpoch(Callback):
        def on_epoch_end(self, epoch, logs):
            if epoch == 0:
                self.kept = {name: each.clone() for name, each in self.model.state_dict().items()}

        def on_train_end(self, logs):
            self.model.load_state_dict(self.kept)

    def build(params):
        return headed(params, Frozen(base()), callbacks=[FirstEpoch()])

    first, later = (
        search(backend, prepared, build, epochs=n, name=f"s{n}", **FIXED) for n in (1, 2)
    )

    assert_same_weights(later.torch(), first.torch())
    sidecars = list(Path(prepared.runs_path, "s2").rglob("*.sidecar"))
    assert max(file.stat().st_size for file in sidecars) < WIDTH**2


def test_it_says_when_a_part_is_reached_only_through_a_method(backend, prepared, capsys):
    class Encoding(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = Frozen(base())

        def forward(self, x):
            return self.base.module(x)

    search(backend, prepared, lambda params: headed(params, Encoding()), epochs=1, verbose=1)

    assert capsys.readouterr().out.count('Frozen "0.base" was never called itself') == 1
