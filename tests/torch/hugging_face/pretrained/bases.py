"""Tiny pretrained models in folders, with a tokenizer, and builders that fine-tune them."""

import numpy as np
import pandas as pd
import torch
import transformers
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers

from cerebro.torch import Estimator

WORDS = 6000


def save_tokenizer(folder):
    words = {"[PAD]": 0, "[UNK]": 1} | {f"w{n}": n for n in range(2, WORDS)}
    tokenizer = Tokenizer(models.WordLevel(words, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]")
    fast.save_pretrained(folder)


def save_gpt(folder):
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32, "vocab_size": WORDS}
    config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1, pad_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    save_tokenizer(folder)
    return str(folder)


def save_bert(folder):
    """It has no pooler, so a classifier draws one at random."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 1024, "max_position_embeddings": 32}
    config = transformers.BertConfig(
        vocab_size=WORDS, num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    transformers.BertModel(config, add_pooling_layer=False).save_pretrained(folder)
    save_tokenizer(folder)
    return str(folder)


def quantize(bits):
    new = ["bert.pooler.dense", "classifier"]
    return {
        "quant_method": "bitsandbytes",
        f"load_in_{bits}bit": True,
        "llm_int8_skip_modules": new,
    }


def make_texts(rows=16, seed=0):
    rng = np.random.default_rng(seed)
    texts = [" ".join(f"w{n}" for n in rng.integers(2, 9, rng.integers(3, 9))) for _ in range(rows)]
    return pd.DataFrame({"text": texts, "label": [text[:2] for text in texts]})


def make_estimator(model, params, collate_fn, **options):
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, params.get("lr", 0.01))
    options = {"loss": "model", "batch_size": 4, "feature_columns": ["text"], **options}
    return Estimator(model=model, optimizer=optimizer, collate_fn=collate_fn, **options)


def language_model(base, params, lora=True, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.generation_config.max_new_tokens = 3
    if lora:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True))

    def collate(columns):
        batch = tokenizer(columns["text"], padding=True, return_tensors="pt")
        return dict(batch), batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)

    return make_estimator(model, params, collate, label_columns=[], **options)


def classifier(base, params, adapt, **loading):
    """`adapt` gets the pretrained model, and returns the one to train."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    auto = transformers.AutoModelForSequenceClassification
    model = adapt(auto.from_pretrained(base, num_labels=2, **loading))

    def collate(columns):
        return dict(tokenizer(columns["text"], padding=True, return_tensors="pt")), columns["label"]

    return make_estimator(model, params, collate, loss=torch.nn.CrossEntropyLoss())
