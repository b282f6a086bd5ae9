"""The PyTorch examples, as a user runs them. They download their models from Hugging Face."""

import peft
import pytest
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download

from cerebro.tune import load_result
from tests.integration.test_examples import EXAMPLES, percentages, run

pytestmark = pytest.mark.slow


def result_in(folder):
    store = folder / "experiments"
    return load_result(store, next(store.glob("runs/grid-*")).name)


def changed(state, repository, prefix):
    """For each pretrained tensor under `prefix`, whether the model has no tensor that equals it."""
    pretrained = safetensors.torch.load_file(hf_hub_download(repository, "model.safetensors"))
    found = {
        name: not any(torch.equal(tensor, own) for own in state.values())
        for name, tensor in pretrained.items()
        if name.startswith(prefix) and tensor.is_floating_point()
    }
    assert found
    return found


def test_lora_tells_spam_and_leaves_the_encoder_as_it_was(real_data, tmp_path):
    file = real_data / "sms_spam/SMSSpamCollection"
    output = run(["python", EXAMPLES / "spam/with_lora.py", file, "--rates", "3e-3"], tmp_path)
    assert percentages(output, "Accuracy on 1,128 held-out")[0] > 97.5  # always "ham" gets 87.4
    for trial in result_in(tmp_path).trials:
        state = trial.state_dict()
        adapters = [tensor for name, tensor in state.items() if "lora_B" in name]  # zeros at first
        assert [(a.shape[1], a.any()) for a in adapters] == [(trial.params["rank"], True)] * 4
        layers = ("encoder.layer.0.", "encoder.layer.1.")
        assert not any(changed(state, "sentence-transformers/all-MiniLM-L6-v2", layers).values())


def test_a_resnet_gains_from_thawing_its_last_block_and_no_other_changes(tmp_path):
    output = run(["python", EXAMPLES / "resnet.py"], tmp_path)
    frozen, thawed = percentages(output, "Validation accuracy")
    assert thawed > frozen + 2
    assert percentages(output, "Accuracy on 360 held-out")[0] > 92
    tensors = changed(result_in(tmp_path).state_dict(), "timm/resnet18.a1_in1k", ("conv", "layer"))
    assert tensors == {
        name: name.startswith("layer4") and "running" not in name for name in tensors
    }


def test_a_trainer_tells_intents_and_its_adapter_names_them(real_data, tmp_path):
    options = "--intents", "4", "--ranks", "4"
    script, folder = EXAMPLES / "banking/classify.py", real_data / "banking77"
    output = run(["python", script, folder, *options], tmp_path)
    assert percentages(output, "Accuracy on 160 test")[0] > 80  # a guess gets 25
    assert peft.PeftConfig.from_pretrained(tmp_path / "intent-adapter").r == 4


def test_a_language_model_learns_to_answer_and_its_base_is_stored_once(real_data, tmp_path):
    script, folder = EXAMPLES / "banking/instruct.py", real_data / "banking77"
    output = run(["python", script, folder, "--intents", "2"], tmp_path)
    assert percentages(output, "Exact answers to 80 test")[0] > 50  # untrained, it gets none
    stored = sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())
    assert stored < 350e6  # distilgpt2's weights are 328 MB
