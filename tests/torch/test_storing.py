"""A PyTorch trial that has trained is stored, and loads as the model that it was."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from cerebro.errors import ConfigError
from cerebro.torch import Callback, Frozen
from cerebro.tune import hp_choice, load_result
from tests.models import features, make_table, search
from tests.torch.plain import make_estimator, predict

pytestmark = pytest.mark.slow

IDS = np.random.default_rng(0).integers(1, 20, (48, 4))
TOKENS = pd.DataFrame({"features": list(IDS), "label": IDS[:, 0] % 2})


def as_they_are(columns):
    return columns["features"], columns["label"]


def half_base(params):
    model = nn.Sequential(Frozen(nn.EmbeddingBag(20, 16).bfloat16()), nn.Linear(16, 2))
    return make_estimator(model, params, loss=nn.CrossEntropyLoss(), precision="bf16")


def test_a_bfloat16_base_under_a_float32_head_predicts_and_is_exported(backend, store, tmp_path):
    result = search(backend, store, half_base, epochs=1, data=TOKENS)
    with torch.autocast("cpu", torch.bfloat16):
        expected = result.torch()(torch.tensor(IDS)).float().detach()
    np.testing.assert_allclose(np.stack(result.transform(TOKENS)["label__output"]), expected)
    result.export(tmp_path / "best.pt2")
    served = torch.export.load(tmp_path / "best.pt2").module()(features=torch.tensor(IDS))
    np.testing.assert_allclose(served["label__output"], expected)


class Scaled(nn.Linear):
    """Its `factor` stands for another device's kernels, or for another model."""

    def __init__(self, factor, dtype):
        super().__init__(4, 1)
        self.factor, self.dtype = factor, dtype

    def forward(self, x):
        return super().forward(x).to(self.dtype).float() * self.factor


def scaled(factor, dtype):
    loss = nn.BCEWithLogitsLoss()
    return lambda params: make_estimator(Scaled(factor, dtype), params, loss=loss)


@pytest.mark.parametrize(
    ("dtype", "right", "wrong"),
    [(torch.float32, 1.001, 1.02), (torch.bfloat16, 1.02, 1.1), (torch.float16, 1.02, 1.1)],
)
def test_a_load_allows_for_the_rounding_of_its_types(backend, prepared, dtype, right, wrong):
    search(backend, prepared, scaled(1, dtype), epochs=1, name="s")
    assert load_result(prepared, "s", scaled(right, dtype)).torch().factor == right
    with pytest.raises(ConfigError, match="does not give the outputs"):
        load_result(prepared, "s", scaled(wrong, dtype)).torch()


def translator(params):
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": params.get("width", 8), "d_kv": 4, "d_ff": 8, "num_heads": 1}
    config = T5Config(vocab_size=20, num_layers=1, decoder_start_token_id=0, **sizes)
    model = T5ForConditionalGeneration(config)

    def collate(columns):
        labels = nn.utils.rnn.pad_sequence(columns["label"], True, -100).long()
        return {"input_ids": columns["features"], "labels": labels}, labels

    def step(model, inputs, labels):
        return model(**inputs).loss

    return make_estimator(model, params, loss=None, metrics=None, step_fn=step, collate_fn=collate)


def test_a_model_whose_inputs_come_from_its_labels_is_stored_and_checked(backend, store):
    table = TOKENS.assign(label=[row[: 2 + n % 3] for n, row in enumerate(IDS)])
    result = search(backend, store, translator, epochs=1, data=table, name="s")
    torch.testing.assert_close(result.torch().state_dict(), result.replay(0).state_dict())

    def another(params):
        estimator = translator(params)
        estimator.model.lm_head.register_forward_hook(lambda _, __, logits: -logits)
        return estimator

    with pytest.raises(ConfigError, match="does not give the outputs"):
        load_result(store, "s", another).torch()


class OnHiddenStates(nn.Module):
    def __init__(self):
        from transformers import BertConfig, BertModel

        super().__init__()
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        self.base = BertModel(BertConfig(vocab_size=20, num_hidden_layers=2, **sizes))
        self.head = nn.Linear(8, 2)

    def forward(self, ids):
        return self.head(self.base(ids, output_hidden_states=True).hidden_states[-2][:, 0])


def on_hidden_states(params):
    loss = nn.CrossEntropyLoss()
    return make_estimator(OnHiddenStates(), params, loss=loss, collate_fn=as_they_are)


def test_a_model_that_uses_hidden_states_hops_and_loads(backend, store):
    result = search(backend, store, on_hidden_states, data=TOKENS)
    predicted = np.stack(result.transform(TOKENS)["label__output"])
    np.testing.assert_allclose(predicted, predict(result.replay(0), IDS), atol=1e-6)


class Ending(Callback):
    def __init__(self, how):
        self.how = how

    def on_train_end(self, logs):
        if self.how == "new head":
            self.model.base_model.model[2] = nn.Linear(8, 1)
        elif self.how:
            getattr(self.model, self.how)()


def adapted(params):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    base = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1), nn.Sigmoid())
    model = get_peft_model(base, LoraConfig(target_modules=["0", "2"], r=2))
    return make_estimator(model, {"lr": 0.1}, callbacks=[Ending(params["how"])])


def test_whatever_on_train_end_does_the_trained_model_is_kept(backend, prepared, caplog):
    ways = [None, "merge_adapter", "merge_and_unload", "half", "new head"]
    result = search(backend, prepared, adapted, {"how": hp_choice(ways)}, 1)
    rows = features(make_table(9))
    for trial in result.trials[:4]:
        last_epoch = trial.history["val_loss"][-1]
        assert (trial.status, trial.score) == ("completed", pytest.approx(last_epoch, rel=1e-5))
        assert np.ptp(predict(trial.torch(), rows)) > 0.3
    assert result.trials[4].score != result.trials[4].history["val_loss"][-1]
    for trial in (*result.trials[1:3], result.trials[4]):
        replayed = result.replay(trial.id)
        np.testing.assert_array_equal(predict(trial.torch(), rows), predict(replayed, rows))
    assert not any("lora" in name for name in result.trials[2].torch().state_dict())
    assert "stored as it was before on_train_end" in caplog.text


class Awkward(nn.Linear):
    """It learns a shift from its first training batch, and its `state_dict` fails."""

    def __init__(self):
        super().__init__(4, 1)
        self.has_shift = False

    def forward(self, x):
        if self.training and not self.has_shift:
            self.shift, self.has_shift = x.mean(0), True
        return super().forward(x - self.shift if self.has_shift else x).sigmoid()

    def get_extra_state(self):
        raise RuntimeError("no state_dict today")


def test_a_model_loads_without_its_file_and_with_the_tensors_that_it_set(backend, prepared):
    result = search(backend, prepared, lambda params: make_estimator(Awkward(), params), epochs=1)
    rows = features(make_table(9))
    np.testing.assert_array_equal(predict(result.torch(), rows), predict(result.replay(0), rows))
    with pytest.raises(ConfigError, match="no state_dict today"):
        result.state_dict()
