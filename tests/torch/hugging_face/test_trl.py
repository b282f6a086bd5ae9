"""A builder returns one of TRL's trainers, or a `Seq2SeqTrainer`."""

import datasets
import peft
import pytest
import torch
import transformers
import trl

from cerebro.tune import Scorer, hp_choice
from tests.torch.hugging_face.trainers import (
    WORDS,
    assert_as_trained,
    make_arguments,
    make_gpt,
    make_texts,
    make_tokenizer,
    search,
)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def make_rows(kind, rows, seed):
    first, second, third = (make_texts(rows, 3 * seed + n) for n in range(3))
    if kind == "chat":
        roles = "user", "assistant"
        chats = [zip(roles, pair, strict=True) for pair in zip(first, second, strict=True)]
        columns = {"messages": [[{"role": r, "content": c} for r, c in chat] for chat in chats]}
    elif kind == "completion":
        columns = {"prompt": first, "completion": [f" {text} " for text in second]}
    else:
        chosen, rejected = ([f" {text} " for text in texts] for texts in (second, third))
        columns = {"prompt": first, "chosen": chosen, "rejected": rejected}
    return datasets.Dataset.from_dict(columns | {"id": list(range(rows))})


def make_trainer(params):
    kind, options = params["kind"], params["options"] | {"gradient_accumulation_steps": 2}
    model, parts = make_gpt(), {"processing_class": make_tokenizer()}
    parts |= {"train_dataset": make_rows(kind, 27, 0), "eval_dataset": make_rows(kind, 11, 1)}
    if kind == "preference":
        arguments = make_arguments(trl.DPOConfig, **options)
        return trl.DPOTrainer(model, make_gpt(), arguments, **parts)
    lora = peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM", fan_in_fan_out=True)
    return trl.SFTTrainer(
        model, make_arguments(trl.SFTConfig, **options), peft_config=lora, **parts
    )


@pytest.mark.parametrize(
    ("kind", "options", "is_table", "metric"),
    [
        ("completion", {}, False, "mean_token_accuracy"),
        ("completion", {"max_length": 7}, True, "mean_token_accuracy"),  # which drops some rows
        ("chat", {"max_length": 24, "packing": True, "eval_packing": False}, False, "entropy"),
        ("chat", {}, True, "loss"),
        ("preference", {}, False, "rewards/accuracies"),
        ("preference", {}, True, "rewards/margins"),
    ],
)
def test_a_trial_ends_as_train_does_and_logs_trls_metrics(
    backend, store, kind, options, is_table, metric
):
    data = [make_rows(kind, 27, 0), make_rows(kind, 11, 1)] if is_table else []
    space, mode = {"kind": kind, "options": options}, "min" if metric == "entropy" else None
    result = search(
        backend, store, make_trainer, space, 2, data, evaluation_metric=metric, mode=mode
    )
    trainer = assert_as_trained(result.best_trial, make_trainer, 1e-4)
    trainer.args.per_device_eval_batch_size = 11  # since it takes the mean of its batches' means
    expected, history = trainer.evaluate(), result.best_trial.history
    assert result.best_score == pytest.approx(expected[f"eval_{metric}"], abs=1e-4)
    assert history["val_loss"][-1] == pytest.approx(expected["eval_loss"], rel=1e-4)
    assert len(history["train_mean_token_accuracy"]) == 2
    values = result.evaluate(make_rows(kind, 11, 1)).set_index("metric")["value"]
    assert values["loss"] == pytest.approx(expected["eval_loss"], rel=1e-4)


def test_a_scorer_gets_completions_without_the_end_that_trl_adds(backend, store):
    rows = make_rows("completion", 11, 1)

    def recite(model, batch):
        return [rows[number]["completion"] for number in batch["id"]]

    scorer = Scorer(lambda labels, texts: (labels == texts).mean(), "max", predict=recite)
    space = {"kind": "completion", "options": {}}
    assert search(backend, store, make_trainer, space, 1, evaluation_metric=scorer).best_score == 1


def make_translator(params):
    def make_pairs(rows, seed):
        ids = [tokenizer(make_texts(rows, seed + n))["input_ids"] for n in (0, 1)]
        return datasets.Dataset.from_dict({"input_ids": ids[0], "labels": ids[1]})

    def count_tokens(prediction):
        return {"tokens": int(prediction.predictions.clip(0).sum())}

    torch.manual_seed(0)
    tokenizer, sizes = make_tokenizer(), {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(WORDS), num_layers=1, **sizes)
    config.decoder_start_token_id = 0
    model = transformers.T5ForConditionalGeneration(config)
    options = {"predict_with_generate": True, "generation_max_length": 4}
    return transformers.Seq2SeqTrainer(
        model,
        make_arguments(transformers.Seq2SeqTrainingArguments, **options),
        transformers.DataCollatorForSeq2Seq(tokenizer, model),
        *(make_pairs(18, 0), make_pairs(7, 2), tokenizer),
        compute_metrics=count_tokens,
    )


def test_a_seq2seq_trainer_is_judged_by_what_it_generates(backend, store):
    trial = search(
        backend, store, make_translator, evaluation_metric="tokens", mode="max"
    ).best_trial
    assert (
        trial.score == assert_as_trained(trial, make_translator, 1e-4).evaluate()["eval_tokens"] > 0
    )


def test_trials_with_other_preferences_to_validate_on_are_not_ranked_together(backend, store):
    def build(params):
        rows = make_rows("preference", 4, 0), make_rows("preference", 4, params["rows"])
        arguments = make_arguments(trl.DPOConfig, per_device_eval_batch_size=params["size"])
        parts = {"train_dataset": rows[0], "eval_dataset": rows[1]}
        return trl.DPOTrainer(
            make_gpt(), make_gpt(), arguments, processing_class=make_tokenizer(), **parts
        )

    result = search(
        backend, store, build, {"rows": hp_choice([1, 2]), "size": hp_choice([1, 3])}, 1
    )
    assert sorted(trial.params["rows"] for trial in result.best_trials.values()) == [1, 2]
