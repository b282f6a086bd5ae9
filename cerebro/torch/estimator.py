"""A PyTorch model together with the way to train it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from cerebro.checks import check_integer, one_of, positive_number
from cerebro.errors import ConfigError
from cerebro.parallel.settings import DataParallel
from cerebro.torch.callbacks import Callback
from cerebro.training.estimator import (
    BaseEstimator,
    LossParts,
    check_common_options,
    check_function,
)


@dataclass(kw_only=True, eq=False)
class Estimator(BaseEstimator):
    """What a builder returns for one trial.

    Args:
        model: An `nn.Module`. It gets one group of columns as `model(x)`, and a dict as keywords.
        optimizer: A torch optimizer of the model's parameters.
        loss: `fn(outputs, labels)`, such as `nn.CrossEntropyLoss()`.
        metrics: A dict of torchmetrics objects by name, or a list, which may hold "accuracy".
        batch_size: Rows in a batch. A partition's last batch may be shorter.
        lr_scheduler: A scheduler of the optimizer. `ReduceLROnPlateau` gets the search's metric.
        scheduler_interval: Whether it steps after each "epoch", or each optimizer "step".
        collate_fn: `fn({column: values}) -> (inputs, labels)`, for text, bytes and ragged rows.
        step_fn: In place of `loss`: `fn(model, inputs, labels) -> loss` or `(loss, outputs)`.
        augment_fn: `fn(inputs, labels) -> (inputs, labels)`, on each training batch.
        callbacks: A list of `Callback`.
        on_epoch_end: `fn(model, epoch, logs)`, called after the callbacks; epochs count from 0.
        precision: "32", or "bf16" or "16" for automatic mixed precision.
        accumulate_grad_batches: Batches in one optimizer step. An epoch's last may have fewer.
        gradient_clip_val: The largest norm of all gradients together.
        compile: Whether to train through `torch.compile`.
        feature_columns: This trial's own, in place of the search's.
        label_columns: Likewise.
        row_filter: A `pyarrow.compute.Expression`. The trial trains and is validated on the rows
            for which it is true.
        sample_weight_column: Weights each row's loss, in training and in validation.
        class_weight: A dict from labels to weights of the loss, in training only.
        data_parallel: A `DataParallel`, to train on all workers at once instead of hopping.
        cache_frozen: Whether a worker may compute a `Frozen` part once for each row. That may
            round differently from plain training; False gives the same bits.

    >>> def build(params):
    ...     model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
    ...     return Estimator(model=model, loss=nn.CrossEntropyLoss(), metrics=["accuracy"],
    ...                      optimizer=torch.optim.AdamW(model.parameters(), params["lr"]))
    """

    framework: ClassVar[str] = "torch"

    model: Any
    optimizer: Any
    loss: Any = None
    metrics: Any = None
    batch_size: int = 32
    lr_scheduler: Any = None
    scheduler_interval: Literal["epoch", "step"] = "epoch"
    collate_fn: Callable[[dict[str, Any]], Any] | None = None
    step_fn: Callable[[Any, Any, Any], Any] | None = None
    augment_fn: Callable[[Any, Any], Any] | None = None
    callbacks: Sequence[Callback] | None = None
    on_epoch_end: Callable[[Any, int, dict[str, Any]], object] | None = None
    precision: Literal["32", "bf16", "16"] = "32"
    accumulate_grad_batches: int = 1
    gradient_clip_val: float | None = None
    compile: bool = False
    feature_columns: Any = None
    label_columns: Any = None
    row_filter: Any = None
    sample_weight_column: str | None = None
    class_weight: Mapping[Any, float] | None = None
    data_parallel: DataParallel | None = None
    cache_frozen: bool = True

    def __post_init__(self) -> None:
        import torch

        if not isinstance(self.model, torch.nn.Module):
            raise ConfigError(f"Estimator's model must be an nn.Module; got {self.model!r}.")
        check_common_options(self)
        self._check_loss()
        self._check_optimizer()
        self._check_scheduler()
        self._check_hooks()
        one_of("precision", self.precision, ("32", "bf16", "16"))
        one_of("compile", self.compile, (True, False))
        one_of("cache_frozen", self.cache_frozen, (True, False))
        check_integer("accumulate_grad_batches", self.accumulate_grad_batches)
        if self.gradient_clip_val is not None:
            positive_number("gradient_clip_val", self.gradient_clip_val)

    def _loss_parts(self) -> LossParts:
        return LossParts([self.loss, self.step_fn], self.collate_fn, self.step_fn is not None)

    def _check_loss(self) -> None:
        if (self.loss is None) == (self.step_fn is None):
            raise ConfigError("Estimator needs a loss or a step_fn, and not both.")
        if self.loss is not None and (not callable(self.loss) or isinstance(self.loss, type)):
            raise ConfigError(f"loss must be such as nn.CrossEntropyLoss(); got {self.loss!r}.")
        if getattr(self.loss, "reduction", None) == "none":
            raise ConfigError('The loss must give one number, but it has reduction="none".')
        weighted = self.sample_weight_column or self.class_weight
        if weighted and not hasattr(self.loss, "reduction"):
            raise ConfigError(
                "sample_weight_column and class_weight need each row's loss, so the loss must be "
                "an object with a reduction, such as nn.CrossEntropyLoss()."
            )

    def _check_optimizer(self) -> None:
        import torch

        if not isinstance(self.optimizer, torch.optim.Optimizer):
            raise ConfigError(
                f"optimizer must be such as torch.optim.Adam(model.parameters()); got "
                f"{self.optimizer!r}."
            )
        closure = inspect.signature(type(self.optimizer).step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise ConfigError(f"{type(self.optimizer).__name__} needs a closure. Use another.")
        modules = [each for each in (self.model, self.loss) if isinstance(each, torch.nn.Module)]
        own = {id(parameter) for module in modules for parameter in module.parameters()}
        if any(id(p) not in own for group in self.optimizer.param_groups for p in group["params"]):
            raise ConfigError(
                "The optimizer has parameters that are neither the model's nor the loss's. Make it "
                "from model.parameters(), after the last change to the model's layers."
            )

    def _check_scheduler(self) -> None:
        import torch

        one_of("scheduler_interval", self.scheduler_interval, ("epoch", "step"))
        scheduler, by_step = self.lr_scheduler, self.scheduler_interval == "step"
        if scheduler is None and by_step:
            raise ConfigError('scheduler_interval="step" needs an lr_scheduler.')
        if scheduler is not None and getattr(scheduler, "optimizer", None) is not self.optimizer:
            raise ConfigError("lr_scheduler must be a scheduler of the Estimator's optimizer.")
        if by_step and isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise ConfigError('ReduceLROnPlateau needs scheduler_interval="epoch".')

    def _check_hooks(self) -> None:
        given = self.callbacks or []
        self.callbacks = list(given) if isinstance(given, list | tuple) else [given]  # type: ignore[list-item]
        for callback in self.callbacks:
            if not isinstance(callback, Callback):
                raise ConfigError(
                    f"callbacks must hold cerebro.torch.Callback objects; got {callback!r}. Pass a "
                    "plain function as on_epoch_end."
                )
        check_function("collate_fn", self.collate_fn, "columns")
        check_function("step_fn", self.step_fn, "model", "inputs", "labels")
        check_function("augment_fn", self.augment_fn, "inputs", "labels")
        check_function("on_epoch_end", self.on_epoch_end, "model", "epoch", "logs")
