"""A builder returns a `transformers.Trainer`."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback

from cerebro.backend import LocalBackend
from cerebro.errors import ConfigError
from cerebro.training import frameworks
from cerebro.tune import ASHASearch, GridSearch, KFold, hp_choice, hp_loguniform
from tests.faults import kill
from tests.torch.hugging_face.trainers import (
    accuracy,
    assert_as_trained,
    classifier,
    make_arguments,
    make_bert,
    make_gpt,
    make_sentences,
    make_tokenizer,
    search,
)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Weighted(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels, outputs = inputs.pop("labels"), model(**inputs)
        loss = torch.nn.functional.cross_entropy(outputs.logits, labels, torch.tensor([1.0, 2, 3]))
        return (loss, outputs) if return_outputs else loss

    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = super().training_step(model, inputs, num_items_in_batch)
        model.classifier.bias.grad.mul_(self.state.global_step % 2)
        return loss

    def create_optimizer(self):
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9)

    def evaluate(self, *args, **options):
        return super().evaluate(*args, **options) | {"eval_steps_taken": self.state.global_step}


def with_own_optimizer(params):
    model = make_bert()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=14)
    return classifier({}, model=model, optimizers=(optimizer, schedule))


def root_loss(outputs, labels, num_items_in_batch):
    total = torch.nn.functional.cross_entropy(outputs.logits, labels, reduction="sum")
    return total / num_items_in_batch**0.5


def language_model(params, mlm=False):
    return Trainer(
        make_bert("MaskedLM") if mlm else make_gpt(),
        make_arguments(**params),
        transformers.DataCollatorForLanguageModeling(make_tokenizer(), mlm, mlm_probability=0.5),
        make_sentences(27).remove_columns("label"),
        make_sentences(13, seed=1).remove_columns("label"),
    )


STEPS = {"gradient_accumulation_steps": 3, "warmup_steps": 2, "weight_decay": 0.3}
CASES = {
    "accumulating": lambda _: classifier(STEPS | {"max_grad_norm": 0.1, "eval_strategy": "epoch"}),
    "bf16": lambda _: classifier({"bf16": True, "optim": "sgd", "learning_rate": 0.1}),
    "noisy": lambda _: classifier(
        {"activation_checkpointing": True, "neftune_noise_alpha": 5, "label_smoothing_factor": 0.1}
    ),
    "max_steps": lambda _: classifier({"max_steps": 9, "lr_scheduler_type": "cosine"}),
    "part of an epoch": lambda _: classifier(
        {"num_train_epochs": 1.5, "dataloader_drop_last": True}
    ),
    "subclass": lambda _: classifier(STEPS, Weighted),
    "optimizers": with_own_optimizer,
    "loss function": lambda _: classifier(STEPS, compute_loss_func=root_loss),
    "model_init": lambda _: classifier({}, model=None, model_init=lambda: make_bert()),
}


def by_case(params):
    return CASES[params["case"]](params)


def test_trials_that_share_workers_each_end_as_train_does(backend, store):
    space = {"case": hp_choice(list(CASES))}
    result = search(backend, store, by_case, space, epochs=3, evaluation_metric="eval_accuracy")
    for trial in result.trials:
        case = trial.params["case"]
        trainer = assert_as_trained(trial, by_case, 2e-3 if case == "bf16" else 2e-5)
        assert len(trial.history["val_loss"]) == 2
        if case != "part of an epoch":  # whose own evaluation drops rows
            assert trial.score == pytest.approx(trainer.evaluate()["eval_accuracy"])
        if case == "subclass":
            assert trial.history["val_steps_taken"] == [3, 6]


def test_a_language_models_loss_is_for_each_token_whatever_the_batch_size(backend, store):
    space = STEPS | {"per_device_eval_batch_size": hp_choice([1, 6])}
    one, other = search(backend, store, language_model, space).trials
    model = assert_as_trained(one, language_model).model.eval()
    rows = [torch.tensor([ids]) for ids in make_sentences(13, seed=1)["input_ids"]]
    total = sum(model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in rows)
    assert one.score == pytest.approx(total / sum(ids.shape[1] - 1 for ids in rows), rel=1e-4)
    assert other.score == pytest.approx(one.score, rel=1e-5)


def test_a_collator_that_masks_at_random_meets_the_draws_of_train(backend, store):
    build = partial(language_model, mlm=True)
    assert_as_trained(search(backend, store, build, STEPS).best_trial, build)


class Recorder(TrainerCallback):
    def __init__(self):
        self.events = []

    def note(self, event, args, state, control, model, **more):
        self.events.append((event, state.global_step, state.epoch, state.max_steps))
        if event == "on_train_end":
            model.events = self.events

    def __getattribute__(self, name):
        is_noted = name.startswith("on_") and name not in (
            "on_save",
            "on_prediction_step",
            "on_log",
        )
        return partial(self.note, name) if is_noted else super().__getattribute__(name)


def test_callbacks_meet_trains_events_and_can_stop_it_and_the_best_model_is_loaded(backend, store):
    def build(params):
        scores = [0.1, 0.5, 0.4, 0.3, 0.9]
        options = {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 5}
        options |= {"load_best_model_at_end": True, "metric_for_best_model": "fit"}
        callbacks = [EarlyStoppingCallback(2), Recorder()]
        trainer = classifier(STEPS | options, callbacks=callbacks)
        trainer.compute_metrics = lambda _: {"fit": scores[round(trainer.state.epoch) - 1]}
        return trainer

    trial = search(backend, store, build, epochs=5).best_trial
    trainer = assert_as_trained(trial, build)
    assert trial.history["val_fit"] == [0.1, 0.5, 0.4, 0.3]
    assert trial.score == pytest.approx(trial.history["val_loss"][1])
    assert trial.torch().events == trainer.model.events


def test_compute_metrics_gets_all_rows_in_their_order_however_they_are_shuffled(backend, store):
    labels = list(make_sentences(13, seed=1)["label"])

    class Counter:
        rows = 0

        def __call__(self, prediction, compute_result):
            self.rows += len(prediction.label_ids)
            found = {"rows": self.rows}
            self.rows *= not compute_result
            return found

    def in_order(prediction):
        return {"rows": int((prediction.label_ids == labels).sum()) * prediction.predictions.ndim}

    def build(params):
        metrics = Counter() if params["batch_eval_metrics"] else in_order
        reduce = lambda logits, _: logits.argmax(-1)  # noqa: E731
        return classifier(params, compute_metrics=metrics, preprocess_logits_for_metrics=reduce)

    space = {"batch_eval_metrics": hp_choice([False, True])}
    result = search(
        backend, store, build, space, shuffle=True, evaluation_metric="rows", mode="max"
    )
    assert [trial.history["val_rows"] for trial in result.trials] == [[13, 13]] * 2


class Answering(Trainer):
    """As in transformers' example for SQuAD, whose validation rows have no labels."""

    def evaluate(self, *args, **options):
        output = self.evaluation_loop(self.get_eval_dataloader(), "Evaluation")
        first_starts = output.predictions[0][:, 0]
        return output.metrics | {"eval_exact": first_starts @ np.arange(13)}


