"""A Trainer's optimizer steps, over one stream of rows that runs on from hop to hop."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from transformers.integrations.neftune import activate_neftune, deactivate_neftune

from cerebro.torch.hugging_face import internals
from cerebro.torch.hugging_face.collating import Item
from cerebro.torch.hugging_face.scoring import Means, count_targets, read_own_metrics
from cerebro.torch.packing.skipper import Skipper
from cerebro.torch.state.generators import Generators
from cerebro.torch.state.optimization import Optimization
from cerebro.torch.tensors import device, on_device


def fire(trainer: Any, event: str) -> None:
    """Calls the Trainer's callbacks."""
    hook = getattr(trainer.callback_handler, event)
    trainer.control = hook(trainer.args, trainer.state, trainer.control)


def draw_loaders_seed() -> None:
    """Draws what a `DataLoader` does as it begins, so that dropout then meets the same numbers."""
    torch.empty((), dtype=torch.int64).random_()


@dataclass
class Stream:
    """Where a trial stands in its rows. It travels.

    Attributes:
        rows: Those that await a full batch.
        batches: Those that await a full step, each with its number of rows.
        draws: Whether making batches draws random numbers. The Trainer's loader is one batch ahead
            of its steps, so then this is too.
        length: The batches in a pass.
        taken: The batches that this pass has trained on.
        means: Of this epoch's loss and TRL's metrics.
        unlogged: Of the loss since the last call of `log`.
        latest: The gradients' norm and the learning rate, in the latest step.
    """

    rows: list[Item] = field(default_factory=list)
    batches: list[tuple[dict[str, Any], int]] = field(default_factory=list)
    draws: bool = False
    length: int = 0
    taken: int = 0
    means: Means = field(default_factory=Means)
    unlogged: Means = field(default_factory=Means)
    latest: dict[str, float] = field(default_factory=dict)


class TrainerOptimization(Optimization):
    """Clips and steps as the Trainer does, between its callbacks."""

    def update(self) -> None:
        estimator: Any = self.estimator
        trainer, optimizer, scale = estimator.trainer, estimator.optimizer, self.scaler.get_scale()
        self.scaler.unscale_(optimizer)
        most = trainer.args.max_grad_norm if trainer.args.max_grad_norm > 0 else math.inf
        norm = torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), most)
        estimator.stream.latest = {"grad_norm": float(norm), "learning_rate": self.rate}
        fire(trainer, "on_pre_optimizer_step")
        self.scaler.step(optimizer)
        self.scaler.update()
        fire(trainer, "on_optimizer_step")
        self.rates.stride = int(self.scaler.get_scale() >= scale)  # an overflow moves no schedule


