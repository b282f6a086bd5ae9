"""Search spaces, searches and their results. Importing this loads neither TensorFlow nor Spark."""

from cerebro.space.dimensions import (
    hp_choice,
    hp_loguniform,
    hp_qloguniform,
    hp_quniform,
    hp_uniform,
)
from cerebro.tune.result import ModelSelectionResult, load_result
from cerebro.tune.searchers import ASHASearch, GridSearch, PBTSearch, RandomSearch, TPESearch
from cerebro.tune.single import train

__all__ = [
    "ASHASearch",
    "GridSearch",
    "ModelSelectionResult",
    "PBTSearch",
    "RandomSearch",
    "TPESearch",
    "hp_choice",
    "hp_loguniform",
    "hp_qloguniform",
    "hp_quniform",
    "hp_uniform",
    "load_result",
    "train",
]
