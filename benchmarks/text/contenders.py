"""The searches on text, each as one command."""

import resource
import tempfile
from functools import partial

from benchmarks.harness import grids, rounds
from benchmarks.text import scripts
from benchmarks.text.scripts import BATCH, ENCODER, WORKLOADS
from benchmarks.workloads import WORKERS

GROUPED = {"train_sampling_strategy": "group_by_length"}
TRIALS, RANKS, RATES, VALIDATIONS = 16, [4, 8, 16, 32], (1e-4, 2e-2), 4


def with_memory(report):
    """Add the peak memory of the largest process, which is one that trains."""
    peaks = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return report | {"sizes": {"largest process": 1024 * max(each.ru_maxrss for each in peaks)}}


def search_grid(workload, build, *tables, **options):
    from cerebro.backend import LocalBackend
    from cerebro.tune import GridSearch, hp_choice

    space = {name: hp_choice(values) for name, values in WORKLOADS[workload].space.items()}
    with tempfile.TemporaryDirectory() as store:
        search = GridSearch(LocalBackend(WORKERS), store, build, space, 1, **options)
        report = with_memory({"losses": grids.list_losses(search.fit(*tables))})
        report["sizes"]["stored"] = grids.bytes_under(store)
    return report


def cerebro(workload, folder, **arguments):
    return search_grid(workload, scripts.open_script(workload, folder, **arguments))


def build_estimator(params):
    import torch
    import transformers

    from cerebro.torch import Estimator

    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    model = scripts.make_classifier(params["rank"])
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def collate(columns):
        return tokenizer(columns["text"], padding=True, return_tensors="pt"), columns["label"]

    def schedule(optimizer, total_steps):
        return transformers.get_linear_schedule_with_warmup(optimizer, 0, total_steps)

    return Estimator(
        model=model,
        optimizer=torch.optim.AdamW(trained, params["lr"], weight_decay=0),
        loss=torch.nn.CrossEntropyLoss(),
        metrics=["accuracy"],
        batch_size=BATCH,
        collate_fn=collate,
        lr_scheduler=schedule,
        scheduler_interval="step",
        gradient_clip_val=1.0,
    )


def cerebro_estimator(workload, folder):
    tables = f"{folder}/train.json", f"{folder}/val.json"
    return search_grid(workload, build_estimator, *tables, feature_columns=["text"])


def train_one(workload, folder, arguments, params):
    trainer = scripts.open_script(workload, folder, **arguments)(params)
    trainer.train()
    return with_memory({"loss": trainer.evaluate()["eval_loss"]})


def trainer(workload, folder, **arguments):
    train = partial(train_one, workload, folder, arguments)
    reports = grids.in_processes(train, WORKLOADS[workload].grid)
    largest = max(each["sizes"]["largest process"] for each in reports)
    return {"losses": [each["loss"] for each in reports], "sizes": {"largest process": largest}}


def cerebro_asha(workload, folder):
    from cerebro.backend import LocalBackend
    from cerebro.tune import ASHASearch, hp_choice, hp_loguniform

    build = scripts.open_classification(folder)
    space = {"rank": hp_choice(RANKS), "lr": hp_loguniform(low=RATES[0], high=RATES[1])}
    with tempfile.TemporaryDirectory() as store:
        result = ASHASearch(
            LocalBackend(WORKERS),
            store,
            build,
            space,
            num_models=TRIALS,
            num_epochs=VALIDATIONS,
            epochs_per_pass=VALIDATIONS,
            reduction_factor=VALIDATIONS,
        ).fit()
        return {"losses": [min(grids.list_losses(result))]}


def hyperparameter_search(workload, folder):
    """It has Optuna's default sampler and pruner, and one process with all the cores."""
    import optuna

    def make_model(trial):
        return scripts.make_classifier(trial.suggest_categorical("rank", RANKS) if trial else 4)

    build = scripts.open_classification(folder, eval_strategy="steps", eval_steps=1 / VALIDATIONS)
    best = build({"lr": RATES[0]}, make_model).hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", *RATES, log=True)},
        lambda metrics: metrics["eval_loss"],
        TRIALS,
        backend="optuna",
        sampler=optuna.samplers.TPESampler(seed=0),
    )
    return {"losses": [best.objective]}


CONTENDERS = {
    "cerebro": cerebro,
    "cerebro-estimator": cerebro_estimator,
    "cerebro-grouped": partial(cerebro, **GROUPED),
    "trainer": trainer,
    "trainer-grouped": partial(trainer, **GROUPED),
    "cerebro-asha": cerebro_asha,
    "hyperparameter-search": hyperparameter_search,
}

if __name__ == "__main__":
    rounds.answer(CONTENDERS)
