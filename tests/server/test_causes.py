"""A failure's cause, out of the errors that Keras and TensorFlow really raise."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

from cerebro.server.causes import extract_cause
from cerebro.usercode.tracebacks import users_traceback


def wrong_input():
    keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])(np.zeros((2, 5)))


def wrong_shape():
    keras.layers.Lambda(lambda x: keras.ops.reshape(x, (3, 7)))(np.zeros((2, 5)))


def in_a_graph():
    tf.function(lambda at: tf.gather([1, 2], at))(tf.constant(5))


@tf.function
def while_tracing():
    return tf.ones(2) + tf.ones(3)


def with_lists():
    raise ValueError("The widths [[16, 32], [8]] do not fit.")


def from_another():
    try:
        {}["width"]
    except KeyError as error:
        raise RuntimeError("No width.\nGive one.") from error


@pytest.mark.parametrize(
    ("fail", "pattern"),
    [
        (wrong_input, r"ValueError: Input 0 .* is incompatible .* shape \(2, 5\)"),
        (wrong_shape, r"InvalidArgumentError: Input to reshape is a tensor with 10 values.*\]"),
        (in_a_graph, r"InvalidArgumentError: indices = 5 is not in \[0, 2\)"),
        (while_tracing, r"ValueError: Dimensions must be equal, but are 2 and 3 .*\[3\]\."),
        (with_lists, r"ValueError: The widths \[\[16, 32\], \[8\]\] do not fit\."),
        (from_another, r"RuntimeError: No width\. Give one\."),
    ],
)
def test_the_cause_is_the_message_without_what_surrounds_it(fail, pattern):
    with pytest.raises((ValueError, RuntimeError, tf.errors.OpError)) as caught:
        fail()
    traceback = users_traceback(caught.value)
    assert re.fullmatch(pattern, extract_cause(traceback))
    assert re.fullmatch(f"It failed: {pattern}", extract_cause(f"It failed:\n{traceback}"))


def test_a_long_message_is_cut():
    assert extract_cause("word " * 1000) == "word " * 60 + "…"
