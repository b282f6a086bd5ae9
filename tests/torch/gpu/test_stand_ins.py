"""What differs on a GPU, with the meta device in its place. Whatever would wait for that raises."""

import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from cerebro.backend import LocalBackend, predictors
from cerebro.errors import ConfigError, SearchFailed
from cerebro.torch import Frozen, tensors
from cerebro.torch.frozen import snapshots
from cerebro.torch.frozen.weights import SharedWeights
from cerebro.torch.hugging_face.pretrained.loading import Bases
from cerebro.torch.memory import freeing_on_overflow
from cerebro.torch.metrics import Metrics
from cerebro.torch.objective import Objective
from cerebro.torch.state import placing
from cerebro.torch.state.generators import Generators
from cerebro.torch.state.optimization import Optimization
from cerebro.torch.state.weights import Weights
from cerebro.torch.stepping.loss_total import LossTotal
from tests.models import search
from tests.tables import layout_of, put_both
from tests.torch.columns.test_features import bound
from tests.torch.plain import make_estimator, stateful

META = torch.device("meta")


@pytest.fixture
def go_to_meta(monkeypatch):
    def go():
        usual = tensors.device
        for name, module in list(sys.modules.items()):
            if name.startswith("cerebro.torch") and vars(module).get("device") is usual:
                monkeypatch.setattr(module, "device", lambda: META)

    return go


def test_a_gpu_that_is_asked_for_and_cannot_be_used_is_an_error(prepared, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "14")
    report = LocalBackend(1).check(prepared, stateful)
    assert "was given gpu:14, but PyTorch" in report.faults[0]
    assert report.workers[0].device is None


class Pair(NamedTuple):
    first: torch.Tensor
    name: str


@dataclass(frozen=True, slots=True)
class Record:
    pair: Pair


def test_every_kind_of_batch_reaches_the_device(go_to_meta):
    go_to_meta()
    wide, packed = torch.ones(2, 1).expand(2, 3), pack_sequence([torch.ones(2), torch.ones(1)])
    given = [Record(Pair(wide, "a")), SimpleNamespace(packed=packed)]
    record, space = tensors.on_device(given)
    assert (record.pair.first.device, record.pair.first.shape) == (META, (2, 3))
    assert (space.packed.data.device, space.packed.batch_sizes.tolist()) == (META, [2, 1])
    assert given[0].pair.first is wide
    assert given[1].packed is packed


def test_a_modules_plain_tensors_move_with_it_and_stay_shared():
    model, mask = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.ones(2)
    model.mask, model[1].tables, model.names = mask, {"a": [mask]}, ["x"]
    placing.move_module(model, META)
    assert model.mask is model[1].tables["a"][0]
    assert (model.mask.device, model[0].weight.device, mask.device.type) == (META, META, "cpu")


def test_a_base_is_uploaded_and_hashed_once_and_a_write_stays_with_its_trial(tmp_path, monkeypatch):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path)
    bases, hashed, digest = Bases(), [], snapshots.digest_weight
    monkeypatch.setattr(snapshots, "digest_weight", lambda a: hashed.append(a) or digest(a))

    def build():
        with bases.in_use():
            model = transformers.BertModel.from_pretrained(tmp_path).requires_grad_(False)
        before = model.pooler.dense.weight.detach()
        placing.upload_frozen(model, torch.device("cpu", 1))  # which `to` copies to
        assert not snapshots.Snapshot(before).shares_memory_with(model.pooler.dense.weight)
        shared = SharedWeights(Weights(SimpleNamespace(model=model, loss=None, optimizer=[])))
        return model, [shared.digest(n) for n in range(len([*model.parameters()]))]

    (first, digests), (second, again) = build(), build()
    assert (len(hashed), again) == (len(digests), digests)
    one, other = first.pooler.dense.weight, second.pooler.dense.weight
    assert snapshots.Snapshot(one).shares_memory_with(other)
    one.zero_()
    assert other.any()


@pytest.mark.parametrize("fused", [False, True])
def test_a_count_of_steps_goes_where_its_optimizer_reads_it(go_to_meta, fused):
    weight = nn.Parameter(torch.ones(2, device=META))
    optimizer = torch.optim.Adam([weight])
    optimizer.param_groups[0]["fused"], optimizer.state[weight]["step"] = fused, torch.tensor(3.0)
    go_to_meta()
    Optimization.place_step_counts(SimpleNamespace(optimizers=[optimizer]))
    assert optimizer.state[weight]["step"].is_meta == fused


def test_a_gpus_generator_outlasts_a_hop_on_a_cpu():
    generators = Generators(Generators.current().states | {"cuda": np.arange(16, dtype="uint8")})
    with generators.in_use():
        torch.rand(1)
    assert generators.states["cuda"].tolist() == list(range(16))


def test_a_frozen_rnn_runs_as_cudnn_needs_for_a_gradient():
    rnn, seen = nn.LSTM(2, 2, num_layers=2, dropout=0.5), []
    rnn.register_forward_pre_hook(lambda own, _: seen.append((own.training, own.dropout)))
    Frozen(rnn).to(META)(torch.ones(3, 1, 2, device=META))
    assert [*seen, (rnn.training, rnn.dropout)] == [(True, 0), (False, 0.5)]


