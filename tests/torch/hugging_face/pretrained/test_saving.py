"""What the store holds of a fine-tuned model, and the folder that `from_pretrained` loads."""

from argparse import Namespace
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model

from cerebro.cli import export
from cerebro.errors import ConfigError
from cerebro.jobs.reports import summarize_search
from cerebro.torch import Callback
from cerebro.torch.internals import forbid_repacking
from cerebro.tune import KFold, hp_choice, load_result
from cerebro.tune.result import get_journal
from tests.models import make_table, search
from tests.torch.hugging_face.pretrained import bases
from tests.torch.plain import stateful

pytestmark = pytest.mark.slow

TEXTS = bases.make_texts()
MOODS = TEXTS.assign(label=["sad", "glad"] * 8)
RATES = {"lr": hp_choice([0.01, 0.02])}
Classifier = transformers.AutoModelForSequenceClassification


def fit(backend, store, build, data=TEXTS, space=None, **options):
    return search(backend, store, build, space, 1, data, feature_columns=["text"], **options)


@torch.no_grad()
def assert_same_outputs(model, other):
    ids = torch.tensor([[2, 3, 4, 5]])
    torch.testing.assert_close(model.eval()(input_ids=ids).logits, other(input_ids=ids).logits)


def sizes(result, store, folder):
    files = Path(store.runs_path, result.name, folder).rglob("*")
    return [file.stat().st_size for file in files if file.is_file()]


def test_adapters_are_stored_beside_one_base_and_saved_with_no_builder(
    backend, store, gpt, tmp_path
):
    result = fit(backend, store, lambda params: bases.language_model(gpt, params), space=RATES)
    assert sum(sizes(result, store, "frozen")) < 1.1 * sum(
        f.stat().st_size for f in Path(gpt).iterdir()
    )
    assert sum(sizes(result, store, "trials/1")) < 120_000  # the tied embeddings have 384,000

    load_result(store, result.name).trials[1].save_pretrained(tmp_path / "one")
    files = {file.name: file.read_bytes() for file in (tmp_path / "one").iterdir()}
    assert len(files["adapter_model.safetensors"]) < 2000
    assert b'"max_new_tokens": 3' in files["generation_config.json"]
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "one")) == bases.WORDS
    for auto in (AutoPeftModelForCausalLM, transformers.AutoModelForCausalLM):
        assert_same_outputs(auto.from_pretrained(tmp_path / "one"), result.trials[1].torch())

    chosen = {"store": store, "name": result.name, "trial": 1, "estimator": None}
    export.main(Namespace(**chosen, output=tmp_path / "other"))
    assert {file.name: file.read_bytes() for file in (tmp_path / "other").iterdir()} == files
    path = summarize_search(*get_journal(result))["model_path"]
    assert_same_outputs(AutoPeftModelForCausalLM.from_pretrained(path), result.torch())
    assert not list(Path(path).parent.glob("model.safetensors"))
    with pytest.raises(ConfigError, match=r"another kind of model's config\.json"):
        result.save_pretrained(gpt)


class Merging(Callback):
    def on_train_end(self, logs):
        self.model.merge_and_unload()


@pytest.mark.parametrize("options", [{"lora": False}, {"callbacks": [Merging()]}])
def test_a_whole_or_merged_model_is_saved_with_its_tied_weights_once(
    backend, store, gpt, tmp_path, options
):
    result = fit(backend, store, lambda params: bases.language_model(gpt, params, **options))
    result.save_pretrained(tmp_path / "best")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "best")
    assert_same_outputs(model, result.torch())
    assert model.generation_config.max_new_tokens == 3
    assert (tmp_path / "best/model.safetensors").stat().st_size < 500_000


def with_head(model):
    return get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=2))


def with_thawed_head(model):
    model = get_peft_model(model, LoraConfig(r=2))
    model.classifier.requires_grad_(True)
    return model


def with_more_words(model):
    model.resize_token_embeddings(bases.WORDS + 2, mean_resizing=False)
    return with_head(model)


def with_changed_word(model):
    model.get_input_embeddings().weight.data[3] = torch.arange(64)
    return with_head(model)


def with_earlier_adapter(model):
    earlier = LoraConfig(r=2, init_lora_weights=False)
    return with_head(get_peft_model(model, earlier).merge_and_unload())


@pytest.mark.parametrize(
    "adapt", [with_head, with_thawed_head, with_more_words, with_changed_word, with_earlier_adapter]
)
def test_an_adapter_has_all_that_its_base_lacks(backend, store, bert, tmp_path, adapt):
    result = fit(backend, store, lambda params: bases.classifier(bert, params, adapt), MOODS)
    result.save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "base_config.json")
    assert config.id2label == {0: "glad", 1: "sad"}
    base = Classifier.from_pretrained(bert, config=config, ignore_mismatched_sizes=True)
    assert_same_outputs(PeftModel.from_pretrained(base, tmp_path), result.torch())
    assert sum(sizes(result, store, "trials")) < 200_000


def test_a_classifier_gets_its_labels_and_the_tokenizer_of_its_name(backend, store, bert, tmp_path):
    def build(params):
        def collate(columns):
            return {"input_ids": torch.full([len(columns["text"]), 3], 2)}, columns["label"]

        return bases.make_estimator(Classifier.from_pretrained(bert), params, collate)

    result = fit(backend, store, build, MOODS)
    result.save_pretrained(tmp_path)
    (best,) = transformers.pipeline("text-classification", str(tmp_path))("w2 w2 w2")
    logits = result.torch()(torch.full([1, 3], 2)).logits
    assert best["label"] == ["glad", "sad"][logits.argmax()]
    assert best["score"] == pytest.approx(logits.softmax(1).max().item())


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_base_is_stored_once_and_does_not_hop(backend, store, bert, tmp_path, bits):
    quantization = bases.quantize(bits)
    build = partial(bases.classifier, bert, adapt=with_head, quantization_config=quantization)
    result = fit(backend, store, build, MOODS, RATES)
    scales = [
        each for name, each in result.state_dict().items() if name.endswith(("absmax", "SCB"))
    ]
    largest = max(scales, key=len).contiguous().view(torch.uint8).numpy().tobytes()
    files = [file for file in Path(store.runs_path).rglob("*") if file.is_file()]
    assert [file.parent.name for file in files if largest in file.read_bytes()] == ["frozen"]
    assert sum(sizes(result, store, "trials/1")) < 200_000
    result.save_pretrained(tmp_path)
    base = Classifier.from_pretrained(bert, quantization_config=quantization)
    forbid_repacking(list(base.modules()))
    assert_same_outputs(PeftModel.from_pretrained(base, tmp_path), result.torch())


def test_folds_and_other_models_are_refused(backend, store, gpt, tmp_path):
    folds = fit(backend, store, lambda p: bases.language_model(gpt, p), validation=KFold(2))
    with pytest.raises(ConfigError, match=r"averages 2 folds.*refit"):
        folds.save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="one of transformers or peft"):
        search(backend, store, stateful, epochs=1, data=make_table()).save_pretrained(tmp_path)
