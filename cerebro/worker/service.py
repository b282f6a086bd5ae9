"""Carrying out the driver's orders, and telling whose fault an error is."""

import contextlib
import faulthandler
import os
import sys
import time
from bdb import BdbQuit
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from cerebro.credentials import hide_credentials
from cerebro.data.loading.loader import DataLoader
from cerebro.errors import ConfigError, DataError, StoreError
from cerebro.events import Hop, ModelKey, StepReport
from cerebro.scheduling import signals
from cerebro.storage.checkpoint_files import DamagedCheckpoint
from cerebro.training.builds.witnesses import examine
from cerebro.training.runners.base import GroupMember
from cerebro.training.runners.data_parallel import ShareRunner
from cerebro.training.spec import SearchSpec
from cerebro.training.trainer import Trainer, is_out_of_memory
from cerebro.usercode.tracebacks import users_traceback
from cerebro.worker import messages
from cerebro.worker.messages import FromParameterServer, RunGroup
from cerebro.worker.parameter_client import RemoteParameterClient
from cerebro.worker.resources import CacheSizes, Resources
from cerebro.worker.transfers import HopFiles, Transfers

_UNANSWERED_S = 1.5
_FIND_THE_LINE = (
    "\nThat left its worker's GPU unusable, as an index that is out of range does. A GPU reports "
    "errors late: to find the line, run the trial on a CPU, or with CUDA_LAUNCH_BLOCKING=1."
)
_WRITERS = 8  # so that a group waits for its members' writes at the same time

GroupReply = signals.GroupEnded | messages.GroupHalted | messages.GpuBroken


class _Search(NamedTuple):
    """What a worker keeps of the search that is open."""

    transfers: Transfers
    loader: DataLoader
    trainer: Trainer
    hop_timeout_s: float | None
    spec: SearchSpec


