"""Dropout with the masks that TensorFlow's own kernels draw, in a form that XLA runs quickly.

XLA's generator draws other numbers from a seed, and on a CPU it takes as long as the rest of a
small step. So this is TensorFlow's Philox 4x32 (Salmon et al., 2011), in integer operations.
"""

from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf
from tensorflow import bitwise

from cerebro.keras.backends.tensorflow import internals
from cerebro.keras.internals import replacing

_ROUNDS = 10
_FACTORS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_SEEDS_KEY = 0x3EC8F720, 0x02461E29  # with which TensorFlow scrambles a seed

_own_dropout = tf.nn.experimental.stateless_dropout


def drawing_alike() -> AbstractContextManager[None]:
    """Within this, Keras's dropout is traced to draw the same masks with XLA as without."""
    return replacing(tf.nn.experimental, stateless_dropout=_drop_out)


def _drop_out(x: Any, rate: Any, seed: Any, **options: Any) -> Any:
    is_kerases = options.keys() == {"noise_shape"} and options["noise_shape"] is not None
    is_usual = isinstance(rate, float) and 0 < rate < 1 and x.dtype in (tf.float32, tf.float64)
    if not (is_kerases and is_usual and seed.dtype == tf.int32):
        return _own_dropout(x, rate, seed, **options)
    shape = tf.convert_to_tensor(options["noise_shape"], tf.int32)
    kept = _draw_mask(shape, seed, tf.convert_to_tensor(rate, x.dtype))
    scaled = x * tf.convert_to_tensor(1 / (1 - rate), x.dtype)
    dropped = tf.where(kept, scaled, tf.zeros((), x.dtype))
    dropped.set_shape(x.shape)
    return dropped


@tf.function(jit_compile=True, autograph=False)  # type: ignore[untyped-decorator]
def _draw_mask(shape: Any, seed: Any, rate: Any) -> Any:
    """Computes `tf.random.stateless_uniform(shape, seed) >= rate`, from the mantissas alone."""
    is_single, size, zero = rate.dtype == tf.float32, tf.reduce_prod(shape), _wide(0)
    draws, bits, packed = (4, 23, tf.int32) if is_single else (2, 52, tf.int16)
    seed = tf.cast(seed, tf.uint64)
    halves = [each for n in (0, 1) for each in (seed[n], _take_high(seed[n]))]
    mixed = _encrypt(halves, [_wide(each) for each in _SEEDS_KEY])
    blocks = tf.cast(tf.range((size + draws - 1) // draws), tf.uint64)
    words = _encrypt([blocks, zero, *mixed[2:]], mixed[:2])
    if not is_single:
        words = [words[n] * _wide(1 << 32) + _take_low(words[n + 1], 32) for n in (0, 2)]
    least = tf.cast(tf.math.ceil(rate * 2.0**bits), tf.int64)
    kept = [tf.cast(_take_low(word, bits), tf.int64) >= least for word in words]
    # With one result for each block, and a barrier after it, XLA makes one vectorized loop.
    flags = tf.add_n([tf.cast(each, packed) * (1 << 8 * n) for n, each in enumerate(kept)])
    flags = tf.bitcast(internals.add_barrier(flags), tf.int8)
    return tf.reshape(tf.reshape(flags, [-1])[:size], shape) > 0


def _encrypt(words: list[Any], key: list[Any]) -> list[Any]:
    """Applies Philox's rounds. Each word is the low half of a uint64, whatever is above it."""
    for number in range(_ROUNDS):
        first, second = (_take_low(words[2 * n], 32) * _wide(_FACTORS[n]) for n in (0, 1))
        keys = [key[n] + _wide(number * _KEY_STEPS[n]) for n in (0, 1)]
        words = [
            bitwise.bitwise_xor(_take_high(second), bitwise.bitwise_xor(words[1], keys[0])),
            second,
            bitwise.bitwise_xor(_take_high(first), bitwise.bitwise_xor(words[3], keys[1])),
            first,
        ]
    return words


def _take_low(word: Any, bits: int) -> Any:
    return bitwise.bitwise_and(word, _wide((1 << bits) - 1))


def _take_high(word: Any) -> Any:
    return bitwise.right_shift(word, _wide(32))


def _wide(value: int) -> Any:
    return tf.constant(value, tf.uint64)
