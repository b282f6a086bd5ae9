"""What `result.ensemble()` gains over the winner, on rows that the search has not seen."""

import argparse
import tempfile

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_breast_cancer, load_digits
from torch import nn

from cerebro.backend import LocalBackend
from cerebro.torch import Estimator
from cerebro.tune import RandomSearch, hp_choice, hp_loguniform, hp_uniform

SPLITS, TRIALS, EPOCHS = 5, 24, 20
SPACE = {
    "lr": hp_loguniform(low=1e-3, high=3e-2),
    "dropout": hp_uniform(0.05, 0.4),
    "width": hp_choice([32, 128]),
}


def build(params, summary):
    width, classes = params["width"], len(summary.labels.classes)
    model = nn.Sequential(
        *(nn.Linear(summary.features.shape[0], width), nn.ReLU(), nn.Dropout(params["dropout"])),
        *(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, classes)),
    )
    optimizer = torch.optim.AdamW(model.parameters(), params["lr"])
    options = {"metrics": ["accuracy"], "standardize": ["features"]}
    return Estimator(model=model, optimizer=optimizer, loss=nn.CrossEntropyLoss(), **options)


def read_tables(wine):
    wines = pd.read_csv(wine, sep=None, engine="python")
    yield "Red wines", wines.iloc[:, :-1].to_numpy(), wines.iloc[:, -1].clip(5, 7) - 5
    yield "Digits", *load_digits(return_X_y=True)
    yield "Breast cancer", *load_breast_cancer(return_X_y=True)


def measure(backend, table, seed):
    """The test loss and error of the winner and of the ensemble, and the ensemble's size."""
    test = table.sample(frac=0.25, random_state=seed)
    options = {"keep": "best", "seed": seed, "verbose": 0, "checkpoint_every": "epoch"}
    with tempfile.TemporaryDirectory() as store:
        search = RandomSearch(backend, store, build, SPACE, TRIALS, EPOCHS, **options)
        result = search.fit(table.drop(test.index))
        ensemble = result.ensemble()
        found = [each.evaluate(test).set_index("metric").value for each in (result, ensemble)]
    losses, errors = [v["loss"] for v in found], [1 - v["accuracy"] for v in found]
    return *losses, *errors, len(ensemble.weights)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wine", help="the path of winequality-red.csv")
    with LocalBackend(2) as workers:
        for title, x, y in read_tables(parser.parse_args().wine):
            rows = pd.DataFrame({"features": list(x), "label": y})
            runs = np.array([measure(workers, rows, seed) for seed in range(SPLITS)])
            loss, joint_loss, error, joint_error, size = runs.mean(axis=0)
            wins = (runs[:, 1] < runs[:, 0]).sum()
            print(
                f"| {title} | {loss:.3f} | {joint_loss:.3f} | {wins} of {SPLITS} | {error:.1%} | "
                f"{joint_error:.1%} | {size:.1f} |",
                flush=True,
            )
