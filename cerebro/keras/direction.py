"""Whether the evaluation metric exists, and whether more or less of it is better."""

from typing import Any

from cerebro.checks import listed, suggestion
from cerebro.errors import ConfigError
from cerebro.events import Mode, Settings
from cerebro.keras import internals


def reported_name(metric: str, names: list[str]) -> str:
    """`metric` as the model reports it; "val_loss" is taken for "loss"."""
    for name in (metric, metric.removeprefix("val_")):
        if name in names:
            return name
    raise ConfigError(
        f'evaluation_metric is "{metric}", but the model reports {listed(names)}.'
        f"{suggestion(metric, names)} Use one of those, or add it to the Estimator's metrics."
    )


def mode_of(model: Any, settings: Settings, shapes: dict[str, Any]) -> Mode:
    """Only a loss, or one of Keras's own metrics, has a direction that is certain."""
    name = reported_name(settings.metric, list(shapes))
    if shapes[name]:
        raise ConfigError(
            f'evaluation_metric "{name}" has shape {shapes[name]}, and trials are ranked by one '
            'number. Average it, as in F1Score(average="macro").'
        )
    if settings.mode:
        return settings.mode
    if name == "loss" or name in [tracker.name for tracker in internals.loss_trackers(model)]:
        return "min"
    metric = internals.reported_metrics(model).get(name)
    if type(metric).__module__.startswith("keras.") and internals.direction_of(metric):
        return "max" if internals.direction_of(metric) == "up" else "min"
    raise ConfigError(
        f'Cerebro cannot tell whether a higher or a lower "{name}" is better, and will not guess. '
        'Pass mode="max" or mode="min" to the search.'
    )
