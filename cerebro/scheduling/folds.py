"""What a cross-validated trial's folds add up to."""

import math
from collections.abc import Sequence
from typing import Any

from cerebro.events import Logs
from cerebro.scheduling.trial import Epoch, TrialRecord
from cerebro.seeds import derive_seed


def mean_epoch(folds: Sequence[TrialRecord]) -> Epoch:
    """The trial's latest epoch. A fold that its callback has ended counts as it last stood."""
    epochs = [fold.epochs[-1] for fold in folds]
    latest = max(folds, key=lambda fold: len(fold.epochs)).epochs[-1]
    return Epoch(
        list(latest.trained),
        list(latest.validated),
        mean_logs([epoch.logs for epoch in epochs]),
        mean([epoch.score for epoch in epochs]),
        max(epoch.at for epoch in epochs),
        sum(epoch.val_rows or 0 for epoch in epochs),
        f"{derive_seed(0, *(epoch.row_set or '' for epoch in epochs)):08x}",
    )


def mean(scores: Sequence[float | None]) -> float:
    return sum(math.nan if score is None else score for score in scores) / len(scores)


def mean_logs(logs: Sequence[Logs]) -> Logs:
    """The mean of each value that all folds have as a number, or as equally many numbers."""
    means = {name: _mean([each.get(name) for each in logs]) for name in logs[0]}
    return {name: value for name, value in means.items() if value is not None}


def _mean(values: Sequence[Any]) -> Any:
    if all(isinstance(value, int | float) for value in values):
        return mean(values)
    if all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [_mean(items) for items in zip(*values, strict=True)]
    return None
