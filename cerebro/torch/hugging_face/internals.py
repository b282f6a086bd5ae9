"""Every use of a private part of transformers, TRL or accelerate. Importing it loads none."""

import copy
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from cerebro.torch.state.placing import upload_frozen
from cerebro.usercode.surroundings import Setting

LOOP_METHODS = (
    *("train", "_inner_training_loop", "_run_epoch", "set_initial_training_values"),
    *("get_train_dataloader", "get_eval_dataloader", "_get_dataloader", "evaluation_loop"),
    *("_prepare_for_training", "_clip_grad_norm", "_maybe_log_save_evaluate"),
)
"""The Trainer's methods whose work Cerebro does, so that an override would never run."""

_MACHINERY = (
    *("model", "model_wrapped", "ref_model", "optimizer", "lr_scheduler"),
    *("train_dataset", "eval_dataset", "accelerator", "gather_function"),
    *("callback_handler", "state", "control", "_memory_tracker", "_metrics"),
    *("_signature_columns", "maybe_activation_offload_context"),
)
_OF_THE_PROCESS = ("distributed_state", "_setup_devices", "_n_gpu")
_GIVING_WAY = ("output_dir", "run_name", "report_to", "hub_token", "disable_tqdm")


def _list_shared_states() -> list[dict[str, Any]]:
    module = sys.modules.get("accelerate.state")
    return (
        [module.PartialState._shared_state, module.AcceleratorState._shared_state] if module else []
    )


def _write_shared_states(states: list[dict[str, Any]]) -> None:
    for shared, state in zip(_list_shared_states(), states or [{}, {}], strict=False):
        shared.clear()
        shared.update(state)


def _read_shared_states() -> list[dict[str, Any]]:
    states = _list_shared_states()
    return [dict(state) for state in states] if any(states) else []


def _write_variable(name: str, value: str | None) -> None:
    os.environ.pop(name, None)
    if value is not None:
        os.environ[name] = value


ACCELERATE_SETTINGS = {
    "accelerate": Setting(_read_shared_states, _write_shared_states),
    **{
        name: Setting(partial(os.getenv, name), partial(_write_variable, name))
        for name in ("ACCELERATE_DYNAMO_BACKEND", "ACCELERATE_DYNAMO_MODE")
    },
}
"""What all of a process's accelerators have in common, such as their precision."""


def reset_accelerate() -> None:
    """Lets the next accelerator have any precision, as the first in a process may."""
    _write_shared_states([])


@contextmanager
def quiet_constructors(module: Any) -> Iterator[None]:
    """Within this, a new Trainer makes no folder, repository or tracker, and sends no telemetry.

    It may also lack an `eval_dataset`, since the search has validation rows.

    Args:
        module: `transformers.trainer`.
    """
    validate, move = module.Trainer._validate_args, module.Trainer._move_model_to_device

    def move_with_one_base(trainer: Any, model: Any, device: Any) -> None:
        upload_frozen(model, device)
        move(trainer, model, device)

    def validate_as_if_with_rows(trainer: Any) -> None:
        with patch.object(trainer, "eval_dataset", ()):
            validate(trainer)

    with (
        patch.object(module.TrainingArguments, "should_save", False),
        patch.object(module.Trainer, "init_hf_repo", lambda *_, **__: None),
        patch.object(module.Trainer, "_validate_args", validate_as_if_with_rows),
        patch.object(module.Trainer, "_move_model_to_device", move_with_one_base),
        patch.object(module, "get_reporting_integration_callbacks", lambda _: []),
        patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True),
    ):
        yield


def place(trainer: Any, device: Any) -> None:
    """Has the Trainer use this one device, and take its model as it is."""
    trainer.args._setup_devices, trainer.args._n_gpu = device, int(device.type == "cuda")
    for state in _list_shared_states():  # with an owner, it equals no other Trainer's
        state.update(device=device, owner=id(trainer))
    trainer.accelerator._models.append(trainer.model)
    trainer._initial_num_input_tokens_seen = 0


def copy_settings(trainer: Any) -> Any:
    """Makes a Trainer that has this one's arguments and functions, and no model, data or state."""
    settings, args = object.__new__(type(trainer)), copy.copy(trainer.args)
    vars(args).update(dict.fromkeys([*_OF_THE_PROCESS, *_GIVING_WAY]))
    vars(settings).update(vars(trainer) | dict.fromkeys(_MACHINERY), args=args)
    return settings


def make_sampler(trainer: Any) -> Any:
    """Calls a subclass's own way to order the rows. Gives None if it has none."""
    if trainer._get_train_sampler.__module__ == "transformers.trainer":
        return None
    return trainer._get_train_sampler()


def list_used_columns(trainer: Any) -> frozenset[str]:
    """Lists the columns that `remove_unused_columns` leaves."""
    trainer._set_signature_columns_if_needed()
    return frozenset(trainer._signature_columns)


def prepares_rows(trainer: Any) -> bool:
    """Whether it tokenizes its data sets itself, as TRL's trainers do."""
    skips = (
        getattr(trainer, name, False) for name in ("_skip_prepare_dataset", "_is_vision_dataset")
    )
    return hasattr(trainer, "_prepare_dataset") and not any(skips)


def get_formatting_function(trainer: Any) -> Any:
    return getattr(trainer, "_formatting_func", None)


def prepare_rows(trainer: Any, rows: list[dict[str, Any]], packing: bool) -> list[dict[str, Any]]:
    """Tokenizes rows as the constructor of a TRL trainer does. It may drop some, or pack them."""
    import datasets

    offered = {
        "processing_class": trainer.processing_class,
        "args": trainer.args,
        "packing": packing,
        "formatting_func": get_formatting_function(trainer),
        "dataset_name": "train",
    }
    taken = inspect.signature(trainer._prepare_dataset).parameters
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset()  # whose maps hash nothing
    options = {name: value for name, value in offered.items() if name in taken}
    return list(trainer._prepare_dataset(stream, **options))


def get_own_metrics(trainer: Any, training: bool) -> dict[str, list[float]]:
    """The lists in which a TRL trainer notes a value for each batch, until it logs their means."""
    by_mode = getattr(trainer, "_metrics", None)
    lists = by_mode.get("train" if training else "eval") if isinstance(by_mode, dict) else None
    return lists if isinstance(lists, dict) else {}


def counting_shifted(trainer: Any) -> Any:
    """A block in which a row's first token is not counted. The Trainer counts it for GPT-2."""
    return patch.object(trainer, "_loss_shifts_labels", True, create=True)


def set_generation_options(trainer: Any) -> None:
    """Gives a `Seq2SeqTrainer` the options that its `evaluate` passes to its `prediction_step`."""
    if hasattr(trainer.args, "generation_max_length"):
        args = trainer.args
        trainer._gen_kwargs = {
            "max_length": args.generation_max_length,
            "num_beams": args.generation_num_beams,
        }


def count_work(trainer: Any, inputs: Any) -> None:
    """Adds a batch to the operations and the tokens that the Trainer's state counts."""
    trainer.state.total_flos += float(trainer.floating_point_ops(inputs))
    trainer._track_num_input_tokens(inputs)


def note_best_metric(trainer: Any, metrics: dict[str, Any]) -> bool:
    """Updates `state.best_metric`. Returns whether these metrics are the best so far."""
    return bool(trainer._determine_best_metric(metrics=metrics, trial=None))
