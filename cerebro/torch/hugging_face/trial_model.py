"""A `transformers.Trainer` as a `TrialModel`."""

import math
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from transformers import DefaultFlowCallback

from cerebro.errors import ConfigError, DataError
from cerebro.events import Logs, Mode
from cerebro.layout import Layout
from cerebro.models.arrays import Values
from cerebro.models.card import ModelCard
from cerebro.models.check_rows import CHECK_ROWS
from cerebro.models.logits import LEAST_WORDS, require_few_logits
from cerebro.models.signature import Signature
from cerebro.torch.columns.tokens import are_tokens
from cerebro.torch.hugging_face import internals, scoring
from cerebro.torch.hugging_face.columns import bind_columns, describe_output
from cerebro.torch.hugging_face.feeding import Feed, read_rows
from cerebro.torch.hugging_face.training import (
    TrainerOptimization,
    Training,
    draw_loaders_seed,
    fire,
)
from cerebro.torch.hugging_face.validation import Validation
from cerebro.torch.state.generators import Generators
from cerebro.torch.state.untouched import leaving_no_trace
from cerebro.torch.trial_model import TorchTrialModel
from cerebro.training.evaluation.predicted import Predicted
from cerebro.training.frozen.sharing import Sharing
from cerebro.training.meter import Gauges
from cerebro.training.sidecar import Extras
from cerebro.training.trial_model import Pace, Sample, flatten_logs
from cerebro.training.visit import Visit
from cerebro.usercode.modules import is_own_name

_SHUFFLED = (
    "The Trainer takes its rows in order, but the search shuffles them. To keep their order, give "
    'the search shuffle="never".'
)
_CUT_SHORT = (
    "The search's epochs end after {:,} of the Trainer's {:,} steps, partway through its schedule. "
    "Give the search more epochs, or lower num_train_epochs or max_steps."
)
_DIRECTIONS: dict[Mode, re.Pattern[str]] = {
    "min": re.compile(r"loss|perplexity|ppl|error|[wc]er|r?mse|mae"),
    "max": re.compile(
        r"acc|accuracy|accuracies|margins|f1|precision|recall|auc|auroc|mcc|matthews|r2|exact"
        r"|pearsonr?|spearmanr?|(sacre)?bleu|rouge\w*|meteor|chrf"
    ),
}


