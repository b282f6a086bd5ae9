"""The Estimator that stands for a `transformers.Trainer`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import transformers
from accelerate.utils import convert_outputs_to_fp32
from torch.utils.data import SequentialSampler
from transformers import Trainer
from transformers.trainer_utils import align_special_tokens

from cerebro.checks import listed
from cerebro.data.sources.tables import is_instance
from cerebro.errors import ConfigError
from cerebro.models.signature import Signature
from cerebro.torch.columns import tokens
from cerebro.torch.estimator import Estimator
from cerebro.torch.hugging_face import internals
from cerebro.torch.hugging_face.collating import Collator
from cerebro.torch.hugging_face.training import Stream
from cerebro.torch.hugging_face.trial_model import TrainerTrialModel
from cerebro.torch.hugging_face.validation import TrainerEvaluator, Validation
from cerebro.torch.tensors import device
from cerebro.training.estimator import LossParts
from cerebro.training.evaluation.evaluator import Evaluator
from cerebro.usercode.bytecode import named_values
from cerebro.usercode.modules import is_own_name

_ONE_DEVICE = "Each trial trains on one worker's device at a time. Leave it out"
_REFUSED = {
    "deepspeed": _ONE_DEVICE,
    "fsdp": _ONE_DEVICE,
    "parallelism_config": _ONE_DEVICE,
    "auto_find_batch_size": "Set per_device_train_batch_size, or search over it",
    "debug": "Call train() yourself to debug, and leave it out of a search",
}
_REPORTERS = (
    *("transformers.integrations", "transformers.utils.notebook"),
    "transformers.trainer_jit_checkpoint",
)
_PLAIN_LOSSES = ("Trainer", "SFTTrainer")  # whose compute_loss never compares a batch's rows
_PLAIN_SAMPLERS = (type(None), SequentialSampler)
_LOSS_ARGUMENTS = ("label_smoothing_factor", "loss_type", "loss_weights", "beta", "label_smoothing")


class TrainerEstimator(Estimator):
    """A Trainer, set up as its `train` would set it up.

    `trainer` is a slot, so an inventory of the build passes by its data sets and its accelerator.

    Attributes:
        settings: A copy of the Trainer with only its arguments and functions, for that inventory.
        on_events: Its callbacks, likewise.
        is_sequential: Whether it asks for its rows in their order.
        best: The best validation's weights, under `load_best_model_at_end`.
    """

    __slots__ = ("trainer",)

    collate_fn: Collator

    def __init__(self, trainer: Any) -> None:
        _refuse_what_cannot_hop(trainer)
        _remove_reporters(trainer)
        internals.place(trainer, device())
        internals.set_generation_options(trainer)
        _set_up_model(trainer)
        trainer.create_optimizer()
        self.trainer, args = trainer, trainer.args
        self.settings = internals.copy_settings(trainer)
        self.on_events = trainer.callback_handler.callbacks
        self.model, self.optimizer = trainer.model, trainer.optimizer
        self.collate_fn, self.callbacks = Collator(trainer), []
        _remove_added_ends(trainer, self.collate_fn)
        self.batch_size = args.train_batch_size
        self.accumulate_grad_batches = args.gradient_accumulation_steps
        self.group_by_length = args.train_sampling_strategy == "group_by_length"
        self.is_sequential = args.train_sampling_strategy == "sequential"
        self.is_sequential |= internals.make_sampler(trainer) is not None
        if trainer.lr_scheduler is not None:
            vars(self)["lr_scheduler"] = trainer.lr_scheduler
        self.scheduler_interval, self.cache_frozen = "step", False
        self.compile = bool(args.torch_compile)
        self.stream, self.validation = Stream(), Validation()
        self.best: dict[str, Any] = {}
        if trainer.accelerator.native_amp:
            self.precision = "16" if trainer.accelerator.mixed_precision == "fp16" else "bf16"

    def step_fn(self, model: Any, inputs: Any, labels: Any) -> Any:
        """Gives the loss of a batch as validation has it."""
        with self.computing():
            return self.trainer.prediction_step(model, dict(inputs), True)[0]

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Has the model compute in the Trainer's precision, as accelerate does for good."""
        accelerator = self.trainer.accelerator
        if not accelerator.native_amp:
            yield
            return
        forward = convert_outputs_to_fp32(accelerator.autocast()(self.model.forward))
        with patch.object(self.model, "forward", forward):
            yield

    @property
    def has_own_loss(self) -> bool:
        """Whether the user's code computes the loss."""
        methods = ("compute_loss", "prediction_step")
        overrides = any(is_own_name(getattr(self.trainer, name).__module__) for name in methods)
        return overrides or self.trainer.compute_loss_func is not None

    @property
    def scores_each_row(self) -> bool:
        """Whether validation is known to give the same results over any batches of the rows."""
        trainer, args = self.trainer, self.trainer.args
        sees_batches = args.batch_eval_metrics or not args.eval_do_concat_batches
        if self.has_own_loss or sees_batches or "loss" in args.include_for_metrics:
            return False
        is_plain = type(trainer).compute_loss.__qualname__.partition(".")[0] in _PLAIN_LOSSES
        return is_plain and not trainer.can_return_loss and tokens.scores_each_row(self.model)

    def lr_scheduler(self, optimizer: Any, total_steps: int) -> Any:
        """Makes the Trainer's scheduler. One that it was given takes this method's place."""
        self.trainer.create_scheduler(num_training_steps=total_steps)
        return self.trainer.lr_scheduler

    def _make_evaluator(self, signature: Signature) -> Evaluator:
        return TrainerEvaluator(self, signature)

    def _loss_parts(self) -> LossParts:
        trainer = self.trainer
        settings = [getattr(trainer.args, name, None) for name in _LOSS_ARGUMENTS]
        loss = [type(trainer).compute_loss, trainer.compute_loss_func, settings]
        return LossParts(loss, None, self.has_own_loss)

    def _own_datasets(self) -> tuple[Any, Any] | None:
        trainer = self.trainer
        return (
            None if trainer.train_dataset is None else (trainer.train_dataset, trainer.eval_dataset)
        )

    def _list_models(self) -> list[Any]:
        reference = getattr(self.trainer, "ref_model", None)
        return [self.model] if reference is None else [self.model, reference]

    def _list_shunned(self) -> list[Any]:
        """Lists what training does not change, and what belongs to the worker."""
        trainer, args = self.trainer, self.trainer.args
        shunned = [trainer.eval_dataset, trainer.processing_class]
        shunned.append(getattr(trainer.data_collator, "tokenizer", None))
        if not getattr(args, "sync_ref_model", False):
            shunned.append(getattr(trainer, "ref_model", None))
        if hasattr(trainer.compute_metrics, "__code__") and not args.batch_eval_metrics:
            named = named_values(trainer.compute_metrics).values()  # those of `evaluate` hold locks
            shunned += [each for each in named if type(each).__module__.startswith("evaluate")]
        return [each for each in shunned if each is not None]

    def _trial_model_class(self) -> type:
        return TrainerTrialModel


