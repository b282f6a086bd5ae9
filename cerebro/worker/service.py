"""Carrying out the driver's orders, and telling whose fault an error is."""

import contextlib
import faulthandler
import os
import sys
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import NamedTuple

from cerebro.data.loading.loader import DataLoader
from cerebro.errors import ConfigError, DataError, StoreError
from cerebro.events import Checkpoint
from cerebro.storage.checkpoint_files import read_checkpoint_file
from cerebro.storage.search_folder import SearchFolder
from cerebro.training.trainer import Trainer
from cerebro.usercode.tracebacks import users_traceback
from cerebro.worker import messages
from cerebro.worker.messages import (
    FromParameterServer,
    HopDone,
    HopError,
    HopHalted,
    HopReply,
    RunHop,
)
from cerebro.worker.parameter_client import RemoteParameterClient

_UNANSWERED_S = 1.5


class _Search(NamedTuple):
    """What a worker keeps of the search that is open."""

    folder: SearchFolder
    loader: DataLoader
    trainer: Trainer
    hop_timeout_s: float | None


class Service:
    """Carries out the driver's orders, one at a time."""

    def __init__(
        self, send: Callable[[object], None], from_server: SimpleQueue[FromParameterServer]
    ) -> None:
        self._send = send
        self._from_server = from_server
        self._search: _Search | None = None

    def handle(self, order: object) -> HopReply | None:
        """Carry out an order, and return the reply. Only a hop has one."""
        match order:
            case messages.OpenSearch():
                self._open(order)
            case messages.CloseSearch() if self._search:
                self._search.loader.close()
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
        loader = DataLoader(order.folder.store, order.spec.layout, order.reading)
        trainer = Trainer(order.spec, order.folder, loader)
        self._search = _Search(order.folder, loader, trainer, order.hop_timeout_s)

    def _run(self, order: RunHop) -> HopReply:
        assert self._search is not None
        folder, loader, trainer, timeout_s = self._search
        attempt, files = order.hop.attempt, _HopFiles(folder, order)
        loader.keep_only(order.partitions)
        share = order.hop.share
        client = RemoteParameterClient(share, self._send, self._from_server) if share else None
        try:
            with _exiting_after(timeout_s):
                outcome, seconds = trainer.run(order.hop, files, client)
                unstored = files.finish(list(outcome.checkpoint.checksums))
        except StoreError as error:
            return HopHalted(attempt, error)
        except ConfigError as error:
            return HopError(attempt, str(error), "config")
        except DataError as error:
            return HopError(attempt, str(error), "data")
        except BaseException as error:  # sys.exit in a builder is that trial's error too
            return HopError(attempt, users_traceback(error), "code")
        return HopDone(attempt, outcome, seconds, unstored)


@contextlib.contextmanager
def _exiting_after(timeout_s: float | None) -> Iterator[None]:
    """Writes the stack to the worker's log and exits, a little after the hop has timed out.

    The driver normally acts first. This is for native code that does not release the GIL, and so
    keeps the worker from answering.
    """
    if timeout_s is not None:
        faulthandler.dump_traceback_later(min(timeout_s, 1e9) + _UNANSWERED_S, file=2, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


class _HopFiles:
    """The store, overlaid with files that travel through the driver instead."""

    def __init__(self, folder: SearchFolder, order: RunHop) -> None:
        self._folder = folder
        self._durable = order.durable
        self._given = order.files
        self._made: dict[str, bytes] = {}

    def read(self, checkpoint: Checkpoint, file: str) -> bytes:
        return read_checkpoint_file(self._folder, checkpoint, file, self._given)

    def write(self, file: str, content: bytes) -> None:
        if self._durable:
            self._folder.write(file, content)
        else:
            self._made[file] = content

    def finish(self, checkpoint: list[str]) -> dict[str, bytes]:
        """Return the new files that the driver must keep in memory.

        A durable hop has none. It also stores the given files that its `checkpoint` still uses.
        """
        if self._durable:
            for file in set(checkpoint).intersection(self._given):
                self._folder.write(file, self._given[file])
        return self._made
