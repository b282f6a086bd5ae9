"""All that a framework must implement."""

import copy
import io
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np

from cerebro.data.tensors.wiring import Port
from cerebro.errors import Damaged
from cerebro.layout import sum_over_epochs
from cerebro.models.artifact import average_outputs
from cerebro.models.card import CHECK_ROWS_FILE, ModelCard
from cerebro.models.check_rows import CHECK_ROWS, CheckRows
from cerebro.training.binding import Binding, describe_output
from cerebro.training.evaluation.evaluator import Evaluator
from cerebro.training.evaluation.predicted import Predicted
from cerebro.training.framework import Framework, Weight
from cerebro.training.meter import Gauges
from cerebro.training.runners.base import Runner
from cerebro.training.serving.base import LoadedMember, Serving
from cerebro.training.spec import build_again
from cerebro.training.trial_model import Replica, TrialModel
from cerebro_numpy import Estimator, Linear


class NumpyEvaluator(Evaluator):
    def __init__(self, model):
        self.model = model

    def predict(self, arrays):
        return Predicted(len(arrays[0]), arrays[1].reshape(-1, 1), self.model.predict(arrays[0]))

    def lend_model(self):
        return nullcontext(self.model)

    @np.errstate(all="ignore")
    def measure(self, predicted):
        y, outputs = predicted.labels.reshape(-1, 1), predicted.outputs
        loss, hits = self.model.losses(outputs, y).mean(dtype="f8"), outputs.round() == y
        return {"loss": float(loss), "accuracy": float(hits.mean())}


class NumpyTrialModel(TrialModel, Replica):
    def __init__(self, estimator, layout):
        self.estimator, self.model, self.epoch = estimator, estimator.model, 0
        self.layout = layout
        binding, output = Binding(estimator, layout), Port("output", (1,), "float32")
        binding.inputs([Port("input", self.model.weights[0].shape[:1], "float32")], 0)
        loss = describe_output(output, "binary" if self.model.sigmoid else "elementwise")
        super().__init__(estimator, binding.outputs([output], [loss], lambda wires: wires[0]))
        self.has_callbacks = bool(estimator.on_epoch_end or estimator.on_batch_end)
        self.start_pass(True)

    def capture(self):
        extras = {"rng": self.estimator.rng, "notes": self.model.notes, "epoch": self.epoch}
        values = {"weights": self.model.weights, "optimizer": self.estimator.velocity}
        return copy.deepcopy((extras, values))

    def restore(self, extras, values):
        self.estimator.rng, self.model.notes = extras["rng"], extras["notes"]
        self.epoch = extras["epoch"]
        if values is not None:
            self.inherit(extras, values)

    def inherit(self, extras, values):
        self.model.weights, self.estimator.velocity = [*values["weights"]], [*values["optimizer"]]

    def metric_shapes(self):
        return {"loss": (), "accuracy": ()}

    def direction(self, metric):
        return "min" if metric == "loss" else "max"

    def start_pass(self, training):
        self.progress.tally = np.zeros(3)  # rows, and the sums of their losses and hits

    @np.errstate(all="ignore")
    def run(self, visit, pace=None):
        for x, y in visit.batches():
            y = y.reshape(-1, 1)
            predicted = self.estimator.step(x, y) if visit.training else self.model.predict(x)
            losses, hits = self.model.losses(predicted, y), predicted.round() == y
            self.progress.tally += len(x), losses.sum(dtype="f8"), hits.sum()
            if visit.training:
                self._call(self.estimator.on_batch_end, self.epoch, self.progress.batches)
            self.progress.batches += 1
            if pace:
                pace.passed(1)
            if visit.meter and visit.meter.is_due():
                visit.meter.note(self.read_gauges())

    def read_gauges(self):
        rows, losses, _ = self.progress.tally.tolist()
        return Gauges(self.progress.batches, losses, rows, lambda: self.estimator.lr)

    def plan_steps(self, epochs):
        size = self.estimator.batch_size
        counts = [epoch.batches(size) for epoch in self.layout.train.in_batches(size).epochs]
        return sum_over_epochs(counts, epochs) if self.view.keeps_all else None

    def evaluator(self):
        return NumpyEvaluator(self.model)

    @property
    def rows(self):
        return int(self.progress.tally[0])

    def results(self, training):
        _, loss, accuracy = (self.progress.tally / max(self.rows, 1)).tolist()
        return {"loss": loss, "accuracy": accuracy}

    def begin_epoch(self, epoch):
        self.epoch = epoch

    def end_epoch(self, epoch, results, diverged):
        if not diverged:
            self._call(self.estimator.on_epoch_end, epoch, self.progress.logs)

    def end_training(self):
        self._call(self.estimator.on_train_end)

    def _call(self, hook, *arguments):
        if hook:
            self.model.stop_training = False
            hook(self.model, *arguments)
            self.progress.stop |= self.model.stop_training

    def save(self, sample, scratch):
        x, file = sample(CHECK_ROWS)[0], io.BytesIO()
        np.savez(file, *self.model.weights, sigmoid=self.model.sigmoid)
        rows = CheckRows([x], [self.model.predict(x)])
        card = ModelCard(self.signature, self.estimator.batch_size, framework="numpy")
        return card, {"model.npz": file.getvalue(), CHECK_ROWS_FILE: rows.dumps()}

    @property
    def native(self):
        return self.model

    def replica(self):
        return self

    def trainable(self):
        return self.model.get_weights()

    def set_trainable(self, weights):
        self.model.weights = [weight.copy() for weight in weights]

    def averaged(self):
        return self.estimator.velocity

    def tallies(self):
        return [self.progress.tally]

    def merge(self, averaged, tallies):
        self.estimator.velocity = [array.astype("f4") for array in averaged]
        self.progress.tally = sum(tally for (tally,) in tallies)

    def draw_apart(self, seed):
        self.estimator.rng = np.random.default_rng(seed)


