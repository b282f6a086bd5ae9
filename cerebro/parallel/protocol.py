"""What the copies of a trial and its parameter server say to each other in one epoch."""

from dataclasses import dataclass
from typing import Any, Protocol

from cerebro.data.tensors.decoding import Array
from cerebro.parallel.settings import DataParallel


class ParameterClient(Protocol):
    """A copy's connection to the parameter server. Each method raises once the team breaks up."""

    def send(self, message: object) -> None: ...
    def receive(self) -> Any: ...

    def has_reply(self) -> bool: ...


@dataclass(frozen=True)
class Opening:
    """The leader's first message, with the state that the epoch starts from.

    `handover` is what its callbacks made of the model as the epoch began.
    """

    settings: DataParallel
    weights: Array
    memory: list[Array]
    handover: Any


@dataclass(frozen=True)
class Ready:
    """The first message of each worker but the leader."""


@dataclass(frozen=True)
class Start:
    """The reply to all at once, so that a worker which is slow to build is not an epoch behind."""

    handover: Any


@dataclass(frozen=True)
class Push:
    """A copy's trainable weights after `rows` more rows. The reply is the weights to go on from.

    Under `hogwild` it is their change instead, and the reply is the central model.
    """

    weights: Array
    rows: int


@dataclass(frozen=True)
class Done:
    """The rest of a copy's state: what is to be `averaged` by rows, and its metrics' `tallies`."""

    rows: int
    averaged: list[Array]
    tallies: list[Any]


@dataclass(frozen=True)
class Merged:
    """The state that the epoch ends with. It goes to the leader, once all are done."""

    weights: Array
    memory: list[Array]
    averaged: list[Array]
    tallies: list[list[Any]]  # of each copy
