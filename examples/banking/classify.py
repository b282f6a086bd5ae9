"""What does a bank's customer want? A search over a `Trainer` script's LoRA rank and rate.

    pip install ".[torch]" transformers datasets accelerate peft
    python examples/banking/classify.py banking_data

The folder has train.csv and test.csv of BANKING77 (Casanueva et al., 2020; CC BY 4.0), from the
repository PolyAI-LDN/task-specific-datasets. The encoder, 90 MB, comes from Hugging Face.
"""

import argparse
from pathlib import Path

import pandas as pd
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
)

from cerebro.backend import LocalBackend
from cerebro.tune import GridSearch, hp_choice

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--intents", type=int, default=77, help="fewer make a quicker run")
parser.add_argument("--ranks", type=int, nargs="+", default=[4, 16])
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(ENCODER)
tables = {split: pd.read_csv(arguments.folder / f"{split}.csv") for split in ("train", "test")}
intents = list(tables["train"]["category"].unique()[: arguments.intents])


def tokenize(table):
    table = table[table["category"].isin(intents)]
    labels = [intents.index(name) for name in table["category"]]
    return Dataset.from_dict({**tokenizer(list(table["text"]), truncation=True), "label": labels})


rows = tokenize(tables["train"]).train_test_split(0.1, seed=0)


def compute_metrics(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def build(params):
    encoder = AutoModelForSequenceClassification.from_pretrained(
        ENCODER, id2label=dict(enumerate(intents))
    )
    return Trainer(
        model=get_peft_model(encoder, LoraConfig(task_type="SEQ_CLS", r=params["rank"])),
        args=TrainingArguments(
            learning_rate=params["lr"], num_train_epochs=1, per_device_train_batch_size=16
        ),
        train_dataset=rows["train"],
        eval_dataset=rows["test"],
        processing_class=tokenizer,
        compute_metrics=compute_metrics,
    )


space = {"rank": hp_choice(arguments.ranks), "lr": hp_choice([3e-3, 1e-2])}
result = GridSearch(LocalBackend(2), "experiments", build, space, 1, "accuracy").fit()
result.save_pretrained("intent-adapter")

test = tokenize(tables["test"])
accuracy = result.evaluate(test).set_index("metric")["value"]["accuracy"]
print(f"Winner: {result.best_params}")
print(f"Accuracy on {len(test):,} test queries: {accuracy:.1%}")