class Service:
    """Carries out the driver's orders, one at a time."""

    def __init__(
        self,
        send: Callable[[object], None],
        from_server: SimpleQueue[FromParameterServer],
        resources: Resources,
        inherited: Mapping[str, str] | None = None,
    ) -> None:
        """`inherited` are the environment variables that the process was started with."""
        self._drivers_environment = inherited or {}
        self._send = send
        self._from_server = from_server
        self._resources = resources
        self._caches = CacheSizes(0, 0)
        self._search: _Search | None = None
        self._writers = ThreadPoolExecutor(_WRITERS, "cerebro-writer")

    def handle(self, order: object) -> GroupReply | None:
        """Carry out an order, and return the reply.

        Only a group has one, unless its files are written in the background, which then replies.
        """
        match order:
            case messages.OpenSearch():
                self._open(order)
            case messages.CloseSearch() if self._search:
                self._search.transfers.close()
                self._search.loader.close()
                self._search.trainer.forget_all()
                self._search = None
            case messages.ForgetTrial() if self._search:
                self._search.trainer.forget(order.trial)
            case messages.Examine() if self._search:
                testimony = examine(self._search.spec, order.witnesses)
                self._send(messages.Answer(order.worker, testimony))
            case messages.Inspect():
                self._send(
                    messages.Answer(order.worker, order.function(self._resources.described()))
                )
            case RunGroup():
                return self._run(order)
        return None

    def prefetch(self, hint: messages.Prefetch) -> None:
        """Start to read a checkpoint. Any thread may call it."""
        if search := self._search:
            search.transfers.prefetch(hint)

    def _open(self, order: messages.OpenSearch) -> None:
        with contextlib.suppress(OSError):  # relative paths then mean what they do on the driver
            os.chdir(order.cwd)
        sys.path.extend(entry for entry in order.path if entry not in sys.path)
        if order.environment is not None:
            self._follow_environment(order.environment)
        self._caches = caches = self._resources.cache_sizes(order.reading.memory_bytes)
        for warning in filter(None, (caches.shortage, self._resources.idle_gpu)):
            self._send(messages.Warned(warning))
        reading = replace(order.reading, memory_cache_gb=caches.rows / 2**30)
        loader = DataLoader(order.folder.store, order.spec.layout, reading)
        trainer = Trainer(order.spec, order.folder, loader, caches.models, self._report_steps)
        transfers = Transfers(order.folder, trainer)
        self._search = _Search(transfers, loader, trainer, order.hop_timeout_s, order.spec)

    def _report_steps(self, hop: Hop, report: StepReport) -> None:
        self._send(messages.Stepped(hop.attempt, report))

    def _follow_environment(self, now: Mapping[str, str]) -> None:
        """Takes over what the driver has changed, but for what this worker has set itself."""
        before, self._drivers_environment = self._drivers_environment, now
        for name in {*before, *now}:
            if os.environ.get(name) != before.get(name):
                continue
            if name in now:
                os.environ[name] = now[name]
            else:
                os.environ.pop(name, None)

    def _run(self, order: RunGroup) -> GroupReply | None:
        assert self._search is not None
        transfers, loader, trainer, timeout_s, _ = self._search
        attempt, share, files = (
            order.group[0].attempt,
            order.group[0].share,
            transfers.open_files(order),
        )
        members = [GroupMember(hop, each) for hop, each in zip(order.group, files, strict=True)]
        loader.keep_only(order.partitions)
        runner = None
        if share:
            runner = ShareRunner(RemoteParameterClient(share, self._send, self._from_server))
        with _exiting_after(timeout_s and timeout_s * len(members)):
            trainer.run(members, runner)
            errors = [member.error for member in members if member.error is not None]
            if errors and trainer.has_broken_gpu():
                transfers.wait_for_write()
                return messages.GpuBroken(attempt, self._describe(errors[0]).error + _FIND_THE_LINE)
            self._tell_if_rows_overflow(loader)
            carried = [
                each.finish(member.outcome.checkpoint) if member.outcome else {}
                for member, each in zip(members, files, strict=True)
            ]
            store = partial(self._store_and_reply, members, files, carried)
            if share or not any(each.are_large for each in files):
                return store()
        started = time.monotonic()
        transfers.wait_for_write()
        seconds = sum(member.seconds for member in members)
        self._send(messages.Writing(attempt, seconds, time.monotonic() - started))
        transfers.start_write(lambda: self._send(store()))
        return None

    def _store_and_reply(
        self, members: list[GroupMember], files: list[HopFiles], carried: list[dict[str, bytes]]
    ) -> GroupReply:
        """Make each member's files durable, and only then give the group's reply."""
        attempt, replies = members[0].hop.attempt, dict[ModelKey, signals.Reply]()
        store_all = self._writers.map if len(members) > 1 else map
        list(store_all(_store, members, files))
        for member, own_carried in zip(members, carried, strict=True):
            error, member.error = member.error, None  # its frames hold the trial
            if isinstance(error, DamagedCheckpoint):
                replies[member.hop.key] = signals.CheckpointUnread(str(error))
            elif isinstance(error, StoreError):
                return messages.GroupHalted(attempt, error)
            elif error is not None:
                replies[member.hop.key] = self._describe(error)
            else:
                assert member.outcome is not None
                succeeded = signals.HopSucceeded(member.outcome, member.seconds, own_carried)
                replies[member.hop.key] = succeeded
        return signals.GroupEnded(attempt, replies)

    def _describe(self, error: BaseException) -> signals.HopRaised:
        """Put an error in words, and say whose fault it is."""
        if isinstance(error, ConfigError):
            return signals.HopRaised(str(error), "config")
        if isinstance(error, DataError):
            return signals.HopRaised(str(error), "data")
        text = users_traceback(error)
        if isinstance(error, BdbQuit):
            text += "\nA worker has no terminal for a debugger. Call search.debug(data) instead."
        if is_out_of_memory(error):
            text = f"{text.rstrip()}\n{self._resources.advice_on_overflow()}"
        return signals.HopRaised(hide_credentials(text), "code")

    def _tell_if_rows_overflow(self, loader: DataLoader) -> None:
        """Say why the cache of rows is smaller than was asked, once that makes a difference."""
        if self._caches.why_fewer_rows and loader.overflowed:
            self._send(messages.Noted(self._caches.why_fewer_rows))
            self._caches = self._caches._replace(why_fewer_rows=None)


def _store(member: GroupMember, files: HopFiles) -> None:
    if member.outcome:
        with member.catching():
            files.store()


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
