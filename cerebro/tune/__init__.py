"""Search spaces, searches and their results. Importing this loads neither TensorFlow nor Spark."""

from cerebro.data.splitting.splitters import Holdout, KFold
from cerebro.space.dimensions import (
    hp_choice,
    hp_loguniform,
    hp_qloguniform,
    hp_quniform,
    hp_uniform,
)
from cerebro.tune.result import ModelSelectionResult, load_result
from cerebro.tune.searchers import ASHASearch, GridSearch, PBTSearch, RandomSearch, TPESearch
from cerebro.tune.shortcuts import train
from cerebro.usercode.scorer import Scorer

__all__ = [
    "ASHASearch",
    "GridSearch",
    "Holdout",
    "KFold",
    "ModelSelectionResult",
    "PBTSearch",
    "RandomSearch",
    "Scorer",
    "TPESearch",
    "hp_choice",
    "hp_loguniform",
    "hp_qloguniform",
    "hp_quniform",
    "hp_uniform",
    "load_result",
    "train",
]
