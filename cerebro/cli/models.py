"""The trained model that a command's arguments name."""

from argparse import Namespace
from pathlib import Path

from cerebro.cli.show import chosen_trial
from cerebro.errors import ConfigError
from cerebro.jobs.builders import load_builder
from cerebro.tune import load_result
from cerebro.tune.trained import TrainedModel


def model_of(arguments: Namespace) -> TrainedModel:
    builder = load_builder(arguments.estimator, Path.cwd()) if arguments.estimator else None
    result = load_result(arguments.store, arguments.name, builder)
    if result.status == "failed":
        raise ConfigError(f'The search "{result.name}" failed, so it has no model.')
    return chosen_trial(result, arguments.trial)._model
