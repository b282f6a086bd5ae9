"""What Cerebro needs to know of a Dask cluster, and to ask of it."""

import inspect
import operator
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from distributed import Client, KilledWorker

from cerebro.backend.network import LOOPBACK
from cerebro.backend.slots import WAIT_LONGER, await_slots
from cerebro.errors import ConfigError, SearchFailed

T = TypeVar("T")
R = TypeVar("R")

ANSWER_S = 10  # how long a Dask worker may take to answer a call


class Host(NamedTuple):
    """A Dask worker. Here "worker" alone means Cerebro's."""

    address: str
    machine: str
    threads: int


class DaskCluster:
    """A Dask cluster, reached through the given client or else the current one."""

    def __init__(self, given: Any, start_timeout: float) -> None:
        client = given
        if given is None:
            with suppress(ValueError):
                client = Client.current()
        if not isinstance(client, Client):
            raise ConfigError(
                "DaskBackend needs a distributed.Client; got "
                f"{'none, and none is current' if given is None else repr(given)}. Start one with "
                'Client() or Client("tcp://scheduler:8786"), or use LocalBackend.'
            )
        if client.asynchronous:
            raise ConfigError(
                "DaskBackend needs a Client that blocks; got one with asynchronous=True. Make "
                "another on the same scheduler."
            )
        self.client: Any = client
        self._start_timeout = start_timeout
        self._has_waited = False

    def hosts(self) -> list[Host]:
        self._require_open()
        # Some releases report five workers unless they are told otherwise; older ones cannot be.
        report = self.client.scheduler_info
        everyone = {"n_workers": -1} if "n_workers" in inspect.signature(report).parameters else {}
        found = (report(**everyone) or {}).get("workers", {})  # nothing, while it reconnects
        return [
            Host(address, LOOPBACK if address.startswith("inproc:") else w["host"], w["nthreads"])
            for address, w in sorted(found.items())
        ]

    def ready_hosts(self, wanted: int | None, timeout: float) -> list[Host]:
        """The hosts, at least one, once threads for `wanted` workers have had time to register."""
        hosts: list[Host] = []

        def threads() -> int:
            hosts[:] = self.hosts()
            return sum(host.threads for host in hosts)

        def enough(count: int) -> bool:
            return self._has_waited or count >= (wanted or 1)

        if not await_slots(threads, enough, timeout):
            raise self._no_hosts_error(timeout)
        self._has_waited = True
        self._require_cerebro()
        return hosts

    def ask(self, host: Host, function: Callable[..., R], *arguments: Any) -> R | None:
        """What `function` returns on `host`, outside any task; None if that does not answer."""
        try:
            answers = self.client.run(
                function, *arguments, workers=[host.address], callback_timeout=ANSWER_S
            )
        except (OSError, CancelledError):
            return None
        answer: R | None = answers.get(host.address)
        return answer

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        self._require_open()
        calls = [partial(function, item) for item in items]  # or Dask looks for keys in the items
        return self.results(self.client.map(operator.call, calls, pure=False))

    def results(self, futures: list[Any]) -> list[Any]:
        """The futures' results, or the first error.

        Dask alone would wait for ever on a cluster with no workers, and not stop at an error.
        """
        try:
            for future in futures:
                self._await(future, futures)
            return list(self.client.gather(futures))
        except (KilledWorker, CancelledError) as error:
            raise SearchFailed(
                f"Dask gave up on the data: {error} If its workers ran out of memory, give the "
                "DataFrame smaller partitions."
            ) from error
        finally:
            self.cancel(futures)

    def cancel(self, futures: list[Any]) -> None:
        if futures and self.client.status == "running":
            with suppress(OSError, CancelledError):
                self.client.cancel(futures)

    def _await(self, future: Any, others: list[Any]) -> None:
        last_had_hosts = time.monotonic()
        while future.status != "finished":
            with suppress(TimeoutError):
                future.exception(1)
            if future.status == "finished":
                return
            for failed in (f for f in others if f.status in ("error", "cancelled")):
                failed.result()
            if self.hosts():
                last_had_hosts = time.monotonic()
            elif time.monotonic() - last_had_hosts > self._start_timeout:
                raise self._no_hosts_error(self._start_timeout)

    def _require_open(self) -> None:
        if self.client.status in ("closing", "closed"):
            raise ConfigError("The Dask Client has been closed. Make a backend on a new one.")

    def _require_cerebro(self) -> None:
        def lacks_it() -> bool:  # a closure, so that it is pickled by value
            from importlib.util import find_spec

            return find_spec("cerebro") is None

        with suppress(OSError):
            answers = self.client.run(lacks_it, on_error="ignore", callback_timeout=ANSWER_S)
            for address in (address for address, lacks in answers.items() if lacks):
                raise SearchFailed(
                    f"The Dask worker at {address} cannot import Cerebro. Install "
                    '"cerebro-hopper[dask]" for the scheduler and for every Dask worker.'
                )

    def _no_hosts_error(self, timeout: float) -> SearchFailed:
        return SearchFailed(
            f"Dask had no worker for {timeout:g} s. Scale the cluster up, give an adaptive one a "
            f"minimum, or {WAIT_LONGER}."
        )
