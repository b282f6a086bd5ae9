"""A pass's metrics, whose state carries over partitions and workers."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from cerebro.checks import listed
from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.events import Logs, Mode
from cerebro.torch.binding import find_task
from cerebro.torch.columns.classifying import EitherScale, kind_of, reshape_for
from cerebro.torch.estimator import Estimator
from cerebro.torch.tensors import device, to_numbers
from cerebro.training.travel.kinds import is_within
from cerebro.training.trial_model import flatten_logs

_MERGES = {  # by the name of a state's `dist_reduce_fx`; each takes the copies' states, stacked
    "dim_zero_sum": lambda states: states.sum(0),
    "dim_zero_max": lambda states: states.amax(0),
    "dim_zero_min": lambda states: states.amin(0),
}
_JOINED = "dim_zero_cat"
_COUNTING = ["torchmetrics.classification"]
_BY_ROW = [*_COUNTING, "torchmetrics.regression", "torchmetrics.text"]
_ADDING_FLOATS = ["torchmetrics.classification.hinge", "torchmetrics.classification.ranking"]


class Accuracy:
    """The share of labels that are predicted, for users who have no torchmetrics."""

    higher_is_better = True

    def __init__(self, binary: bool, ignore_index: int) -> None:
        self._binary, self._ignore_index = binary, ignore_index
        self.reset()

    def reset(self) -> None:
        self.metric_state = {"counts": torch.zeros(2, dtype=torch.int64, device=device())}

    def update(self, outputs: Any, labels: Any) -> None:
        if self._binary:
            hits, counted = (outputs > 0.5) == labels, torch.ones_like(labels, dtype=torch.bool)
        else:
            hits, counted = outputs.argmax(1) == labels, labels != self._ignore_index
        self.metric_state["counts"] += torch.stack([(hits & counted).sum(), counted.sum()])

    def compute(self) -> Any:
        hits, count = self.metric_state["counts"].double()
        return hits / count


class Metrics:
    """The Estimator's metrics by name. `objects` is their whole state."""

    def __init__(self, estimator: Estimator) -> None:
        self._task, self._from_logits = find_task(estimator.loss)
        self._ignore_index = getattr(estimator.loss, "ignore_index", -100)
        self._classifies = self._task in ("sparse", "binary")
        given = estimator.metrics or {}
        if not hasattr(given, "items"):
            given = given if isinstance(given, list | tuple) else [given]
            names = [_make_name(metric) for metric in given]
            if len(set(names)) < len(names):
                raise ConfigError(f"The metrics {listed(names)} need distinct names. Pass a dict.")
            given = dict(zip(names, given, strict=True))
        checked = {id(metric): self._prepare(name, metric) for name, metric in given.items()}
        self.objects = {name: checked[id(metric)] for name, metric in given.items()}
        self._kinds = {name: kind_of(metric) for name, metric in self.objects.items()}
        if estimator.data_parallel:
            _require_merges(self.objects)

    def find_owner(self, name: str) -> Any:
        """The metric of this name, or else one that may give it as an entry of a dict."""
        owners = (each for own, each in self.objects.items() if name.startswith(f"{own}_"))
        modules = (each for each in owners if isinstance(each, torch.nn.Module))
        return self.objects.get(name, next(modules, None))

    def direction(self, name: str) -> Mode | None:
        higher = getattr(self.find_owner(name), "higher_is_better", None)
        return "min" if name == "loss" or higher is False else "max" if higher else None

    def reset(self) -> None:
        for metric in self.objects.values():
            metric.reset()

    def check(self, outputs: Any, labels: Any, batch_size: int | None = None) -> tuple[Any, Any]:
        """The outputs and labels as the metrics take them. Refuses what they cannot judge."""
        if self.objects and outputs is None:
            raise ConfigError(
                "There are metrics, so step_fn must return (loss, outputs), or under "
                'loss="model" the model must return logits.'
            )
        if isinstance(outputs, torch.Tensor) and isinstance(labels, torch.Tensor):
            outputs = outputs.detach().float() if outputs.is_floating_point() else outputs
            outputs, labels = self._make_comparable(outputs, labels, batch_size)
        own = any(isinstance(metric, Accuracy) for metric in self.objects.values())
        if own and not self._can_judge(outputs, labels):
            raise ConfigError(
                '"accuracy" needs one of torch\'s cross-entropy losses, or outputs of shape '
                "(rows, classes) and a class number a row. Use a torchmetrics object."
            )
        return outputs, labels

    def update(self, outputs: Any, labels: Any, batch_size: int | None = None) -> None:
        """Adds a batch, or with `batch_size` several that have been joined."""
        if isinstance(labels, torch.Tensor) and not labels.numel():  # all were padding
            return
        logits = outputs
        if self.objects:
            outputs, labels = self.check(outputs, labels, batch_size)
        for name in {id(each): name for name, each in self.objects.items()}.values():
            metric, kind = self.objects[name], self._kinds[name] if self._classifies else None
            if type(metric).__name__ == "Perplexity" and logits.ndim == 2:  # it takes sequences
                metric.update(logits.detach().float()[None], labels[None])
            else:
                metric.update(reshape_for(kind, outputs, labels), labels)

    @property
    def ignore_batches(self) -> bool:
        """Whether they are known to give the same result, however the rows are cut into batches."""
        others = [type(each) for each in self.objects.values() if not isinstance(each, Accuracy)]
        return all(
            self._classifies and is_within(cls, _COUNTING) and not is_within(cls, _ADDING_FLOATS)
            for cls in others
        )

    @property
    def are_by_row(self) -> bool:
        """Whether they are known to give the same result, to rounding, for rows in any order."""
        others = [each for each in self.objects.values() if not isinstance(each, Accuracy)]
        is_listing = any(getattr(each, "multidim_average", "") == "samplewise" for each in others)
        return not is_listing and all(is_within(type(each), _BY_ROW) for each in others)

    @contextmanager
    def without_validation(self) -> Iterator[None]:
        """Turns off torchmetrics' checks of each batch's values, which wait for the device.

        That is safe under a cross-entropy loss, whose labels are known to be classes.
        """
        parts = [part for metric in self.objects.values() for part in _list_parts(metric)]
        checking = [p for p in parts if self._classifies and getattr(p, "validate_args", False)]
        for part in checking:
            part.validate_args = False
        try:
            yield
        finally:
            for part in checking:
                part.validate_args = True

    def results(self) -> Logs:
        return flatten_logs(
            {name: _make_plain(each.compute()) for name, each in self.objects.items()}
        )

    def tallies(self) -> list[Any]:
        """Each state as an array, or as a list of them, for a data-parallel epoch's leader."""
        states = [part.metric_state[name] for part, name in self._states()]
        return [[*map(to_numbers, s)] if isinstance(s, list) else to_numbers(s) for s in states]

    def merge(self, tallies: list[list[Any]]) -> None:
        """Takes the state over all rows, from the `tallies` of each copy."""
        for (part, name), copies in zip(self._states(), zip(*tallies, strict=True), strict=True):
            state, how = part.metric_state[name], _name_reduction(part, name)
            if how == _JOINED:
                state[:] = [torch.tensor(each, device=device()) for own in copies for each in own]
            else:
                state.copy_(_MERGES[how](torch.stack([*map(torch.tensor, copies)])))

    def read_sums(self) -> dict[str, Array]:
        """Gives the states of each metric that has only sums, as one flat array."""
        sums = {}
        for name, metric in self.objects.items():
            places = [(part, key) for part in _list_parts(metric) for key in part.metric_state]
            if places and all(_name_reduction(*place) == "dim_zero_sum" for place in places):
                states = [part.metric_state[key].flatten().cpu().double() for part, key in places]
                sums[name] = torch.cat(states).numpy()
        return sums

    def measure_sums(self, sums: Mapping[str, Array]) -> Logs:
        """Gives the results of those metrics that `sums` has, as `read_sums` gives them."""
        found = {}
        for name in (name for name in self.objects if name in sums):
            self.objects[name].reset()
            parts = _list_parts(self.objects[name])
            states = [state for part in parts for state in part.metric_state.values()]
            values = torch.from_numpy(sums[name]).split([state.numel() for state in states])
            for state, own in zip(states, values, strict=True):
                state.copy_(own.view_as(state))
            with warnings.catch_warnings(action="ignore"):  # that it has had no update
                found[name] = _make_plain(self.objects[name].compute())
        return flatten_logs(found)

    def _states(self) -> list[tuple[Any, str]]:
        parts = {id(part): part for metric in self.objects.values() for part in _list_parts(metric)}
        return [(part, name) for part in parts.values() for name in part.metric_state]

    def _can_judge(self, outputs: Any, labels: Any) -> bool:
        """Whether it is certain which class an output stands for."""
        if not (isinstance(outputs, torch.Tensor) and isinstance(labels, torch.Tensor)):
            return False
        numbered = labels.ndim == 1 and not labels.is_floating_point()
        return self._classifies or (numbered and outputs.ndim == 2)

    def _make_comparable(
        self, outputs: Any, labels: Any, batch_size: int | None
    ) -> tuple[Any, Any]:
        """Probabilities and class numbers. Left to torchmetrics, each batch would be guessed at."""
        if self._task == "sparse":
            return outputs.softmax(1), labels.argmax(
                1
            ) if labels.ndim == outputs.ndim else labels.long()
        if outputs.shape[1:] in ((), (1,)) and labels.shape[1:] in ((), (1,)):
            outputs, labels = outputs.flatten(), labels.flatten()
        if self._task != "binary":
            return outputs, labels
        if self._from_logits and batch_size:  # a sigmoid rounds otherwise at a vector's end
            outputs = torch.cat([batch.sigmoid() for batch in outputs.split(batch_size)])
        elif self._from_logits:
            outputs = outputs.sigmoid()
        return outputs, (labels > 0.5).long()

    def _prepare(self, name: str, metric: Any) -> Any:
        if name == "loss":
            raise ConfigError('No metric may be named "loss".')
        if isinstance(metric, str) and metric == "accuracy":
            return Accuracy(self._task == "binary", self._ignore_index)
        if not isinstance(metric, torch.nn.Module) or not hasattr(metric, "compute"):
            raise ConfigError(f'A metric is "accuracy" or a torchmetrics object; got {metric!r}.')
        metric = metric.to(device())
        return EitherScale(metric) if kind_of(metric) and not self._classifies else metric


