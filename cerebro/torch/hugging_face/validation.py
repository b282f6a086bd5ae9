"""Validating a Trainer's model partition by partition, and scoring it on other rows."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from transformers.trainer_utils import EvalLoopOutput

from cerebro.data.tensors.decoding import Array
from cerebro.models.signature import Signature
from cerebro.seeds import derive_seed
from cerebro.torch.evaluator import lend_model
from cerebro.torch.hugging_face import scoring
from cerebro.torch.hugging_face.collating import Item
from cerebro.torch.hugging_face.feeding import read_rows
from cerebro.torch.hugging_face.scoring import Judged, Means
from cerebro.torch.hugging_face.training import fire
from cerebro.torch.state.generators import Generators
from cerebro.torch.tensors import on_device, to_numbers
from cerebro.training.evaluation.evaluator import Evaluator
from cerebro.training.evaluation.label_digests import add_counts, count_array
from cerebro.training.evaluation.predicted import Predicted, mapped
from cerebro.training.spec import builders_settings

_NO_METRICS = (
    "runtime",
    "samples_per_second",
    "steps_per_second",
    "epoch",
    "num_input_tokens_seen",
)


@dataclass
class Validation:
    """What one pass over the validation rows has found so far. It travels.

    Attributes:
        means: Of the loss and TRL's metrics.
        evidence: Each batch's arrays for `compute_metrics`.
        numbers: What sorts the rows of those as their data has them.
        metrics: What `compute_metrics` has given, under `batch_eval_metrics`.
        label_count: Of the latest partition.
    """

    means: Means = field(default_factory=Means)
    evidence: list[dict[str, Any]] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    label_count: tuple[int, ...] = ()

    def add_partition(
        self,
        estimator: Any,
        parts: Iterable[tuple[list[Item], list[int]]],
        judge: Callable[[dict[str, Any], int], Judged],
        is_last: bool,
        is_own: bool,
    ) -> list[Predicted]:
        """Validates the batches, and lists the predictions of those that `judge` gives outputs.

        The Trainer's own rows may differ between trials, so the digest tells which is which.
        """
        trainer, drew, held = estimator.trainer, False, None
        counts, predicted = [], []
        for items, numbers in parts:
            before = Generators.current()
            own = zip(numbers, items, strict=True) if is_own else ()
            rows = [(number, dict(item)) for number, item in own if isinstance(item, Mapping)]
            inputs = estimator.collate_fn.collate(items)
            drew = drew or not before.are_current()
            counts.append(_count_labels(inputs.get("labels"), rows))
            if held:
                scoring.add_to_metrics(trainer, held, is_last=False)
            judged = judge(on_device(inputs), len(items))
            fire(trainer, "on_prediction_step")
            self.means.add(judged.values, judged.count)
            if trainer.args.batch_eval_metrics:
                held = judged.evidence
            elif judged.evidence:
                self.evidence.append(scoring.to_arrays(judged.evidence))
                self.numbers += numbers
            if judged.outputs is not None:
                predicted.append(_make_predicted(judged, len(items)))
        if held:
            self.metrics = scoring.add_to_metrics(trainer, held, is_last)
        count = add_counts(counts)
        self.label_count = (count[0], 0, 0) if count and drew else count
        return predicted

    def conclude(self, trainer: Any, rows: int) -> dict[str, Any]:
        """Calls the Trainer's `evaluate`, with these findings in place of a loop over its data."""
        loader: list[Any] = []
        get_loader, loop = trainer.get_eval_dataloader, trainer.evaluation_loop

        def get_eval_dataloader(eval_dataset: Any = None) -> Any:
            is_ours = eval_dataset is None or eval_dataset is trainer.eval_dataset
            return loader if is_ours else get_loader(eval_dataset)

        def evaluation_loop(dataloader: Any, *args: Any, **options: Any) -> Any:
            if dataloader is not loader:
                return loop(dataloader, *args, **options)
            evidence = scoring.join_evidence(trainer, self.evidence, np.argsort(self.numbers))
            found = self.metrics | scoring.compute_metrics(trainer, evidence) | self.means.compute()
            metrics = {f"eval_{name}": value for name, value in found.items()}
            return EvalLoopOutput(*map(evidence.get, ("predictions", "label_ids")), metrics, rows)

        with ExitStack() as stack:
            stack.enter_context(patch.object(trainer, "get_eval_dataloader", get_eval_dataloader))
            stack.enter_context(patch.object(trainer, "evaluation_loop", evaluation_loop))
            if isinstance(trainer.eval_dataset, dict):
                stack.enter_context(patch.object(trainer, "eval_dataset", None))
            found = scoring.name_plainly(trainer.evaluate())
        return {name: value for name, value in found.items() if name not in _NO_METRICS}


