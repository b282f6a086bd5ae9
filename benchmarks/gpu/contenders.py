"""Many small networks, LoRA on short texts, and heads on a frozen ResNet-50."""

import json
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import workloads
from benchmarks.harness import grids, rounds, torch_loop
from benchmarks.text import scripts

WORKLOADS = {
    "F": workloads.Workload(16_000, (64,), 2, workloads.draw_points([32, 64, 128, 64] * 64)),
    "T": scripts.WORKLOADS["T"],
    "ResNet": replace(workloads.IMAGES, rows=2500),
}
MINI_LM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}


def prepare(workload, folder, rows=None):
    import numpy as np
    import transformers

    rows = rows or WORKLOADS[workload].rows
    if workload == "T":  # its lengths are skewed, as those of queries are
        rng = np.random.default_rng(0)
        lengths = rng.lognormal(2.65, 0.5, rows).astype(int).clip(3, 98)
        texts = [rng.integers(1, 2000, length).tolist() for length in lengths]
        records = [{"input_ids": ids, "labels": ids[1] % scripts.INTENTS} for ids in texts]
        Path(folder, "rows.json").write_text(json.dumps(records))
        transformers.BertModel(transformers.BertConfig(**MINI_LM)).save_pretrained(folder)
        return
    workloads.prepare("F" if workload == "F" else "D", folder, rows)
    if workload == "ResNet":
        transformers.ResNetModel(transformers.ResNetConfig()).save_pretrained(folder)


def pad(records):
    import torch

    rows = [torch.tensor(record["input_ids"]) for record in records]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    labels = torch.tensor([record["labels"] for record in records])
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def make_trainer(folder, params):
    from transformers import Trainer, TrainingArguments

    records = json.loads(Path(folder, "rows.json").read_text())
    arguments = TrainingArguments(
        f"{folder}/trainer",
        learning_rate=params["lr"],
        num_train_epochs=1,
        per_device_train_batch_size=scripts.BATCH,
        per_device_eval_batch_size=scripts.BATCH,
        save_strategy="no",
    )
    model, held_out = scripts.make_classifier(params["rank"], folder), len(records) // 5
    return Trainer(model, arguments, pad, records[held_out:], records[:held_out])


def make_network(workload, folder, params):
    """A model and its optimizer. The ResNet gets its images enlarged to 224 by 224."""
    if workload == "F":
        return workloads.torch_model_of("F", params)

    import torch
    import transformers
    from torch import nn

    from cerebro.torch import Frozen

    class Pooled(transformers.ResNetModel):
        def forward(self, pixels):
            return super().forward(pixels).pooler_output.flatten(1)

    base = nn.Sequential(
        workloads.channels_first(), nn.Upsample(224), Pooled.from_pretrained(folder)
    )
    torch.manual_seed(workloads.seed_of(params))
    head = nn.Sequential(nn.LayerNorm(2048), nn.Dropout(params["dropout"]), nn.Linear(2048, 10))
    return nn.Sequential(Frozen(base), head), torch.optim.Adam(head.parameters(), params["lr"])


def make_estimator(workload, folder, params):
    from torch import nn

    from cerebro.torch import Estimator

    model, optimizer = make_network(workload, folder, params)
    loss = nn.CrossEntropyLoss()
    return Estimator(model=model, optimizer=optimizer, loss=loss, batch_size=params["batch"])


def cerebro(workload, folder, trials):
    from cerebro.backend import LocalBackend
    from cerebro.tune import GridSearch, hp_choice

    work = WORKLOADS[workload]
    work, backend = replace(work, space=work.grid[: int(trials)]), LocalBackend(1)
    if workload != "T":
        return grids.with_cerebro(work, folder, partial(make_estimator, workload, folder), backend)
    with tempfile.TemporaryDirectory() as store:
        search = GridSearch(backend, store, partial(make_trainer, folder), hp_choice(work.grid), 1)
        return {"losses": grids.list_losses(search.fit())}


def plain(workload, folder, trials):
    """One trial after another."""
    grid = WORKLOADS[workload].grid[: int(trials)]
    losses = run_trainers(folder, grid) if workload == "T" else run_loops(workload, folder, grid)
    return {"losses": list(losses)}


def run_trainers(folder, grid):
    for params in grid:
        trainer = make_trainer(folder, params)
        trainer.train()
        yield trainer.evaluate()["eval_loss"]


def run_loops(workload, folder, grid):
    """All rows lie on the device."""
    import torch

    device, epochs = "cuda" if torch.cuda.is_available() else "cpu", WORKLOADS[workload].epochs
    splits = torch_loop.tensors("F" if workload == "F" else "D", folder)
    splits = [[each.to(device) for each in split] for split in splits]
    for params in grid:
        model, optimizer = make_network(workload, folder, params)
        yield torch_loop.fit(model.to(device), optimizer, splits, params["batch"], epochs)


CONTENDERS = {"cerebro": cerebro, "plain": plain}

if __name__ == "__main__":
    rounds.answer(CONTENDERS)
