"""The bytes that four LoRA trials store, and that a hop moves. It needs no quiet machine."""

import argparse
import tempfile
import threading
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

from benchmarks.harness import grids
from benchmarks.workloads import WORKERS, Workload

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
LORA = Workload(80, (), 2, {"rank": [4, 16], "lr": [3e-4, 1e-3]})
WORDS = (["rain", "cloud", "wind", "snow"], ["bread", "soup", "rice", "plum"])


def build(path, params):
    import peft
    import torch
    import transformers

    from cerebro.torch import Estimator

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    model = peft.get_peft_model(
        transformers.AutoModelForSequenceClassification.from_pretrained(path, num_labels=2),
        peft.LoraConfig(task_type="SEQ_CLS", r=params["rank"], target_modules=["query", "value"]),
    )

    def collate(columns):
        inputs = tokenizer(columns["text"], padding=True, return_tensors="pt")
        return dict(inputs), columns["label"]

    return Estimator(
        model=model,
        optimizer=torch.optim.AdamW(trained(model), params["lr"]),
        loss=torch.nn.CrossEntropyLoss(),
        collate_fn=collate,
        batch_size=16,
    )


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def prepare(folder, rows):
    import numpy as np
    import pyarrow as pa

    from cerebro.backend import LocalBackend

    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, rows)
    texts = [" ".join(rng.choice(WORDS[label], 6)) for label in labels]
    LocalBackend(WORKERS).prepare_data(folder, pa.table({"text": texts, "label": labels}), 0.2)


def watch(folder, sizes, ended):
    """Notes the size of each checkpoint's files, which later hops delete."""
    while not ended.wait(0.02):
        with suppress(FileNotFoundError):
            for file in Path(folder).glob("runs/*/trials/*/[!.]*"):
                if file.is_file():
                    sizes[file] = file.stat().st_size


if __name__ == "__main__":
    from huggingface_hub import snapshot_download

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=LORA.rows)
    rows, sizes, ended = parser.parse_args().rows, {}, threading.Event()
    path = snapshot_download(
        ENCODER, allow_patterns=["model.safetensors", "config.json", "tokenizer*", "vocab.txt"]
    )
    with tempfile.TemporaryDirectory() as folder:
        prepare(folder, rows)
        prepared = grids.bytes_under(folder)
        watcher = threading.Thread(target=watch, args=(folder, sizes, ended), daemon=True)
        watcher.start()
        grids.with_cerebro(LORA, folder, partial(build, path), feature_columns=["text"], verbose=0)
        ended.set()
        watcher.join()
        stored = grids.bytes_under(folder) - prepared
    base = Path(path, "model.safetensors").stat().st_size
    print(f"Four trials on a base of {base / 1e6:.1f} MB store {stored / 1e6:.1f} MB")
    checkpoints = Counter()
    for file, size in sizes.items():
        checkpoints[int(file.parent.name), file.stem] += size
    for number, params in enumerate(LORA.grid):
        moved = max(size for (trial, _), size in checkpoints.items() if trial == number)
        own = 3 * sum(parameter.nbytes for parameter in trained(build(path, params).model))
        print(
            f"{params}: a hop moves at most {moved / 1e6:.2f} MB; adapters and head, with their "
            f"two moments, take {own / 1e6:.2f} MB"
        )