class LoadedNumpy(LoadedMember):
    def __init__(self, member):
        if member.model_file is None:  # it is damaged, but the builder and the checkpoint are not
            model = build_again(member, "its file is damaged").model
            model.weights = member.read_weights()
        else:
            stored = np.load(io.BytesIO(member.model_file))
            model = Linear(sigmoid=bool(stored["sigmoid"]), seed=0)
            model.weights = [stored["arr_0"], stored["arr_1"]]
        rows = member.read_check_rows()
        if rows.inputs and not rows.agree([model.predict(rows.inputs[0])]):
            raise Damaged(f"Trial {member.trial}'s model does not predict as it did.")
        self.native = model

    def make_forward(self):
        return lambda arrays, batch_rows: [self.native.predict(arrays[0])]

    def make_evaluator(self):
        return NumpyEvaluator(self.native)


class NumpyServing(Serving):
    file_suffix = ".npz"

    def load(self, member):
        return LoadedNumpy(member)

    def combine(self, models, signatures, weights):
        return SimpleNamespace(
            folds=models, predict=lambda x: average_outputs([m.predict(x) for m in models], weights)
        )


class Numpy(Framework, Runner):
    name, estimator, serving = "numpy", Estimator, NumpyServing()

    def make_group_key(self, trial):
        return trial.estimator.group

    def run(self, members):
        super().run(members)
        for member in members:
            if member.hop.kind == "train":
                member.findings["alone"] = member.trial.estimator.alone

    @contextmanager
    def building(self, seed):
        before = np.random.get_state()
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            np.random.set_state(before)

    def trial_model(self, estimator, layout, num_epochs, sharing):
        return NumpyTrialModel(estimator, layout)

    def initial_weights(self, estimator, layout):
        return [Weight(weight, True) for weight in estimator.model.weights]


FRAMEWORK = Numpy()