def test_an_evaluate_of_the_users_own_needs_no_labels(backend, store):
    def build(params):
        spans = make_sentences(27).map(lambda _: {"start_positions": 0, "end_positions": 1})
        parts = {"train_dataset": spans, "eval_dataset": make_sentences(13, seed=1)}
        parts = {name: rows.remove_columns("label") for name, rows in parts.items()}
        return classifier({}, Answering, model=make_bert("QuestionAnswering", 2), **parts)

    trial = search(backend, store, build, evaluation_metric="exact").best_trial
    expected = assert_as_trained(trial, build, 1e-4).evaluate()["eval_exact"]
    assert trial.score == pytest.approx(expected, rel=1e-3)
    with pytest.raises(ConfigError, match='"loss", but the model reports "exact"'):
        search(backend, store, build)


def test_trials_with_their_own_loss_are_compared_on_a_few_batches(backend, store):
    space, build = {"learning_rate": hp_choice([0.001, 0.1])}, partial(classifier, kind=Weighted)
    result = search(backend, store, build, space, evaluation_metric="accuracy")
    one, other = result.trials
    assert result.compare(0, 1).difference == pytest.approx(one.score - other.score)


def test_a_search_says_that_its_epochs_end_before_the_schedule(backend, store, capsys):
    search(backend, store, classifier, {"num_train_epochs": 3}, epochs=1, verbose=1)
    assert "after 7 of the Trainer's 21 steps" in " ".join("".join(capsys.readouterr()).split())