def _make_name(metric: Any) -> str:
    """Such as "binary_auroc" for a `BinaryAUROC`."""
    name = metric if isinstance(metric, str) else type(metric).__name__
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def _make_plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _make_plain(each) for key, each in value.items()}
    return (
        [*map(_make_plain, value)]
        if isinstance(value, list | tuple)
        else torch.as_tensor(value).tolist()
    )


def _list_parts(metric: Any) -> list[Any]:
    """The metric, and those that it wraps or is composed of."""
    modules = metric.modules() if isinstance(metric, torch.nn.Module) else [metric]
    return [each for each in modules if hasattr(each, "metric_state")]


def _name_reduction(part: Any, state: str) -> str:
    """The name of the function that combines a state. Those of Cerebro's own metrics are sums."""
    if not hasattr(part, "_reductions"):
        return "dim_zero_sum"
    return str(getattr(part._reductions[state], "__name__", None))


def _require_merges(metrics: dict[str, Any]) -> None:
    for name, metric in metrics.items():
        for part in _list_parts(metric):
            for key, state in part.metric_state.items():
                if _name_reduction(part, key) not in (
                    [_JOINED] if isinstance(state, list) else _MERGES
                ):
                    raise ConfigError(
                        f'The workers of a data-parallel trial cannot combine the metric "{name}". '
                        'Each of its states must have the dist_reduce_fx "sum", "max", "min" or, '
                        'for a list, "cat". Use a Scorer in its place.'
                    )
