"""The Trainers that every contender builds, and their data."""

import json
from pathlib import Path

from benchmarks.workloads import Workload

ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
INTENTS, BATCH = 77, 32
WORKLOADS = {
    "T": Workload(4000, (), 1, {"rank": [4, 16], "lr": [1e-3, 3e-3]}),
    "T-16": Workload(4000, (), 1, {}),
    "G": Workload(80, (), 1, {"rank": [8], "lr": [3e-4, 1e-3]}),
}


def prepare(workload, file, folder, rows=None):
    """Draw rows from BANKING77's CSV or GSM8K's JSON Lines. A fifth are for validation."""
    import pandas as pd
    import transformers

    if workload == "G":
        table = pd.read_json(file, lines=True)
        table = pd.DataFrame({"prompt": table["question"], "completion": "\n" + table["answer"]})
    else:
        table = pd.read_csv(file)
        table["label"] = pd.factorize(table.pop("category"), sort=True)[0]
    table = table.sample(rows or WORKLOADS[workload].rows, random_state=0)
    held_out = len(table) // 5
    for split, part in (("train", table[held_out:]), ("val", table[:held_out])):
        part.to_json(Path(folder, f"{split}.json"), orient="records")
    for kind in (transformers.AutoTokenizer, transformers.AutoModel):  # so that none downloads
        kind.from_pretrained(DECODER if workload == "G" else ENCODER)


def read_splits(folder):
    import datasets

    records = (json.loads(Path(folder, f"{split}.json").read_text()) for split in ("train", "val"))
    return [datasets.Dataset.from_list(each) for each in records]


def make_classifier(rank, encoder=ENCODER):
    import peft
    import transformers

    transformers.set_seed(0)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        encoder, num_labels=INTENTS
    )
    return peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=rank))


def open_script(workload, folder, **arguments):
    """Do what the top of a script does, and return its function from parameters to a Trainer."""
    if workload == "G":
        return _open_instruction_tuning(folder)
    return open_classification(folder, **arguments)


def open_classification(folder, **arguments):
    from transformers import AutoTokenizer, Trainer, TrainingArguments

    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    train, val = (
        split.map(lambda rows: tokenizer(rows["text"], truncation=True), batched=True)
        for split in read_splits(folder)
    )

    def measure_accuracy(predicted):
        return {"accuracy": (predicted.predictions.argmax(-1) == predicted.label_ids).mean()}

    def build(params, model_init=None):
        args = TrainingArguments(
            f"{folder}/trainer",
            learning_rate=params["lr"],
            num_train_epochs=1,
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=BATCH,
            save_strategy="no",
            **arguments,
        )
        return Trainer(
            model=None if model_init else make_classifier(params["rank"]),
            model_init=model_init,
            args=args,
            train_dataset=train,
            eval_dataset=val,
            processing_class=tokenizer,
            compute_metrics=measure_accuracy,
        )

    return build


def _open_instruction_tuning(folder):
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    train, val = read_splits(folder)

    def build(params):
        args = SFTConfig(
            f"{folder}/trainer",
            learning_rate=params["lr"],
            num_train_epochs=1,
            save_strategy="no",
            use_cpu=True,
            bf16=False,  # which most processors only emulate
        )
        lora = LoraConfig(task_type="CAUSAL_LM", r=params["rank"], fan_in_fan_out=True)
        return SFTTrainer(DECODER, args, train_dataset=train, eval_dataset=val, peft_config=lora)

    return build
