"""A PyTorch model together with the way to train it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from cerebro.checks import check_integer, one_of, positive_number
from cerebro.errors import ConfigError
from cerebro.parallel.settings import DataParallel
from cerebro.torch.callbacks import Callback, check_hooks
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
        optimizer: A torch optimizer of the model's parameters, or a list that share them out.
        loss: `fn(outputs, labels)`, such as `nn.CrossEntropyLoss()`. Or "model", for
            `model(**inputs, labels=labels).loss`.
        metrics: A dict of torchmetrics objects by name, or a list, which may hold "accuracy".
        batch_size: Rows in a batch. A partition's last batch may be shorter.
        group_by_length: Whether training batches are made of rows of like length.
        lr_scheduler: A scheduler of the optimizer, or `fn(optimizer, total_steps) -> scheduler`,
            or a list of either. `ReduceLROnPlateau` gets the search's metric.
        scheduler_interval: Whether it steps after each "epoch", or each optimizer "step". By
            default a scheduler steps by epoch, and one that a function makes by step.
        collate_fn: `fn({column: values}) -> (inputs, labels)`, for text, bytes and ragged rows.
        step_fn: In place of `loss`: `fn(model, inputs, labels) -> loss`, `(loss, outputs)`, or
            `(loss, outputs, count)` if the loss is a mean over `count` items, such as tokens.
        augment_fn: `fn(inputs, labels) -> (inputs, labels)`, on each training batch.
        callbacks: A list of `Callback`.
        on_epoch_end: `fn(model, epoch, logs)`, called after the callbacks; epochs count from 0.
        precision: "32", or "bf16" or "16" for automatic mixed precision.
        accumulate_grad_batches: Batches in one optimizer step. A pass's last may have fewer.
        gradient_clip_val: The largest norm of all gradients together.
        compile: Whether to train through `torch.compile`.
        feature_columns: This trial's own, in place of the search's.
        label_columns: Likewise.
        categorical: Features that arrive as int64 codes: a value's place in the training rows'
            vocabulary, from 1, and 0 for any other value.
        standardize: Features that arrive less their training mean, over their deviation.
        truncate: Whether a row that is longer than a fixed input is cut, and not refused.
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
    _means_epochs = False  # whether scheduler_interval="epoch" was given

    model: Any
    optimizer: Any
    loss: Any = None
    metrics: Any = None
    batch_size: int = 32
    group_by_length: bool = False
    lr_scheduler: Any = None
    scheduler_interval: Literal["epoch", "step"] | None = None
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
    categorical: Any = None
    standardize: Any = None
    truncate: bool = False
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
        if not one_of("group_by_length", self.group_by_length, (True, False)):
            del self.group_by_length  # a stored search whose inventory lacks it must still match
        check_integer("accumulate_grad_batches", self.accumulate_grad_batches)
        if self.gradient_clip_val is not None:
            positive_number("gradient_clip_val", self.gradient_clip_val)

    def _loss_parts(self) -> LossParts:
        return LossParts([self.loss, self.step_fn], self.collate_fn, scores_itself(self))

    def _trial_model_class(self) -> Any:
        """The subclass of `TorchTrialModel` that trains it, if it needs one."""
        return None

    def _make_evaluator(self, signature: Any) -> Any:
        """Makes the `Evaluator` that scores it, if `TorchEvaluator` cannot."""
        return None

    def _list_models(self) -> list[Any]:
        """Lists the modules that a step runs."""
        return [self.model]

    def _list_shunned(self) -> list[Any]:
        """Lists what it reaches that is no part of a trial's state."""
        return []

    def _check_loss(self) -> None:
        if (self.loss is None) == (self.step_fn is None):
            raise ConfigError("Estimator needs a loss or a step_fn, and not both.")
        is_function = callable(self.loss) and not isinstance(self.loss, type)
        if not is_function and self.loss not in (None, "model"):
            raise ConfigError(
                f'loss must be such as nn.CrossEntropyLoss(), or "model"; got {self.loss!r}.'
            )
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

        if isinstance(self.optimizer, tuple):
            self.optimizer = list(self.optimizer)
        modules = [each for each in (self.model, self.loss) if isinstance(each, torch.nn.Module)]
        own = {id(parameter) for module in modules for parameter in module.parameters()}
        taken: set[int] = set()
        for optimizer in list_optimizers(self) or [None]:
            if not isinstance(optimizer, torch.optim.Optimizer):
                raise ConfigError(
                    f"optimizer must be such as torch.optim.Adam(model.parameters()); got "
                    f"{self.optimizer!r}."
                )
            closure = inspect.signature(type(optimizer).step).parameters.get("closure")
            if closure and closure.default is closure.empty:
                raise ConfigError(f"{type(optimizer).__name__} needs a closure. Use another.")
            held = {id(p) for group in optimizer.param_groups for p in group["params"]}
            if held - own:
                raise ConfigError(
                    "The optimizer has parameters that are neither the model's nor the loss's. "
                    "Make it from model.parameters(), after the last change to the model's layers."
                )
            if held & taken:
                raise ConfigError(
                    "Two of the optimizers have the same parameter, which each step would change "
                    "twice. Give each parameter to one."
                )
            taken |= held

    def _check_scheduler(self) -> None:
        import torch

        interval = one_of("scheduler_interval", self.scheduler_interval, ("epoch", "step", None))
        if isinstance(self.lr_scheduler, tuple):
            self.lr_scheduler = list(self.lr_scheduler)
        pairs = list_schedulers(self)
        if not pairs and interval == "step":
            raise ConfigError('scheduler_interval="step" needs an lr_scheduler.')
        for optimizer, given in pairs:
            if optimizer not in list_optimizers(self):
                raise ConfigError(
                    "lr_scheduler must be a scheduler of the Estimator's optimizer, or a function "
                    "of (optimizer, total_steps). A list with functions has an entry for each "
                    "optimizer."
                )
            if makes_scheduler(given):
                check_function("lr_scheduler", given, "optimizer", "total_steps")
            if makes_scheduler(given) and interval == "epoch":
                raise ConfigError(
                    "As a function, lr_scheduler is given a number of optimizer steps, so its "
                    'scheduler follows each step. Leave out scheduler_interval="epoch".'
                )
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau
        if interval == "step" and all(isinstance(given, plateau) for _, given in pairs):
            raise ConfigError('ReduceLROnPlateau needs scheduler_interval="epoch".')
        if interval == "epoch":
            self._means_epochs = True
        elif interval is None:
            are_functions = pairs and all(makes_scheduler(given) for _, given in pairs)
            self.scheduler_interval = "step" if are_functions else "epoch"

    def _check_hooks(self) -> None:
        given = self.callbacks or []
        self.callbacks = list(given) if isinstance(given, list | tuple) else [given]  # type: ignore[list-item]
        for callback in self.callbacks:
            if not isinstance(callback, Callback):
                raise ConfigError(
                    f"callbacks must hold cerebro.torch.Callback objects; got {callback!r}. Pass a "
                    "plain function as on_epoch_end."
                )
            check_hooks(callback)
        check_function("collate_fn", self.collate_fn, "columns")
        check_function("step_fn", self.step_fn, "model", "inputs", "labels")
        check_function("augment_fn", self.augment_fn, "inputs", "labels")
        check_function("on_epoch_end", self.on_epoch_end, "model", "epoch", "logs")


def list_optimizers(estimator: Estimator) -> list[Any]:
    given = estimator.optimizer
    return given if isinstance(given, list) else [given]


def list_schedulers(estimator: Estimator) -> list[tuple[Any, Any]]:
    """Lists each scheduler, or function that makes one, after its optimizer; None if it has none.

    A lone function serves every optimizer, and one in a list the optimizer at its position.
    """
    optimizers, given = list_optimizers(estimator), estimator.lr_scheduler
    if not isinstance(given, list):
        given = [given] * (len(optimizers) if makes_scheduler(given) else 1)
    if len(given) != len(optimizers):
        optimizers = [None] * len(given)
    return [
        (optimizer if makes_scheduler(each) else getattr(each, "optimizer", None), each)
        for optimizer, each in zip(optimizers, given, strict=True)
        if each is not None
    ]


def makes_scheduler(given: Any) -> bool:
    return callable(given) and not hasattr(given, "optimizer")


def scores_itself(estimator: Estimator) -> bool:
    """Whether its loss comes of a `step_fn` or of the model, and so needs more than the outputs."""
    return estimator.step_fn is not None or isinstance(estimator.loss, str)
