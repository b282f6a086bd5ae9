"""The trained model that a command's arguments name."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from cerebro.cli.show import trial_of
from cerebro.jobs.builders import load_builder
from cerebro.tune import load_result
from cerebro.tune.trained import TrainedModel


def model_of(arguments: Namespace) -> TrainedModel:
    builder = load_builder(arguments.estimator, Path.cwd()) if arguments.estimator else None
    model = trial_of(load_result(arguments.store, arguments.name, builder), arguments.trial)._model
    if builder is None:
        model._bundle = replace(model._bundle, no_builder="Pass it: --estimator model.py:build")
    return model
