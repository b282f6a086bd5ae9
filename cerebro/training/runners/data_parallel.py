"""One worker's share of a data-parallel epoch. The leader ends it with the merged model."""

import sys
from collections.abc import Sequence

import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.events import Hop
from cerebro.parallel import rules
from cerebro.parallel.protocol import Done, Merged, Opening, ParameterClient, Push, Ready
from cerebro.parallel.settings import DataParallel
from cerebro.seeds import derive_seed
from cerebro.training import hops
from cerebro.training.built_trial import BuiltTrial
from cerebro.training.runners.base import GroupMember, Runner
from cerebro.training.sidecar import Sidecar
from cerebro.training.trial_model import TrialModel


class ShareRunner(Runner):
    """Runs a share, which is always a group of one."""

    def __init__(self, client: ParameterClient) -> None:
        self._client = client

    def run(self, members: Sequence[GroupMember]) -> None:
        [member] = members
        with member.working():
            member.findings = _train(self._client, member.trial, member.hop)


def _train(client: ParameterClient, trial: BuiltTrial, hop: Hop) -> hops.Findings:
    """Train on the share's partitions. Only the leader has findings."""
    share, parallel, model = hop.share, trial.estimator.data_parallel, trial.model
    assert share is not None
    if parallel is None:
        raise ConfigError("The builder must give a trial the same data_parallel every time.")
    if share.rank:
        client.send(Ready())
        sidecar, values = client.receive().handover
        trial.restore(Sidecar.loads(sidecar), values)
        model.replica().draw_apart(derive_seed(trial.settings.seed, "copy", hop.epoch, share.rank))
    else:
        hops.open_epoch(trial, hop)
        sidecar, values = trial.capture()
        handover = sidecar, values if model.has_callbacks else None
        weights = _flatten(model.replica().trainable())
        client.send(Opening(parallel, weights, trial.server_memory, handover))
        client.receive()
        trial.start_meter(hop)
    stopping, exchange = model.progress.stop, _Exchange(client, model, parallel)
    for partition in share.partitions:
        trial.run(hop, partition, exchange)
    exchange.finish()
    if share.rank:
        return {}
    merged: Merged = client.receive()
    exchange.become(merged)
    trial.server_memory = merged.memory
    return hops.close_training(trial, hop, stopping)


class _Exchange:
    """The `Pace` of a worker's training: it exchanges weights every `sync_every` batches."""

    def __init__(self, client: ParameterClient, model: TrialModel, parallel: DataParallel) -> None:
        self._client = client
        self._model = model
        self._replica = model.replica()
        self._every = self.room = parallel.sync_every or sys.maxsize
        weights = self._replica.trainable()
        self._forms = [(weight.shape, weight.dtype) for weight in weights]
        self._ends = np.cumsum([weight.size for weight in weights], dtype="int64")
        self._sent = _flatten(weights) if parallel.mode == "hogwild" else None
        self._awaiting = False
        self._rows_sent = 0

    def passed(self, batches: int) -> None:
        self.room -= batches
        answered = self._client.has_reply()  # also ends the hop, if the team has broken up
        if not self.room:
            self.room = self._every
            if answered or not self._awaiting:
                self._exchange()

    def finish(self) -> None:
        self._exchange()
        if self._awaiting:
            self._client.receive()
        self._client.send(Done(self._rows_sent, self._replica.averaged(), self._replica.tallies()))

    def become(self, merged: Merged) -> None:
        self._assign(merged.weights)
        self._replica.merge(merged.averaged, merged.tallies)

    def _exchange(self) -> None:
        """`x` is this copy's weights, and `c` the server's, as in `parallel.rules`."""
        rows = self._model.rows - self._rows_sent
        if not rows:
            return
        x, self._rows_sent = _flatten(self._replica.trainable()), self._rows_sent + rows
        if self._sent is None:
            self._client.send(Push(x, rows))
            self._assign(self._client.receive())
            return
        c = self._client.receive() if self._awaiting else None
        self._client.send(Push(x - self._sent, rows))
        if c is not None:
            x = rules.add_change(c, x, self._sent)
            self._assign(x)
        self._sent, self._awaiting = x, True

    def _assign(self, flat: Array) -> None:
        parts = zip(self._forms, np.split(flat, self._ends), strict=False)
        weights = [part.reshape(shape).astype(dtype, copy=False) for (shape, dtype), part in parts]
        self._replica.set_trainable(weights)


def _flatten(weights: list[Array]) -> Array:
    """All in one vector, of float32 unless some are wider."""
    parts = [w.ravel() if w.itemsize > 2 else w.ravel().astype("f4") for w in weights]
    return np.concatenate([np.zeros(0, "float32"), *parts])
