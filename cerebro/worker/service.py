"""Carrying out the driver's orders, and telling whose fault an error is."""

import contextlib
import os
import sys
from collections.abc import Callable
from queue import SimpleQueue
from typing import NamedTuple

from cerebro.data.feed import Feed
from cerebro.errors import ConfigError, DataError, StoreError
from cerebro.keras.trainer import Trainer
from cerebro.storage.search_folder import SearchFolder
from cerebro.usercode.tracebacks import users_traceback
from cerebro.worker import messages
from cerebro.worker.line import Line
from cerebro.worker.messages import FromCentre, HopDone, HopError, RunHop


class _Search(NamedTuple):
    folder: SearchFolder
    feed: Feed
    trainer: Trainer


class Service:
    def __init__(
        self, send: Callable[[object], None], from_centre: SimpleQueue[FromCentre]
    ) -> None:
        self._send = send
        self._from_centre = from_centre
        self._search: _Search | None = None

    def handle(self, order: object) -> HopDone | HopError | None:
        match order:
            case messages.OpenSearch():
                self._open(order)
            case messages.CloseSearch() if self._search:
                self._search.feed.close()
                self._search.trainer.forget_all()
                self._search = None
            case messages.ForgetTrial() if self._search:
                self._search.trainer.forget(order.trial)
            case RunHop():
                return self._run(order)
        return None

    def _open(self, order: messages.OpenSearch) -> None:
        with contextlib.suppress(OSError):  # relative paths then mean what they do on the driver
            os.chdir(order.cwd)
        sys.path.extend(entry for entry in order.path if entry not in sys.path)
        feed = Feed(order.folder.store, order.blueprint.layout, order.reading)
        trainer = Trainer(order.blueprint, order.folder.store, feed)
        self._search = _Search(order.folder, feed, trainer)

    def _run(self, order: RunHop) -> HopDone | HopError:
        assert self._search is not None
        folder, feed, trainer = self._search
        attempt, files = order.hop.attempt, _HopFiles(folder, order)
        feed.keep_only(order.held)
        share = order.hop.share
        line = Line(share, self._send, self._from_centre) if share else None
        try:
            outcome, seconds = trainer.run(order.hop, files, line)
            unstored = files.settle([outcome.checkpoint.variables, outcome.checkpoint.sidecar])
        except StoreError as error:
            return HopError(attempt, str(error), None)
        except ConfigError as error:
            return HopError(attempt, str(error), "config")
        except DataError as error:
            return HopError(attempt, str(error), "data")
        except BaseException as error:  # sys.exit in a builder is that trial's error too
            return HopError(attempt, users_traceback(error), "code")
        return HopDone(attempt, outcome, seconds, unstored)


class _HopFiles:
    """The store, overlaid with files that travel through the driver instead."""

    def __init__(self, folder: SearchFolder, order: RunHop) -> None:
        self._folder = folder
        self._durable = order.durable
        self._given = order.files
        self._made: dict[str, bytes] = {}

    def read(self, file: str) -> bytes:
        return self._given[file] if file in self._given else self._folder.read(file)

    def write(self, file: str, content: bytes) -> None:
        if self._durable:
            self._folder.write(file, content)
        else:
            self._made[file] = content

    def settle(self, checkpoint: list[str]) -> dict[str, bytes]:
        """The new files that the driver must hold."""
        if self._durable:
            for file in set(checkpoint).intersection(self._given):
                self._folder.write(file, self._given[file])
        return self._made
