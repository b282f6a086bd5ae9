"""Recording the learning curves of real searches, as tables for the quality benchmark.

The tables in `curves` are of scikit-learn's digits (Alpaydin and Kaynak, 1998), the red wines of
Cortez et al. (2009), and ten intents of BANKING77 (Casanueva et al., 2020).
"""

import argparse
import math
import tempfile

import numpy as np
import pandas as pd
import torch
from torch import nn

from benchmarks.quality.tables import EPOCHS, RANGES, RECORDED, make_space
from cerebro.backend import LocalBackend
from cerebro.torch import Estimator
from cerebro.tune import RandomSearch

BASE, INTENTS, TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 10, 16


def build_network(params, summary):
    width, classes = 2 ** params["log2_width"], len(summary.labels.classes)
    model = nn.Sequential(
        *(nn.Linear(summary.features.shape[0], width), nn.ReLU(), nn.Dropout(params["dropout"])),
        *(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, classes)),
    )
    settings = {name: params[name] for name in ("momentum", "weight_decay")}
    optimizer = torch.optim.SGD(model.parameters(), params["learning_rate"], **settings)
    options = {"batch_size": 64, "standardize": ["features"]}
    return Estimator(model=model, optimizer=optimizer, loss=nn.CrossEntropyLoss(), **options)


def build_lora(params):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSequenceClassification

    rank = 2 ** params["log2_rank"]
    base = AutoModelForSequenceClassification.from_pretrained(
        BASE, num_labels=INTENTS, num_hidden_layers=2
    )
    config = LoraConfig(task_type="SEQ_CLS", r=rank, lora_alpha=rank * params["scale"])
    model, groups = get_peft_model(base, config), []
    for is_head, rate in enumerate((params["learning_rate"], params["head_learning_rate"])):
        named = (p for name, p in model.named_parameters() if ("classifier" in name) == is_head)
        groups.append({"params": [each for each in named if each.requires_grad], "lr": rate})
    optimizer = torch.optim.AdamW(groups)
    return Estimator(model=model, optimizer=optimizer, loss=nn.CrossEntropyLoss(), batch_size=16)


def read_digits(path):
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    return pd.DataFrame({"features": list(x), "label": y})


def read_wine(path):
    table = pd.read_csv(path, sep=None, engine="python")
    features, grades = table.iloc[:, :-1].to_numpy(), table.iloc[:, -1].clip(5, 7)
    return pd.DataFrame({"features": list(features), "label": grades - 5})


def read_banking(path):
    from transformers import AutoTokenizer

    table = pd.read_csv(path).set_axis(["text", "intent"], axis=1)
    table = table[table.intent.isin(table.intent.unique()[:INTENTS])].sample(576, random_state=0)
    options = {"padding": "max_length", "max_length": TOKENS, "truncation": True}
    ids = AutoTokenizer.from_pretrained(BASE)(list(table.text), **options)["input_ids"]
    return pd.DataFrame({"features": ids, "label": pd.factorize(table.intent)[0]})


TASKS = {
    "digits": ("networks", read_digits, build_network, {"num_models": 300}),
    "wine": ("networks", read_wine, build_network, {"num_models": 300}),
    "banking": (
        *("lora", read_banking, build_lora),
        {"num_models": 100, "epochs_per_pass": 15, "validation": 1 / 6},
    ),
}


def record(name, path):
    family, read, build, options = TASKS[name]
    options = options | {"tensorboard": False, "checkpoint_every": "epoch", "verbose": 0}
    with tempfile.TemporaryDirectory() as store:
        space = make_space(RANGES[family])
        search = RandomSearch(LocalBackend(2), store, build, space, num_epochs=EPOCHS, **options)
        trials = search.fit(read(path)).trials
    curves = [
        (trial.history.get("val_loss", []) + [math.nan] * EPOCHS)[:EPOCHS] for trial in trials
    ]
    table = pd.DataFrame([trial.params for trial in trials])
    (RECORDED / family).mkdir(parents=True, exist_ok=True)
    table.assign(val_loss=list(np.float32(curves))).to_parquet(
        RECORDED / family / f"{name}.parquet"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("path", nargs="?", help="of winequality-red.csv, or BANKING77's train.csv")
    given = parser.parse_args()
    record(given.task, given.path)