class Training:
    """Trains through the Trainer's `training_step`.

    A step begins only once all its batches are there, since `num_items_in_batch` counts them all.
    """

    def __init__(
        self, estimator: Any, optimization: Optimization, skipper: Skipper, heeds_stops: bool
    ) -> None:
        self._estimator, self._optimization = estimator, optimization
        self._trainer, self._stream = estimator.trainer, estimator.stream
        self._skipper, self._heeds_stops = skipper, heeds_stops
        args, self._model = self._trainer.args, estimator.model
        if args.torch_compile:
            options = {"backend": args.torch_compile_backend, "mode": args.torch_compile_mode}
            self._model = torch.compile(self._model, **options)

    @property
    def is_paused(self) -> bool:
        """Whether the rest of this pass is passed over."""
        return bool(self._optimization.halted or self._trainer.control.should_epoch_stop)

    @contextmanager
    def adding_noise(self) -> Iterator[None]:
        """Applies NEFTune, if the Trainer has it."""
        alpha, model = self._trainer.neftune_noise_alpha, self._estimator.model
        handle = None if alpha is None else activate_neftune(model, alpha)
        try:
            yield
        finally:
            if handle is not None:
                deactivate_neftune(model, handle)

    def begin_pass(self) -> None:
        fire(self._trainer, "on_epoch_begin")
        draw_loaders_seed()

    def take(self, parts: Iterator[list[Item]], number: int) -> Iterator[None]:
        """Adds rows to the pass of this number, and yields after each step that they fill."""
        stream, size = self._stream, self._estimator.batch_size
        while not self.is_paused:
            before = Generators.current()
            items = next(parts, None)
            if items is None:
                return
            items = list(map(self._estimator.collate_fn.remove_unused, items))
            is_grouped = self._estimator.group_by_length  # so a full batch must stay as it is
            stream.rows = items + stream.rows if is_grouped else stream.rows + items
            if len(stream.rows) >= size:
                self._make_batch()
            stream.draws = stream.draws or not before.are_current()
            if len(stream.batches) >= self._optimization.every + stream.draws:
                self._step(number)
                yield

    def end_pass(self, number: int) -> None:
        """Trains on what is left, in a short batch and a short step."""
        trainer, stream, args = self._trainer, self._stream, self._trainer.args
        if stream.rows and not (args.dataloader_drop_last or self.is_paused):
            self._make_batch()
        while stream.batches and not self.is_paused:
            self._step(number)
        stream.rows, stream.batches, stream.taken = [], [], 0
        fire(trainer, "on_epoch_end")
        self._optimization.halted |= args.max_steps <= 0 and number + 1 >= args.num_train_epochs
        self.obey_control()

    def obey_control(self) -> None:
        """Does what the callbacks have asked for, but the search says when to validate and save."""
        trainer, stream = self._trainer, self._stream
        if trainer.control.should_log and stream.unlogged.sums:
            logs, stream.unlogged = stream.unlogged.compute() | stream.latest, Means()
            trainer.log(logs)
        if trainer.control.should_evaluate:
            draw_loaders_seed()
        trainer.control.should_evaluate = trainer.control.should_save = False
        asked = self._heeds_stops and trainer.control.should_training_stop
        self._optimization.halted |= asked or trainer.state.global_step >= trainer.state.max_steps

    def _make_batch(self) -> None:
        stream, size = self._stream, self._estimator.batch_size
        items, stream.rows = stream.rows[:size], stream.rows[size:]
        stream.batches.append((self._estimator.collate_fn.collate(items), len(items)))

    @contextmanager
    def _skipping_padding(self) -> Iterator[None]:
        """Packs the block's first `compute_loss`, which unlike a whole step can be run again."""
        trainer = self._trainer

        def compute_loss(model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
            stack.close()  # or the trial's state would reach this function

            def compute(given: Any) -> Any:
                return trainer.compute_loss(model, given, *args, **options)

            return self._skipper.run(compute, inputs, training=True)

        with ExitStack() as stack:
            stack.enter_context(patch.object(trainer, "compute_loss", compute_loss))
            yield

    def _step(self, number: int) -> None:
        trainer, stream, every = self._trainer, self._stream, self._optimization.every
        due, stream.batches = stream.batches[:every], stream.batches[every:]
        counts = [count_targets(trainer.model, *each) for each in due]
        loaded = (on_device(batch) for batch, _ in due)
        batches, items = trainer.get_batch_samples(loaded, len(due), device())
        if isinstance(items, torch.Tensor):  # 0 over 0 would spoil the weights
            items = items.clamp(min=1)
        trainer.current_gradient_accumulation_steps, loss = len(batches), 0.0
        fire(trainer, "on_step_begin")
        for position, (inputs, count) in enumerate(zip(batches, counts, strict=True), 1):
            trainer.accelerator.sync_gradients = position == len(batches)
            with self._skipping_padding():
                part = trainer.training_step(self._model, inputs, items)
            loss += part if count else 0.0
            stream.means.add(read_own_metrics(trainer, training=True), count)
            internals.count_work(trainer, inputs)
            if position < len(batches):
                fire(trainer, "on_substep_end")
        self._optimization.pending = len(batches)
        self._optimization.step()
        stream.means.add({"loss": float(loss)}, sum(counts))
        stream.unlogged.add({"loss": float(loss)}, 1)
        stream.taken += len(batches)
        trainer.state.global_step += 1
        trainer.state.epoch = number + min(stream.taken / stream.length, 1)
        fire(trainer, "on_step_end")
        self.obey_control()
