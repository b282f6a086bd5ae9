"""What a builder returns. Importing this loads neither Keras nor TensorFlow."""

from cerebro.keras.estimator import Estimator

SparkEstimator = Estimator

__all__ = ["Estimator", "SparkEstimator"]
