"""Labels that are tokens: which output each belongs to, and what a causal model is taught."""

from collections.abc import Mapping
from typing import Any

import torch

from cerebro.data.tensors.wiring import PADDING
from cerebro.errors import ConfigError


def find_causal(module: Any) -> Any:
    """Finds a transformers model that predicts each next token: the module, or one within it."""
    if not is_transformers(module) or "config" not in vars(module):
        found = map(find_causal, module.children())
        return next((each for each in found if each is not None), None)
    is_decoder = not getattr(module.config, "is_encoder_decoder", False)
    return module if is_decoder and hasattr(type(module), "generate") else None


def is_transformers(module: Any) -> bool:
    """Whether it is a transformers model, or a peft model around one."""
    return hasattr(getattr(module, "config", None), "model_type")


def scores_each_row(model: Any) -> bool:
    """Whether its loss is transformers' own, and has no term that balances a batch's experts."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    is_librarys = type(model).forward.__module__.startswith("transformers.")
    return is_librarys and not getattr(model.config, "output_router_logits", False)


def are_tokens(labels: Any) -> bool:
    return isinstance(labels, torch.Tensor) and labels.ndim == 2 and not labels.is_floating_point()


def get_input_ids(inputs: Any) -> Any:
    ids = inputs.get("input_ids") if isinstance(inputs, Mapping) else inputs
    return ids if are_tokens(ids) else None


def shift(labels: Any) -> Any:
    """Gives each step the label of the next, as a causal model's own loss does."""
    return torch.cat([labels[:, 1:], torch.full_like(labels[:, :1], PADDING)], 1)


def shift_if_repeated(inputs: Any, labels: Any) -> Any:
    """Shifts labels that repeat the inputs, since a right loss must. Others have been shifted."""
    ids = get_input_ids(inputs)
    if ids is None or ids.shape != labels.shape:
        return labels
    return torch.where(((labels == ids) | (labels == PADDING)).all(), shift(labels), labels)


def fit_steps(outputs: Any, labels: Any) -> tuple[Any, Any]:
    """Lines up a causal model's logits with its shifted labels.

    A step may have cut off the last logits, and a learnt prompt adds some at the start.
    """
    steps = labels.shape[1]
    if outputs.shape[1] == steps - 1:
        return outputs, labels[:, :-1]
    return outputs[:, -steps:], labels


def check_taught_tokens(ids: Any, gradient: Any) -> None:
    """Refuses a loss that teaches a causal model another token than the next.

    The token that a step is taught is the one whose logit has the lowest `gradient`.
    """
    if ids is None or gradient.ndim != 3 or len(gradient) != len(ids):
        return
    if gradient.shape[1] != ids.shape[1] and gradient.shape[2] == ids.shape[1]:
        gradient = gradient.transpose(1, 2)  # as torch's cross-entropy takes them
    if gradient.shape[1] < ids.shape[1]:
        return
    lowest, taught = gradient[:, -ids.shape[1] :].min(-1)

    def teaches(tokens: Any) -> bool:
        compared = (lowest < 0) & (tokens != PADDING)
        return bool(compared.any() and (taught == tokens)[compared].all())

    if teaches(shift(ids)):
        return
    if teaches(ids):
        raise ConfigError(
            "The labels equal the inputs of a causal language model, and the loss does not shift "
            'them, so the model would learn to copy each token. Pass loss="model", which shifts '
            "them, or make each label the token that follows."
        )
    if teaches(shift(shift(ids))):
        raise ConfigError(
            "The labels are shifted twice, so the model would learn the token after the next. A "
            "causal language model's own loss shifts them itself: give it labels that equal its "
            "inputs, with -100 for those that do not count."
        )
