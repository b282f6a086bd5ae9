"""Tiny models, data sets and Trainers, and `trainer.train()` as the judge of a search."""

import datasets
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import Trainer, TrainingArguments

from cerebro.tune import GridSearch

torch.set_num_threads(1)

WORDS = ["<pad>", "<eos>", "<mask>", "user", "assistant", *"abcdefghijk"]


def make_tokenizer():
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", mask_token="<mask>"
    )
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
    return tokenizer


def make_texts(rows, seed):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS[5:], rng.integers(2, 9))) for _ in range(rows)]


def make_sentences(rows, seed=0):
    texts = make_texts(rows, seed)
    columns = {"text": texts, "label": [int("a" in text) + ("b" in text) for text in texts]}
    return datasets.Dataset.from_dict(columns | dict(make_tokenizer()(texts)))


def make_bert(kind="SequenceClassification", labels=3):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(WORDS),
        num_hidden_layers=1,
        num_labels=labels,
        initializer_range=0.3,
        **sizes,
    )
    return getattr(transformers, f"BertFor{kind}")(config)


def make_gpt():
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 32, "initializer_range": 0.3}
    config = transformers.GPT2Config(vocab_size=len(WORDS), bos_token_id=1, eos_token_id=1, **sizes)
    return transformers.GPT2LMHeadModel(config)


def make_arguments(kind=TrainingArguments, **given):
    """Adam's epsilon is large, or rounding would decide the steps of weights with no gradient."""
    usual = {
        "num_train_epochs": 2,
        "learning_rate": 0.02,
        "adam_epsilon": 1e-4,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 5,
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
    }
    return kind(**usual | given)


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def classifier(params, kind=Trainer, **parts):
    usual = {
        "model": make_bert(),
        "args": make_arguments(**params),
        "train_dataset": make_sentences(27),
        "eval_dataset": make_sentences(13, seed=1),
        "processing_class": make_tokenizer(),
        "compute_metrics": accuracy,
    }
    return kind(**usual | parts)


def search(backend, store, build, space=None, epochs=2, data=(), **options):
    options = {"shuffle": "never", "verbose": 0, "tensorboard": False} | options
    return GridSearch(backend, store, build, space or {}, epochs, **options).fit(*data)


def assert_as_trained(trial, build, tolerance=2e-5):
    """Holds a trial's weights to those of `train()`, and returns that Trainer."""
    trainer = build(trial.params)
    before = {name: each.clone() for name, each in trainer.model.state_dict().items()}
    trainer.train()
    expected = trainer.model.state_dict()
    assert max((expected[name] - before[name]).abs().max() for name in before) > 0.01
    torch.testing.assert_close(trial.state_dict(), dict(expected), rtol=0, atol=tolerance)
    return trainer