def without_data(params, **parts):
    params = params | {"eval_strategy": "epoch"}
    return classifier(params, train_dataset=None, eval_dataset=None, **parts)


def test_a_table_needs_no_named_columns_and_its_model_predicts_and_is_evaluated(backend, store):
    train, test = make_sentences(27).to_pandas(), make_sentences(13, seed=1).to_pandas()
    result = search(backend, store, without_data, STEPS, data=(train, test))
    trainer = assert_as_trained(
        result.best_trial, lambda p: classifier(p | {"eval_strategy": "epoch"})
    )
    expected = trainer.predict(trainer.eval_dataset)
    found = result.transform(test[["input_ids", "attention_mask"]])
    np.testing.assert_allclose(np.stack(found["label__output"]), expected.predictions, atol=1e-4)
    assert found["label__class"].tolist() == expected.predictions.argmax(1).tolist()
    values = result.evaluate(test).set_index("metric")
    assert values.loc["accuracy", "value"] == pytest.approx(accuracy(expected)["accuracy"])
    assert values.loc["loss", "value"] == pytest.approx(result.best_score, rel=1e-5)
    assert values.loc["loss", "low"] < result.best_score < values.loc["loss", "high"]


def test_a_text_label_of_another_name_is_numbered_in_folds(backend, store):
    table = make_sentences(30).to_pandas()
    table["intent"] = table.pop("label").map(["none", "one", "both"].__getitem__)
    options = {"label_columns": ["intent"], "validation": KFold(2), "shuffle": True}
    result = search(backend, store, without_data, data=[table], **options)
    classes = result.transform(table.drop(columns="intent"))["intent__class"]
    values = result.evaluate(table).set_index("metric")["value"]
    assert values["accuracy"] == pytest.approx((classes == table["intent"]).mean())


def test_a_tagger_predicts_a_class_for_each_token(backend, store):
    table = make_sentences(20).to_pandas()[["input_ids"]]
    table["labels"] = table["input_ids"].map(lambda ids: ids % 3)

    def build(params):
        collator = transformers.DataCollatorForTokenClassification(make_tokenizer())
        return Trainer(make_bert("TokenClassification"), make_arguments(), collator)

    result = search(backend, store, build, data=[table])
    found = result.transform(table[["input_ids"]])["labels__class"]
    for ids, classes in zip(table["input_ids"], found, strict=True):
        assert list(classes) == result.torch()(torch.tensor(ids)[None]).logits[0].argmax(1).tolist()


def test_a_model_of_spans_is_evaluated_on_rows_of_any_length(backend, store):
    table = make_sentences(20).to_pandas()[["input_ids"]].assign(start_positions=0, end_positions=1)

    def build(params):
        return without_data({}, model=make_bert("QuestionAnswering", 2), compute_metrics=None)

    result = search(backend, store, build, data=[table])
    model, span = result.torch(), {"start_positions": [0], "end_positions": [1]}
    span = {name: torch.tensor(each) for name, each in span.items()}
    losses = [model(torch.tensor(ids)[None], **span).loss.item() for ids in table["input_ids"]]
    assert result.evaluate(table)["value"].item() == pytest.approx(np.mean(losses), rel=1e-5)


def test_short_epochs_add_no_steps_and_a_trial_can_be_replayed(backend, store):
    build = partial(classifier, kind=Weighted)
    space = STEPS | {"learning_rate": hp_loguniform(low=1e-3, high=1e-1)}
    options = {"epochs_per_pass": 2, "evaluation_metric": "accuracy", "verbose": 0}
    result = ASHASearch(backend, store, build, space, 3, 4, **options).fit()
    trial = max(result.trials, key=lambda each: len(each.history["val_loss"]))
    assert trial.history["val_steps_taken"] == [1, 3, 4, 6]
    torch.testing.assert_close(dict(result.replay(trial.id).state_dict()), trial.state_dict())


def test_a_clone_keeps_its_parents_place_in_the_schedule_at_another_batch_size(backend, store):
    def build(params):
        return classifier(params | {"num_train_epochs": 3}, Weighted)

    space = {"per_device_train_batch_size": hp_choice([4])}
    live = GridSearch(backend, store, build, space, 1, "accuracy", name="cloned").start()
    live.result()
    clone = live.clone(0, {"per_device_train_batch_size": 9}, epochs=5)
    assert live.result().trials[clone].history["val_steps_taken"] == [7, 6, 9]