class Refusing(nn.BCELoss):
    def forward(self, outputs, labels):
        assert not torch.is_autocast_enabled("cpu"), "CUDA would raise"
        return super().forward(outputs, labels)


def test_a_loss_of_probabilities_is_computed_outside_autocast(store):
    put_both(store, {"x": [[0.5] * 4, [1.5] * 4], "label": [0, 1]})
    estimator = stateful({}, loss=Refusing(), precision="bf16")
    objective = Objective(estimator, bound(store, estimator, layout_of(store, ("x",))))
    scored = objective(torch.rand(2, 4), torch.tensor([0, 1]), None, True)
    assert (scored.outputs.dtype, scored.loss.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_no_step_on_ragged_labels_waits_for_the_device(store, go_to_meta, accumulate):
    put_both(store, {"x": [[1, 2, 3], [4]], "label": [[0, 1, 2], [1]]})
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 3))
    options = {"loss": nn.CrossEntropyLoss(), "accumulate_grad_batches": accumulate}
    estimator = make_estimator(model, {}, **options)
    signature = bound(store, estimator, layout_of(store, ("x",)))
    go_to_meta()
    estimator.optimizer = torch.optim.SGD(model.to(META).parameters())
    optimization = Optimization(estimator, SimpleNamespace(trained=[*model.parameters()]))
    objective, metrics, total = (
        Objective(estimator, signature),
        Metrics(estimator),
        LossTotal(False),
    )
    given = torch.tensor([[1, 2, 3], [4, 0, 0]]), torch.tensor([[0, 1, 2], [1, -100, -100]])
    for _ in range(2):
        inputs, labels = tensors.on_device(given)
        tensors.note_host_copy(labels, given[1])
        scored = objective(inputs, labels, None, True)
        optimization.learn(scored.loss, scored.count)
        metrics.update(*objective.pair(scored.outputs, labels))
        total.add(scored.loss, scored.divisor, 2)
    assert (int(scored.count), optimization.steps) == (4, 2 // accumulate)
    labels.add_(1)
    assert tensors.get_host_copy(labels) is labels


@pytest.mark.parametrize(
    "text",
    [
        "CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ],
)
def test_each_librarys_words_for_a_full_card_are_known(text):
    with pytest.raises(MemoryError, match=r"memory \(.*\)\. Less"), freeing_on_overflow("Less."):
        raise RuntimeError(text)
    with pytest.raises(RuntimeError, match="illegal"), freeing_on_overflow("Less."):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")


class InFloat8(nn.Module):
    def __init__(self):
        super().__init__()
        values = torch.linspace(-1, 1, 4 * 8192).view(4, -1).to(torch.float8_e4m3fn)
        self.base, self.head = nn.Parameter(values, requires_grad=False), nn.Linear(8192, 1)
        self.register_buffer("scale", torch.ones(1).to(torch.float8_e5m2))

    def forward(self, x):
        return self.head(x @ self.base.float() * self.scale.float() / 100).sigmoid()


def test_float8_weights_hop_and_are_stored(backend, prepared):
    trial = search(backend, prepared, lambda params: make_estimator(InFloat8(), params)).best_trial
    for base in (trial.state_dict()["base"], trial.torch().base):
        assert base.dtype == torch.float8_e4m3fn
        assert torch.equal(base.float(), InFloat8().base.float())


def test_offloaded_weights_are_refused_with_the_cause(backend, prepared):
    def build(params):
        return make_estimator(nn.Sequential(nn.Linear(4, 4, device=META), nn.Linear(4, 1)), params)

    with pytest.raises((ConfigError, SearchFailed), match=r'"0.weight" has no values.*device_map'):
        search(backend, prepared, build)


def test_a_predicting_task_has_its_threads_whatever_its_process_had(monkeypatch):
    monkeypatch.setattr(predictors, "_loaded", {"key": "a model"})
    with predictors.predictor("key", None, {"torch": {}}, 3, 1):
        assert torch.get_num_threads() == 3
    assert torch.get_num_threads() == 1


class OnADecoder(nn.Module):
    def __init__(self, goes_on):
        super().__init__()
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            vocab_size=9, n_embd=64, n_layer=2, n_head=2, n_positions=9
        )
        self.base, self.head = Frozen(transformers.GPT2Model(config)), nn.Linear(64, 1)
        self.goes_on = goes_on

    def forward(self, ids):
        outputs = self.base(ids)
        if self.goes_on:
            outputs = self.base.module(ids[:, :1], past_key_values=outputs.past_key_values)
        return self.head(outputs.last_hidden_state[:, -1]).sigmoid()


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_frozen_decoders_outputs_are_kept_and_its_cache_still_works(
    backend, store, caplog, goes_on
):
    def build(params):
        return make_estimator(OnADecoder(goes_on), params, cache_frozen=bool(params["keeps"]))

    ids = np.random.default_rng(0).integers(0, 9, (80, 4))
    backend.prepare_data(store, pd.DataFrame({"features": list(ids), "label": ids[:, 0] % 2}), 0.25)
    with caplog.at_level("INFO", "cerebro"):
        kept, plain = (
            search(backend, store, build, {"keeps": k}).best_trial for k in (True, False)
        )
    assert 'In training, Frozen "base" runs once for each row' in caplog.text
    assert kept.score == pytest.approx(plain.score, rel=1e-4)
