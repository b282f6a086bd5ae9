"""Reports of steps from within Keras's compiled loops."""

import time
from itertools import pairwise

import keras
import pytest

from cerebro.events import Hop
from tests.keras.test_trainer import BEGIN, Files, trainer_for
from tests.models import tiny
from tests.reference import needs_tensorflow


def train(build, store, reports):
    """Trains one partition of two, and gives the outcome."""
    trainer, files = trainer_for(build, store), Files()
    trainer._report_steps = None if reports is None else lambda _, report: reports.append(report)
    checkpoint = trainer.hop(BEGIN, files).checkpoint
    hop = Hop("1-1", 0, "train", 0, 0, {}, checkpoint, first=True, own_epochs=range(3))
    return trainer.hop(hop, files)


@pytest.fixture(autouse=True)
def always_due(monkeypatch):
    monkeypatch.setattr("cerebro.training.meter.PERIOD_S", 0)
    monkeypatch.setattr("cerebro.training.meter._BRIEF_S", 0)


def test_reports_between_windows_follow_the_schedule_and_change_no_weight(prepared, monkeypatch):
    def build(params):
        rate = keras.optimizers.schedules.PolynomialDecay(0.1, 100, 0.0)
        return tiny(params, optimizer=keras.optimizers.SGD(rate), batch_size=5)

    monkeypatch.setattr("cerebro.data.loading.loader.WINDOW_BYTES", 500)
    reports = []
    outcome = train(build, prepared, reports)
    assert reports or keras.backend.backend() == "tensorflow"  # whose thread looks by the clock
    assert (outcome.report.steps, outcome.report.planned) == (15, 90)
    for report in (*reports, outcome.report):
        assert report.rate == pytest.approx(0.1 - report.steps / 1000)
    unwatched = train(build, prepared, None).checkpoint
    assert outcome.checkpoint.variables_checksum == unwatched.variables_checksum


@needs_tensorflow
def test_one_call_of_a_graph_reports_as_it_goes(prepared, monkeypatch):
    import tensorflow as tf

    def slow_loss(labels, outputs):
        with tf.control_dependencies([tf.py_function(lambda: time.sleep(0.02) or 0, [], "int32")]):
            return 3 + 0 * tf.identity(outputs)[:, 0]

    def build(params):
        optimizer = keras.optimizers.SGD(0.5, gradient_accumulation_steps=3)
        return tiny(params, optimizer=optimizer, loss=slow_loss, batch_size=5, jit_compile=False)

    monkeypatch.setattr("cerebro.keras.backends.tensorflow.loop._LOOK_EVERY_S", 0.005)
    reports = []
    last = train(build, prepared, reports).report
    assert (last.steps, last.planned, last.rate) == (5, 30, 0.5)
    assert reports[0].steps < 5
    assert all(one.steps < other.steps for one, other in pairwise(reports))
    assert reports[0].loss == pytest.approx(3, rel=0.5)  # the sum may be read a batch early
