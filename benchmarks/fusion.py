"""What horizontal fusion (Wang et al., MLSys 2021) could gain on workloads A and B, at best.

The four learning rates of each shape train as one stacked model, over the same batches. The same
hand-written step, with one model at a time, is the control. Both leave out Keras's own costs.
"""

import os
import time

os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1", TF_CPP_MIN_LOG_LEVEL="2")

import numpy as np
import tensorflow as tf

from benchmarks.workloads import WORKLOADS

STACK = 4
ROUNDS = 15  # the sides take turns, so that a change in the machine's speed falls on both


def dense(x, weights):
    """`x` is a batch, and each weight has the models as its first axis if there are several."""
    for number, (kernel, bias) in enumerate(weights):
        x = tf.matmul(tf.nn.relu(x) if number else x, kernel) + bias
    return x


def grouped(x, kernel):
    """TensorFlow has no gradient of a grouped convolution on a CPU, so the groups go in turn."""
    groups = x.shape[-1] // kernel.shape[2]
    pairs = zip(tf.split(x, groups, -1), tf.split(kernel, groups, -1), strict=True)
    return tf.concat([tf.nn.conv2d(*pair, 1, "VALID") for pair in pairs], -1)


def convolutional(x, weights):
    """The models lie side by side along the channels."""
    for kernel, bias in weights[:2]:
        x = tf.nn.max_pool2d(tf.nn.relu(grouped(x, kernel) + bias), 2, 2, "VALID")
    kernel, bias = weights[2]
    if kernel.shape.rank == 2:
        return tf.reshape(x, (len(x), -1)) @ kernel + bias
    x = tf.transpose(tf.reshape(x, (len(x), 36, STACK, -1)), (2, 0, 1, 3))
    return tf.reshape(x, (STACK, x.shape[1], -1)) @ kernel + bias


def stopwatch(workload, width, batch, models):
    """A function that runs some steps, and gives the seconds of one for each model."""
    lead = (models,) if models > 1 else ()
    shapes = [((*lead, a, b), (*lead, 1, b)) for a, b in ((64, width), (width, width), (width, 10))]
    if workload == "B":
        shapes = [
            ((3, 3, a, models * b), (models * b,)) for a, b in ((3, width), (width, 2 * width))
        ]
        shapes.append(((*lead, 72 * width, 10), (*lead, 1, 10)))
    weights = [[tf.Variable(tf.random.normal(shape, 0, 0.05)) for shape in pair] for pair in shapes]
    flat = tf.nest.flatten(weights)
    moments = [[tf.Variable(tf.zeros_like(weight)) for _ in "mv"] for weight in flat]
    rows, steps = (
        tf.random.normal((4096, *WORKLOADS[workload].shape)),
        100 if workload == "A" else 4,
    )
    labels = tf.one_hot(tf.range(4096) % 10, 10)

    @tf.function
    def loop():
        for _ in tf.range(steps):
            chosen = tf.random.uniform((batch,), 0, 4096, tf.int32)
            with tf.GradientTape() as tape:
                logits = (dense if workload == "A" else convolutional)(
                    tf.gather(rows, chosen), weights
                )
                loss = -tf.reduce_sum(tf.gather(labels, chosen) * tf.nn.log_softmax(logits)) / batch
            for weight, (m, v), slope in zip(flat, moments, tape.gradient(loss, flat), strict=True):
                m.assign_add((slope - m) * 0.1)
                v.assign_add((slope * slope - v) * 0.001)
                weight.assign_sub(1e-4 * m / (tf.sqrt(v) + 1e-7))

    def step_seconds():
        started = time.perf_counter()
        loop()
        return (time.perf_counter() - started) / steps / models

    step_seconds()
    return step_seconds


for name, workload in WORKLOADS.items():
    totals = np.zeros((ROUNDS, 2))
    for width in workload.space["width"]:
        for batch in workload.space["batch"]:
            both = [stopwatch(name, width, batch, models) for models in (1, STACK)]
            rounds = np.array([[side() for side in both] for _ in range(ROUNDS)])
            totals += rounds / batch
            gain = np.median(rounds[:, 0] / rounds[:, 1])
            print(f"{name}, width {width}, batch {batch}: {gain:.2f} times the speed")
    low, gain, high = np.percentile(totals[:, 0] / totals[:, 1], (25, 50, 75))
    print(f"{name} as a whole: {gain:.2f} times (quartiles {low:.2f} and {high:.2f})", flush=True)