def _count_labels(labels: Any, rows: list[tuple[int, dict[str, Any]]]) -> tuple[int, ...]:
    """Rows count by their labels, or else their texts: tokens would tell tokenizers apart."""
    if not isinstance(labels, torch.Tensor):
        texts = ((n, [each for each in row.values() if isinstance(each, str)]) for n, row in rows)
        return (len(rows), sum(derive_seed(n, *own) for n, own in texts), 0) if rows else ()
    count = count_array(to_numbers(labels), None)
    if labels.ndim > (2 if labels.is_floating_point() else 1):  # so many that their sum tells
        return count
    own = ((n, row.get("labels", row.get("label"))) for n, row in rows)
    digest = sum(derive_seed(n, str(np.asarray(label).tolist())) for n, label in own)
    return count._replace(labels=count.labels + digest)


def _make_predicted(judged: Judged, rows: int) -> Predicted:
    """Batches of sequences differ in length, so there each row is an array of its own."""
    labels, nests = judged.labels, (judged.labels, judged.outputs)
    if isinstance(labels, np.ndarray) and labels.dtype.kind != "f" and labels.ndim > 1:
        nests = mapped(lambda array: np.fromiter(array, object, len(array)), nests)
    return Predicted(rows, *nests)


class TrainerEvaluator(Evaluator):
    """Scores rows through the Trainer's `prediction_step` and `compute_metrics`.

    Each batch's `Judged` stands in `logits`, at its first row. A library's loss takes one row at a
    time, so that any selection of rows can be measured. The user's own may need whole batches,
    which a selection then takes or leaves. One that leaves all has NaN for each value.
    """

    def __init__(self, estimator: Any, signature: Signature) -> None:
        self._estimator, self._signature, self._trainer = estimator, signature, estimator.trainer
        takes_batches = estimator.has_own_loss or self._trainer.can_return_loss
        self._size = self._trainer.args.eval_batch_size if takes_batches else 1
        head = getattr(estimator.model, "get_output_embeddings", lambda: None)()
        self._keeps_outputs = head is None and estimator.collate_fn.preparer is None
        self._names: list[str] = []  # of what it has measured

    def predict(self, arrays: list[Array]) -> Predicted:
        estimator, collator = self._estimator, self._estimator.collate_fn
        batches, parts = np.full(len(arrays[0]), None), []
        estimator.model.eval()
        with builders_settings(estimator), Generators.seeded(0).in_use(), estimator.computing():
            rows = read_rows(self._signature, collator, arrays)
            for start in range(0, len(rows), self._size):
                if items := collator.prepare(rows[start : start + self._size]):
                    judged = batches[start] = self._judge(items)
                    parts.append(_make_predicted(judged, len(items)))
                    judged.labels = judged.outputs = None
        nests = [(part.labels, part.outputs) for part in parts] or [(None, None)]
        labels, outputs = mapped(lambda *each: scoring.join_padded(each), *nests)
        loss = scoring.average(filter(None, batches)).get("loss", 0.0)
        return Predicted(len(rows), labels, outputs, logits=batches, other_loss=loss)

    def lend_model(self) -> AbstractContextManager[Any]:
        return lend_model(self._estimator)

    def measure(self, predicted: Predicted) -> dict[str, float]:
        trainer = self._trainer
        if predicted.logits is None:
            values, evidence = self._judge_average(predicted)
        else:
            batches = list(filter(None, predicted.logits))
            if not batches:
                return dict.fromkeys(self._names, math.nan)
            values, evidence = scoring.average(batches), [b.evidence for b in batches if b.evidence]
        if trainer.args.batch_eval_metrics:
            for position, batch in enumerate(evidence, 1):
                values = scoring.add_to_metrics(trainer, batch, position == len(evidence)) | values
        else:
            values = (
                scoring.compute_metrics(trainer, scoring.join_evidence(trainer, evidence)) | values
            )
        self._names = [name for name, value in values.items() if isinstance(value, int | float)]
        return {name: float(values[name]) for name in self._names}

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _judge(self, items: list[Item]) -> Judged:
        inputs = on_device(self._estimator.collate_fn.collate(items))
        judged = scoring.judge(self._trainer, inputs, len(items), self._keeps_outputs)
        judged.evidence = self._convert(judged.evidence)
        return judged

    def _judge_average(self, predicted: Predicted) -> tuple[dict[str, float], list[Any]]:
        """Of several models, the loss is the mean of theirs, and the metrics get mean outputs."""
        self.measures_loss, values = False, {"loss": predicted.other_loss}
        labels, outputs = predicted.labels, predicted.outputs
        if not scoring.has_metrics(self._trainer) or outputs is None:
            return values, []
        if isinstance(labels, np.ndarray) and labels.dtype == object:
            nests = [(outputs[n][None], labels[n][None]) for n in range(predicted.rows)]
        else:
            nests = [(outputs, labels)]
        tensors = (mapped(torch.from_numpy, nest) for nest in nests)
        return values, [self._convert(scoring.gather_evidence(self._trainer, *t)) for t in tensors]

    def _convert(self, evidence: Any) -> Any:
        return evidence if self._trainer.args.batch_eval_metrics else scoring.to_arrays(evidence)