class TrainerTrialModel(TorchTrialModel):
    """A trial whose hops add up to the Trainer's `train`. One of its epochs is a pass."""

    optimization_class = TrainerOptimization
    estimator: Any

    def __init__(self, estimator: Any, layout: Layout, num_epochs: int, sharing: Sharing) -> None:
        super().__init__(estimator, layout, num_epochs, sharing)
        self._trainer = trainer = estimator.trainer
        self._sharing, self._metric = sharing, sharing.settings.metric
        self._is_own = bool(layout.indexing and layout.indexing.own)
        self._feed = Feed(self.signature, estimator.collate_fn, self._is_own)
        self._training = Training(estimator, self.optimization, self.step.skipper, self._held_out)
        if trainer.accelerator.scaler is not None:
            trainer.accelerator.scaler = self.optimization.scaler
        kinds = {type(callback) for callback in trainer.callback_handler.callbacks}
        self.has_callbacks = (
            bool(kinds - {DefaultFlowCallback}) or trainer.args.load_best_model_at_end
        )

    def _bind(self, estimator: Any, layout: Layout, sharing: Sharing) -> Signature:
        if layout.indexing:
            return super()._bind(estimator, layout, sharing)
        return bind_columns(estimator.model, estimator.collate_fn, layout)

    # Its state

    def capture(self) -> tuple[Extras, Values]:
        self._trainer.callback_handler.eval_dataloader = None  # if a callback has evaluated
        extras, values = super().capture()
        return extras | {"passes": self._trainer.state.epoch}, values

    def inherit(self, extras: Extras, values: Values) -> None:
        """Also takes the parent's place in the schedule: as many passes, at any batch size."""
        state, stream, parent = self._trainer.state, self.estimator.stream, extras["optimization"]
        self.count_total_steps(0, self.num_epochs)
        state.epoch, state.global_step = extras["passes"], parent["steps"][0]
        stream.taken = round(state.epoch % 1 * stream.length)
        if self._trainer.args.max_steps <= 0:
            passes = int(state.epoch) * self._steps_per_pass
            state.global_step = passes + stream.taken // self.optimization.every
        rates = parent["rates"] | {
            "position": (state.global_step, *parent["rates"]["position"][1:])
        }
        parent = parent | {"rates": rates, "steps": (state.global_step, False)}
        super().inherit(extras | {"optimization": parent}, values)

    # Its steps

    def count_total_steps(self, epoch: int, num_epochs: int) -> int:
        """The Trainer's own arguments decide, however many epochs the search gives it."""
        args, state, stream = self._trainer.args, self._trainer.state, self.estimator.stream
        if not stream.length:
            rows = self._feed.count_rows(self.loader, self.view, self._sharing)
            size = self.estimator.batch_size
            stream.length = rows // size if args.dataloader_drop_last else -(-rows // size)
            if not stream.length:
                raise DataError(f"The Trainer keeps {rows} training rows, which make no batch.")
            planned = math.ceil(args.num_train_epochs * self._steps_per_pass)
            state.max_steps = args.max_steps if args.max_steps > 0 else planned
            state.num_train_epochs = math.ceil(state.max_steps / self._steps_per_pass)
            state.train_batch_size = size
            state.compute_steps(args, state.max_steps)
        return int(state.max_steps)

    def count_steps(self, first: int, end: int) -> int:
        most = self.count_total_steps(first, end)
        ends = [epoch * self._steps_per_pass // self.epochs_per_pass for epoch in (first, end)]
        return min(ends[1], most) - min(ends[0], most)

    @property
    def _steps_per_pass(self) -> int:
        return int(-(-self.estimator.stream.length // self.optimization.every))

    @property
    def _has_begun(self) -> bool:
        """False in a build whose loss is only being probed, on a batch of the probe's choice."""
        return bool(self._trainer.state.max_steps)

    # Passes over the partitions

    def may_report(self, metric: str) -> bool:
        trainer = self._trainer
        logs_own = internals.prepares_rows(trainer) or is_own_name(type(trainer).__module__)
        return metric.removeprefix("eval_") == "loss" or scoring.has_metrics(trainer) or logs_own

    def direction(self, metric: str) -> Mode | None:
        args, name = self._trainer.args, metric.removeprefix("eval_")
        if name == (args.metric_for_best_model or "").removeprefix("eval_"):
            return "max" if args.greater_is_better else "min"
        words = re.split(r"[\W_]+", name.lower())
        found = [mode for mode, known in _DIRECTIONS.items() if any(map(known.fullmatch, words))]
        return found[0] if len(found) == 1 else None

    def start_pass(self, training: bool) -> None:
        super().start_pass(training)
        self.estimator.stream.means, self.estimator.validation = scoring.Means(), Validation()

    def run(self, visit: Visit, pace: Pace | None = None) -> None:
        if visit.training:
            self._train(visit)
        else:
            self._validate(visit, wants_outputs=False)

    def run_and_predict(self, visit: Visit) -> list[Predicted]:
        return self._validate(visit, wants_outputs=True)

    def _train(self, visit: Visit) -> None:
        hop, training, optimization = visit.hop, self._training, self.optimization
        number, had_ended = hop.epoch // self.epochs_per_pass, optimization.halted
        with (
            self.stepping(True, self.generators),
            self.estimator.computing(),
            training.adding_noise(),
            closing(self._feed.read(self.arrange(visit, wants_outputs=False))) as parts,
        ):
            for _ in training.take((items for items, _ in parts), number):
                if visit.meter and visit.meter.is_due():
                    visit.meter.note(self.read_gauges())
            if not had_ended and (optimization.halted or self.ends_pass(hop)):
                training.end_pass(number)
        self.progress.tally[0] += visit.stored_rows
        is_on_time = hop.last and hop.epoch + 1 == self.num_epochs
        self.progress.stop |= optimization.halted and not is_on_time
        self.settle()

    def read_gauges(self) -> Gauges:
        stream, steps = self.estimator.stream, self._trainer.state.global_step
        losses = stream.means.sums.get("loss", 0), stream.means.weights.get("loss", 0)
        return Gauges(steps, *losses, lambda: stream.latest.get("learning_rate"))

    def plan_steps(self, epochs: range) -> int:
        return self.count_steps(epochs.start, epochs.stop)

    def _validate(self, visit: Visit, wants_outputs: bool) -> list[Predicted]:
        estimator, hop = self.estimator, visit.hop
        if self._has_begun:
            visit = replace(visit, batch_size=self._trainer.args.eval_batch_size)
        self._model.eval()
        validation = estimator.validation
        with (
            self.stepping(False, Generators.seeded(visit.seed("generators"))),
            estimator.computing(),
            closing(self._feed.read(self.arrange(visit, wants_outputs))) as parts,
        ):
            judge = partial(self._judge, wants_outputs)
            predicted = validation.add_partition(estimator, parts, judge, hop.last, self._is_own)
        self.progress.label_counts.setdefault(hop.partition, validation.label_count)
        self.progress.tally[0] += sum(visit.reading.rows.values())
        return self.step.cutter.restore_order(predicted)

    def _judge(self, wants_outputs: bool, inputs: dict[str, Any], rows: int) -> scoring.Judged:
        judge = partial(scoring.judge, self._trainer, rows=rows, wants_outputs=wants_outputs)
        return self.step.skipper.run(judge, inputs, training=False)

    def _ignores_batches(self) -> bool:
        return bool(self._feed.keeps_rows and self.estimator.scores_each_row)

    def results(self, training: bool) -> Logs:
        estimator, trainer = self.estimator, self._trainer
        if training:
            return {"loss": 0.0, **estimator.stream.means.compute()}
        validation, estimator.validation = estimator.validation, Validation()
        if not self._has_begun:
            return dict(validation.means.compute())
        with self._calling_back():
            results = flatten_logs(validation.conclude(trainer, self.rows))
        if not scoring.has_own_evaluation(trainer):
            results = {"loss": math.nan} | results
        if self._metric.startswith("eval_") and self._metric.removeprefix("eval_") in results:
            results[self._metric] = results[self._metric.removeprefix("eval_")]
        return results

    def evaluator(self) -> Any:
        return self.estimator._make_evaluator(self.signature)

    # Hooks

    def begin_training(self) -> None:
        trainer = self._trainer
        if self.estimator.is_sequential and self._sharing.settings.shuffle:
            self._sharing.say(_SHUFFLED)
        planned = self.count_total_steps(0, self.num_epochs)
        if (allowed := self.count_steps(0, self.num_epochs)) < planned:
            self._sharing.say(_CUT_SHORT.format(allowed, planned))
        self._check_room_for_metrics()
        handler, trainer.is_in_train = trainer.callback_handler, True
        handler.optimizer, handler.lr_scheduler = trainer.optimizer, trainer.lr_scheduler
        with self._calling_back():
            fire(trainer, "on_train_begin")
            if trainer.args.eval_on_start:
                draw_loaders_seed()
            self._training.obey_control()

    def _check_room_for_metrics(self) -> None:
        """Refuses a `compute_metrics` that would get a vocabulary's logits for all rows."""
        words = scoring.count_gathered_words(self._trainer)
        if words < LEAST_WORDS:
            return
        with leaving_no_trace(self.estimator):
            collator = self.estimator.collate_fn
            _, labels = collator(read_rows(self.signature, collator, self._sample(self.view, 32)))
        fix = (
            "Give the Trainer preprocess_logits_for_metrics=lambda logits, labels: "
            "logits.argmax(-1), or set batch_eval_metrics=True."
        )
        if are_tokens(labels):
            require_few_logits(
                "compute_metrics", words * labels.shape[1], self._layout.val.rows, fix
            )

    def begin_epoch(self, epoch: int) -> None:
        self._model.train()
        if epoch % self.epochs_per_pass == 0 and not self.optimization.halted:
            with self._calling_back():
                self._training.begin_pass()

    def begin_validation(self) -> None:
        if callable(getattr(self.estimator.optimizer, "eval", None)):  # it is free of a schedule
            self.estimator.optimizer.eval()
            self.settle()

    def end_epoch(self, epoch: int, results: Logs, diverged: bool) -> None:
        trainer, name = self._trainer, self._trainer.args.metric_for_best_model
        if diverged:
            self.end_training()
            return
        if name is not None:
            name = name.removeprefix("eval_")
            if name not in results:
                raise ConfigError(f'metric_for_best_model is "{name}", not in {list(results)}.')
            is_best = internals.note_best_metric(trainer, {f"eval_{name}": results[name]})
            if is_best and trainer.args.load_best_model_at_end and self._held_out:
                self.estimator.best = {n: t.detach().clone() for n, t in self._list_changing()}
        self.optimization.rates.end_epoch(results.get(name or "loss", math.nan))
        with self._calling_back():
            self._training.obey_control()
        self.progress.stop |= trainer.control.should_training_stop and epoch + 1 != self.num_epochs

    def end_training(self) -> None:
        best, self.estimator.best = self.estimator.best, {}
        for name, tensor in self._list_changing():
            if name in best:
                tensor.data.copy_(best[name])
        with self._calling_back():
            fire(self._trainer, "on_train_end")
        self._trainer.is_in_train = False

    def _list_changing(self) -> list[tuple[str, Any]]:
        """The weights that training may change, and that the Trainer would save."""
        trained = {
            id(p) for group in self.estimator.optimizer.param_groups for p in group["params"]
        }
        trained.update(map(id, self._model.buffers()))
        saved = self._model.state_dict(keep_vars=True).items()
        return list(
            {id(tensor): (name, tensor) for name, tensor in saved if id(tensor) in trained}.values()
        )

    @contextmanager
    def _calling_back(self) -> Iterator[None]:
        with self.generators.in_use(), self.estimator.computing():
            yield
        self.settle()

    # The trained model

    def save(self, sample: Sample, scratch: Path) -> tuple[ModelCard, dict[str, bytes]]:
        signature = describe_output(self.estimator, self.signature, sample(CHECK_ROWS))
        with patch.object(self, "signature", signature):
            return super().save(sample, scratch)
