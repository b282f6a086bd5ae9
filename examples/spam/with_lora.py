"""Spam or not? A search over LoRA's rank and rate, on a pretrained text encoder in PyTorch.

    pip install ".[torch]" transformers peft
    python examples/spam/with_lora.py SMSSpamCollection

It downloads the encoder, 90 MB, from Hugging Face. search.py says where the data comes from.
"""

import argparse
import csv
import zlib
from pathlib import Path

import pandas as pd

from cerebro.backend import LocalBackend
from cerebro.storage import LocalStore
from cerebro.torch import Estimator
from cerebro.tune import GridSearch, hp_choice

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def build(params):
    import peft
    import torch
    import transformers

    transformers.logging.set_verbosity_error()  # or each build lists the layers that it leaves out
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    encoder = transformers.AutoModelForSequenceClassification.from_pretrained(
        ENCODER,
        num_hidden_layers=params["layers"],
        hidden_dropout_prob=0.0,  # one epoch sees no message twice
        attention_probs_dropout_prob=0.0,
    )
    model = peft.get_peft_model(encoder, peft.LoraConfig(task_type="SEQ_CLS", r=params["rank"]))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], params["lr"])

    def collate(columns):
        options = {"padding": True, "truncation": True, "max_length": 48, "return_tensors": "pt"}
        return tokenizer(columns["text"], **options), columns["label"]

    def schedule(optimizer, steps):
        return transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)

    return Estimator(
        model=model,
        optimizer=optimizer,
        loss=torch.nn.CrossEntropyLoss(),
        metrics=["accuracy"],
        batch_size=16,
        collate_fn=collate,
        lr_scheduler=schedule,
        scheduler_interval="step",
        gradient_clip_val=1.0,
    )


parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("file", type=Path)
parser.add_argument(
    "--layers",
    type=int,
    choices=range(1, 7),
    default=2,
    help="how many of the encoder's six layers to keep; two by default, to suit a CPU",
)
parser.add_argument("--ranks", type=int, nargs="+", default=[4, 16])
parser.add_argument("--rates", type=float, nargs="+", default=[3e-3, 6e-3])
arguments = parser.parse_args()
if not arguments.file.is_file():
    parser.error(f"{arguments.file} is not a file")
messages = pd.read_csv(arguments.file, sep="\t", names=["label", "text"], quoting=csv.QUOTE_NONE)
# Many messages repeat. Splitting by their text keeps all copies on one side.
held_out = messages["text"].map(lambda text: zlib.crc32(text.encode()) % 5 == 0)

search = GridSearch(
    LocalBackend(2),
    LocalStore("experiments"),
    build,
    {
        "rank": hp_choice(arguments.ranks),
        "lr": hp_choice(arguments.rates),
        "layers": arguments.layers,
    },
    num_epochs=1,
    validation=0.15,
    feature_columns=["text"],
    label_columns=["label"],
    visit_order="fixed",  # so that every run gives the same figures
)
# A repeated message would be validated on after it was trained on.
result = search.fit(messages[~held_out].drop_duplicates("text"))
scored = result.transform(messages[held_out])
accuracy = (scored["label__class"] == scored["label"]).mean()
print(f"Winner: {result.best_params}")
print(f"Accuracy on {len(scored):,} held-out messages: {accuracy:.1%}")
