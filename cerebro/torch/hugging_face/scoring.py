"""A Trainer's loss and metrics: what each batch gives, and their values over many batches."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import EvalPrediction
from transformers.trainer_pt_utils import nested_numpify
from transformers.trainer_utils import denumpify_detensorize

from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.wiring import PADDING
from cerebro.torch.columns.tokens import find_causal
from cerebro.torch.hugging_face import internals
from cerebro.training.evaluation.predicted import mapped
from cerebro.usercode.modules import is_own_name

_TOTALS = ("num_tokens",)  # among TRL's metrics, those that are no means


@dataclass
class Means:
    """Weighted means by name, such as "loss"."""

    sums: dict[str, float] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)

    def add(self, values: Mapping[str, float], weight: float) -> None:
        """Adds a batch's means over so many tokens or rows. Over none they may be NaN."""
        for name, value in values.items() if weight else ():
            self.sums[name] = self.sums.get(name, 0.0) + value * weight
            self.weights[name] = self.weights.get(name, 0.0) + weight

    def compute(self) -> dict[str, float]:
        return {name: total / self.weights[name] for name, total in self.sums.items()}


@dataclass
class Judged:
    """What `prediction_step` gave for one batch.

    Attributes:
        values: The loss and TRL's own metrics, as means over `count` tokens or rows.
        outputs: The model's, with their `labels`, if they were asked for.
        evidence: The arguments of an `EvalPrediction`, if there is a `compute_metrics`.
    """

    values: dict[str, float]
    count: float
    outputs: Any = None
    labels: Any = None
    evidence: dict[str, Any] | None = None


def count_targets(model: Any, inputs: Mapping[str, Any], rows: int) -> int:
    """Counts what a batch's loss is a mean over: the tokens that have labels, or else its rows."""
    labels = inputs.get("shift_labels", inputs.get("labels"))
    if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
        return rows
    if labels.ndim > 1 and "shift_labels" not in inputs and find_causal(model):
        labels = labels[..., 1:]
    return int((labels != PADDING).sum())


def read_own_metrics(trainer: Any, training: bool) -> dict[str, float]:
    """Reads what a TRL trainer has noted of its latest batch."""
    lists = internals.get_own_metrics(trainer, training).items()
    return {name: values[-1] for name, values in lists if values and name not in _TOTALS}


def has_metrics(trainer: Any) -> bool:
    return trainer.compute_metrics is not None and not trainer.args.prediction_loss_only


def has_own_evaluation(trainer: Any) -> bool:
    """Whether the user's `evaluate` judges the outputs, and so needs no labels and no loss."""
    return is_own_name(trainer.evaluate.__module__)


def count_gathered_words(trainer: Any) -> int:
    """Counts the logits for each token that `compute_metrics` gets for all rows at once."""
    args, head = trainer.args, getattr(trainer.model, "get_output_embeddings", lambda: None)()
    generates = getattr(args, "predict_with_generate", False)
    is_reduced = generates or args.batch_eval_metrics or trainer.preprocess_logits_for_metrics
    return getattr(head, "out_features", 0) if has_metrics(trainer) and not is_reduced else 0


def judge(trainer: Any, inputs: dict[str, Any], rows: int, wants_outputs: bool) -> Judged:
    """Validates one batch. Its tensors are left on the device."""
    model, included = trainer.model, trainer.args.include_for_metrics
    count, loss_only = (
        count_targets(model, inputs, rows),
        not (wants_outputs or has_metrics(trainer)),
    )
    with internals.counting_shifted(trainer) if find_causal(model) else nullcontext():
        loss, outputs, labels = trainer.prediction_step(model, dict(inputs), loss_only)
        if loss is None:  # it finds no labels, which a loss of the user's own need not have
            with suppress(ValueError) if has_own_evaluation(trainer) else nullcontext():
                loss = trainer.compute_loss(model, dict(inputs)).mean()
    judged = Judged(read_own_metrics(trainer, training=False), count)
    if loss is not None:
        judged.values["loss"] = float(loss)
    internals.get_own_metrics(trainer, training=False).clear()
    if wants_outputs:
        judged.outputs, judged.labels = to_arrays((outputs, labels))
    if has_metrics(trainer) and outputs is not None:
        judged.evidence = gather_evidence(trainer, outputs, labels)
        if "loss" in included:
            judged.evidence["losses"] = loss.repeat(rows)
        if "inputs" in included:
            main = inputs[getattr(model, "main_input_name", "input_ids")]
            judged.evidence["inputs"] = inputs if trainer.args.batch_eval_metrics else main
    return judged


def gather_evidence(trainer: Any, outputs: Any, labels: Any) -> dict[str, Any]:
    if trainer.preprocess_logits_for_metrics is not None:
        outputs = trainer.preprocess_logits_for_metrics(outputs, labels)
    return {"predictions": outputs} | ({} if labels is None else {"label_ids": labels})


def to_arrays(tensors: Any) -> Any:
    return mapped(lambda each: np.atleast_1d(nested_numpify(each)), tensors)


def add_to_metrics(trainer: Any, evidence: dict[str, Any], is_last: bool) -> dict[str, Any]:
    """Gives `compute_metrics` one batch, under `batch_eval_metrics`. The last gives its values."""
    if "label_ids" not in evidence:
        return {}
    found = trainer.compute_metrics(EvalPrediction(**evidence), compute_result=is_last)
    return name_plainly(found) if is_last else {}


def join_evidence(
    trainer: Any, batches: Sequence[dict[str, Any]], order: Array | None = None
) -> dict[str, Any]:
    """Joins batches' arrays for `compute_metrics`, with their rows in `order`."""
    if not batches:
        return {}
    if not trainer.args.eval_do_concat_batches:
        return {name: [batch[name] for batch in batches] for name in batches[0]}
    return dict(mapped(lambda *parts: join_padded(parts, order), *batches))


def compute_metrics(trainer: Any, evidence: dict[str, Any]) -> dict[str, Any]:
    if "label_ids" not in evidence or trainer.compute_metrics is None:
        return {}
    return name_plainly(trainer.compute_metrics(EvalPrediction(**evidence)))


def average(batches: Iterable[Judged]) -> dict[str, float]:
    means = Means()
    for judged in batches:
        means.add(judged.values, judged.count)
    return means.compute()


def name_plainly(metrics: Mapping[str, Any]) -> dict[str, Any]:
    plain = denumpify_detensorize(dict(metrics))
    return {name.removeprefix("eval_"): value for name, value in plain.items()}


def join_padded(parts: Sequence[Array], order: Array | None = None) -> Array:
    """Joins batches, and pads those of fewer steps with -100, as the Trainer does."""
    steps = {part.shape[1] for part in parts if part.ndim > 1}
    if len(steps) < 2:
        joined = np.concatenate(parts)
    else:
        shape = sum(map(len, parts)), max(steps), *parts[0].shape[2:]
        joined, start = np.full(shape, PADDING, parts[0].dtype), 0
        for part in parts:
            joined[start : start + len(part), : part.shape[1]] = part
            start += len(part)
    return joined[order] if order is not None and len(order) == len(joined) else joined
