"""The trial, and its model, that a command's arguments name."""

from argparse import Namespace
from pathlib import Path

from cerebro.errors import ConfigError
from cerebro.jobs.builders import load_builder
from cerebro.tune import ModelSelectionResult, load_result
from cerebro.tune.trained import TrainedModel
from cerebro.tune.trial import Trial, get_trained_model


def choose_trial(result: ModelSelectionResult, number: int | None) -> Trial:
    if number is None:
        return result.best_trial
    if number not in range(len(result.trials)):
        raise ConfigError(f"--trial must be from 0 to {len(result.trials) - 1}; got {number}.")
    return result.trials[number]


def choose_model(arguments: Namespace) -> TrainedModel:
    builder = load_builder(arguments.estimator, Path.cwd()) if arguments.estimator else None
    result = load_result(arguments.store, arguments.name, builder)
    if result.status == "failed":
        raise ConfigError(f'The search "{result.name}" failed, so it has no model.')
    return get_trained_model(choose_trial(result, arguments.trial))
