"""Rows of tokens, and a judge that takes each optimizer step on one joined batch."""

import numpy as np
import pandas as pd
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from tests.tables import partitions

WORDS = 7


def make_rows(count=56):
    """Rows of 2 to 9 tokens from 1 up. Their first labels do not count, and in some none does."""
    rng = np.random.default_rng(0)
    words = [rng.integers(1, WORDS, rng.integers(2, 10)) for _ in range(count)]
    ignored = [len(row) if n % 14 < 6 else n % 2 for n, row in enumerate(words)]
    labels = [np.where(np.arange(len(w)) < n, -100, w) for w, n in zip(words, ignored, strict=True)]
    return pd.DataFrame({"features": words, "label": labels})


def pad(rows, value):
    return pad_sequence([torch.as_tensor(np.array(row)) for row in rows], True, value)


def mean_loss(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def fit(estimator, trial, store, predict):
    """`predict(model, rows)` gives logits, and their labels step for step."""
    model, size, every = estimator.model, estimator.batch_size, estimator.accumulate_grad_batches
    tables = partitions(store.train_path)
    for visited in trial.visits:
        batches = [
            tables[n][at : at + size] for n in visited for at in range(0, len(tables[n]), size)
        ]
        for start in range(0, len(batches), every):
            logits, labels = predict(model.train(), pd.concat(batches[start : start + every]))
            if (labels != -100).any():
                mean_loss(logits, labels).backward()
                estimator.optimizer.step()
                estimator.optimizer.zero_grad()
    return model.eval()


@torch.no_grad()
def score(model, rows, predict):
    """The loss and the accuracy over all counted tokens."""
    logits, labels = predict(model, rows)
    hits = (logits.argmax(-1) == labels)[labels != -100]
    return [mean_loss(logits, labels).item(), hits.double().mean().item()]