def test_a_trial_whose_worker_is_killed_ends_as_train_does(store, tmp_path):
    class Killer(TrainerCallback):
        def on_step_end(self, args, state, control, **more):
            if state.global_step == 4 and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                kill()

    def build(params):
        return classifier(STEPS, callbacks=[Killer()])

    with LocalBackend(1) as own:
        trial = search(own, store, build).best_trial
    assert (tmp_path / "killed").exists()
    assert_as_trained(trial, build)


def test_nothing_is_written_to_output_dir_or_sent_anywhere(backend, store, tmp_path):
    def build(params):
        options = {"output_dir": str(tmp_path / "out"), "save_strategy": "steps", "save_steps": 1}
        return classifier(options | {"report_to": ["wandb"], "push_to_hub": True})

    assert search(backend, store, build, epochs=1).torch().config.num_labels == 3
    assert not (tmp_path / "out").exists()


class Sampling(Trainer):
    def get_train_dataloader(self): ...


@pytest.mark.parametrize(
    ("arguments", "kind", "named"),
    [
        ({"auto_find_batch_size": True}, Trainer, "auto_find_batch_size"),
        ({"train_sampling_strategy": "batch_rebalance"}, Trainer, "batch_rebalance"),
        ({}, Sampling, 'Sampling overrides "get_train_dataloader"'),
    ],
)
def test_what_cannot_hop_is_refused_by_name(arguments, kind, named):
    with pytest.raises(ConfigError, match=named):
        frameworks.named("torch").find_estimator(classifier(arguments, kind))


def test_compute_metrics_may_not_gather_a_vocabularys_logits(backend, store):
    def build(params):
        trainer = language_model({})
        trainer.model.resize_token_embeddings(400_000, mean_resizing=False)
        trainer.compute_metrics = accuracy
        return trainer

    with pytest.raises(ConfigError, match="preprocess_logits_for_metrics"):
        search(backend, store, build)


def test_grouping_by_length_keeps_the_steps_and_spares_padding(backend, store):
    def build(params):
        arguments = params | {"include_num_input_tokens_seen": "all", "num_train_epochs": 1}
        trainer = classifier(arguments, train_dataset=make_sentences(200))
        trainer.compute_metrics = lambda _: {
            "tokens": trainer.state.num_input_tokens_seen,
            "taken": trainer.state.global_step,
        }
        return trainer

    space = {"train_sampling_strategy": hp_choice(["random", "group_by_length"])}
    usual, grouped = search(backend, store, build, space, epochs=1, shuffle=True).trials
    assert usual.history["val_taken"] == grouped.history["val_taken"] == [50]
    assert grouped.history["val_tokens"][0] < 0.85 * usual.history["val_tokens"][0]


@pytest.mark.parametrize("seed", [0, None])
def test_trials_whose_builders_split_otherwise_are_not_ranked_together(backend, store, seed):
    def build(params):
        rows = make_sentences(40).class_encode_column("label")
        parts = rows.train_test_split(0.25, stratify_by_column="label", seed=seed)
        return classifier(params, train_dataset=parts["train"], eval_dataset=parts["test"])

    result = search(backend, store, build, {"per_device_eval_batch_size": hp_choice([3, 5])}, 1)
    assert len(result.best_trials) == (2 if seed is None else 1)


def test_a_model_of_multiple_choice_ends_as_train_does(backend, store):
    def add_choice(row):
        choices = [row["input_ids"], [row["input_ids"][0], 5]]
        masks = [[1] * len(each) for each in choices]
        return {"input_ids": choices, "attention_mask": masks, "label": row["label"] % 2}

    def build(params):
        train, val = (
            rows.map(add_choice, remove_columns=rows.column_names)
            for rows in (make_sentences(27), make_sentences(13, seed=1))
        )
        collator = transformers.DataCollatorForMultipleChoice(make_tokenizer())
        parts = {"train_dataset": train, "eval_dataset": val, "data_collator": collator}
        return classifier(params, model=make_bert("MultipleChoice"), **parts)

    assert_as_trained(search(backend, store, build).best_trial, build, 1e-4)