def _refuse_what_cannot_hop(trainer: Any) -> None:
    args = trainer.args
    if not hasattr(args, "activation_checkpointing"):
        raise ConfigError(
            f"To search a Trainer takes transformers 5.23 or later; this is "
            f"{transformers.__version__}. Upgrade it, or return a cerebro.torch.Estimator."
        )
    if trainer.state.global_step:
        raise ConfigError(
            "The builder has trained its Trainer already. Return it without calling train()."
        )
    for name, fix in _REFUSED.items():
        if getattr(args, name, None):
            raise ConfigError(f"A Trainer with {name} cannot be searched. {fix}.")
    if trainer.is_model_parallel:
        raise ConfigError(f"The model's device_map spreads it over several devices. {_ONE_DEVICE}.")
    if args.train_sampling_strategy == "batch_rebalance":
        raise ConfigError(
            'train_sampling_strategy="batch_rebalance" evens out the work of several devices, and '
            'a trial has one. Use "group_by_length".'
        )
    if args.optim.endswith("lomo"):
        raise ConfigError(f'optim="{args.optim.value}" steps within accelerate. Use another.')
    overridden = [
        name
        for name in internals.LOOP_METHODS
        if hasattr(Trainer, name)
        and getattr(getattr(trainer, name), "__func__", None) is not getattr(Trainer, name)
    ]
    if type(internals.make_sampler(trainer)) not in _PLAIN_SAMPLERS:
        overridden.append("_get_train_sampler")
    if overridden:
        raise ConfigError(
            f"{type(trainer).__name__} overrides {listed(overridden)}, which would never run, "
            "since the search makes the batches and runs the loop. Move that work to the "
            "data_collator, compute_loss, training_step, prediction_step, evaluate or a callback."
        )


def _remove_reporters(trainer: Any) -> None:
    """Removes the library's callbacks that print, track or save. The search does all of those."""
    for callback in list(trainer.callback_handler.callbacks):
        kind = type(callback)
        prints = kind.__name__ in ("ProgressCallback", "PrinterCallback")
        if kind.__module__.startswith(_REPORTERS) or (prints and not is_own_name(kind.__module__)):
            trainer.remove_callback(callback)


def _remove_added_ends(trainer: Any, collator: Collator) -> None:
    """Gives the validation rows their texts as they were, for a Scorer.

    TRL has added the end-of-sequence token to them, so no generated answer would equal its label.
    """
    split = "train_dataset" if trainer.eval_dataset is None else "eval_dataset"
    dataset, processor = getattr(trainer, split), trainer.processing_class
    end = getattr(getattr(processor, "tokenizer", processor), "eos_token", None)
    is_indexed = is_instance(dataset, "datasets", "Dataset")
    if not (collator.preparer and collator.used and end and is_indexed):
        return
    names = {"completion", "chosen", "rejected", getattr(trainer.args, "dataset_text_field", "")}
    names -= collator.used
    texts = [name for name, kind in dataset.features.items() if name in names and _is_text(kind)]

    def remove(*columns: list[str]) -> dict[str, list[str]]:
        pairs = zip(texts, columns, strict=True)
        return {name: [text and text.removesuffix(end) for text in each] for name, each in pairs}

    if texts:
        setattr(trainer, split, dataset.map(remove, input_columns=texts, batched=True))


def _is_text(feature: Any) -> bool:
    return getattr(feature, "dtype", None) in ("string", "large_string")


def _set_up_model(trainer: Any) -> None:
    args, model = trainer.args, trainer.model
    if args.use_liger_kernel:
        from transformers.integrations.liger import apply_liger_kernel

        apply_liger_kernel(model, args.liger_kernel_config)
    if args.activation_checkpointing:
        options = dict(args.activation_checkpointing_kwargs or {})
        own = {name: options.pop(name) for name in ("every_n_layers", "offload") if name in options}
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)(options or None, **own)
    processor = trainer.processing_class
    if hasattr(model, "config") and hasattr(
        getattr(processor, "tokenizer", processor), "eos_token"
    ):
        align_special_tokens(model, processor)
