"""What a builder returns. Importing this loads neither Keras nor TensorFlow."""

from cerebro.keras.estimator import Estimator
from cerebro.keras.tuner.adapter import from_keras_tuner
from cerebro.parallel.settings import DataParallel

SparkEstimator = Estimator

__all__ = ["DataParallel", "Estimator", "SparkEstimator", "from_keras_tuner"]
