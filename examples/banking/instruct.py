"""Instruction tuning with TRL's `SFTTrainer`, where trials are ranked by the text that they write.

    pip install ".[torch]" trl peft
    python examples/banking/instruct.py banking_data

A language model learns to answer a customer's query with the name of its intent. classify.py says
where the data comes from. The model, 350 MB, comes from Hugging Face.
"""

import argparse
from pathlib import Path

import pandas as pd
import torch
from datasets import Dataset
from peft import LoraConfig
from sklearn.metrics import accuracy_score
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

from cerebro.backend import LocalBackend
from cerebro.tune import GridSearch, Scorer, hp_choice

DECODER = "distilbert/distilgpt2"

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--intents", type=int, default=8, help="of 77; few, to suit a CPU")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(DECODER, pad_token="<|endoftext|>")
tables = {split: pd.read_csv(arguments.folder / f"{split}.csv") for split in ("train", "test")}
intents = tables["train"]["category"].unique()[: arguments.intents]


def write_prompts(table):
    table = table[table["category"].isin(intents)]
    prompts = "Query: " + table["text"] + "\nIntent:"
    completions = " " + table["category"].str.replace("_", " ")
    return Dataset.from_dict({"prompt": list(prompts), "completion": list(completions)})


train, test = write_prompts(tables["train"]), write_prompts(tables["test"])


def build(params):
    return SFTTrainer(
        model=DECODER,
        args=SFTConfig(
            learning_rate=params["lr"],
            num_train_epochs=1,
            bf16=torch.cuda.is_available(),
            gradient_checkpointing=False,
        ),
        train_dataset=train.take(8),  # it insists on some; the search gives it the whole table
        processing_class=tokenizer,
        peft_config=LoraConfig(task_type="CAUSAL_LM", lora_alpha=32, fan_in_fan_out=True),
    )


def complete(model, rows):
    batch = tokenizer(rows["prompt"], padding=True, padding_side="left", return_tensors="pt")
    tokens = model.generate(
        **batch.to(model.device), max_new_tokens=10, pad_token_id=tokenizer.pad_token_id
    )
    return tokenizer.batch_decode(
        tokens[:, batch["input_ids"].shape[1] :], skip_special_tokens=True
    )


search = GridSearch(
    LocalBackend(2),
    "experiments",
    build,
    {"lr": hp_choice([3e-4, 3e-3])},
    num_epochs=1,
    evaluation_metric=Scorer(accuracy_score, "max", "exact_match", predict=complete),
    validation=0.1,
    label_columns=["completion"],
)
result = search.fit(train)
result.save_pretrained("answer-adapter")

exact = result.evaluate(test).set_index("metric")["value"]["exact_match"]
print(f"Winner: {result.best_params}")
print(f"Exact answers to {len(test):,} test queries: {exact:.1%}")
