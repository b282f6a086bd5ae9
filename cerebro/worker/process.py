"""Starting a worker as a fresh child process, and learning how it ended."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict

from cerebro.comm.messages import Ticket
from cerebro.worker import cgroups, memory

_LOG_TAIL = 4000
# Otherwise glibc gives a step's temporaries back to the system, and the next step faults them in.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": f"{32 << 20}",
    "MALLOC_TRIM_THRESHOLD_": f"{128 << 20}",
}
# The ticket goes through a pipe, because other users can read a command line.
_BOOT = (
    "import json, sys; order = json.load(sys.stdin); sys.path[:] = order.pop('path'); "
    "from cerebro.worker.main import main; main(**order)"
)


class WorkerProcess:
    """A worker, running as a child of this process.

    On Linux the worker dies with the thread that makes this, so that thread must outlive it.
    """

    def __init__(self, ticket: Ticket) -> None:
        self._grant, self._killed_group = ticket.grant, False
        self._oom_kills = cgroups.oom_kills()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, memory.MARK],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env={
                **os.environ,
                **_KEEP_FREED_MEMORY,  # whatever Dask's nanny has set for its own process
                "PYTHONHASHSEED": "0",  # builds order sets alike
            },
            start_new_session=True,  # Ctrl-C is for the driver to handle
        )
        order = {"ticket": asdict(ticket), "parent": os.getpid(), "path": list(map(str, sys.path))}
        assert self._process.stdin is not None
        with suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(json.dumps(order).encode())

    def ending(self, wait_s: float | None) -> str | None:
        """How the process ended, such as "exited with status 1."; None if it outlasts `wait_s`."""
        try:
            code = self._process.wait(wait_s)
        except subprocess.TimeoutExpired:
            return None
        how = self._cause(code)
        self._kill_group()
        size = self._log.seek(0, os.SEEK_END)
        self._log.seek(max(0, size - _LOG_TAIL))
        tail = self._log.read().decode(errors="replace").strip()
        return f"{how} Its last output was:\n{tail}" if tail else how

    def stop(self) -> None:
        self._kill_group()
        self._process.kill()
        self._process.wait()
        self._log.close()

    def _kill_group(self) -> None:
        """Ends what a builder has started, too. Only once, since its id may then be used again."""
        if not self._killed_group:
            self._killed_group = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _cause(self, code: int) -> str:
        if code == -signal.SIGKILL and cgroups.oom_kills() > self._oom_kills:
            return memory.killed_for_memory(self._grant, on_this_machine=True)
        limit = memory.address_space() if code else None  # which the worker has inherited
        return f"{how_it_ended(code)}. {limit.advice()}" if limit else f"{how_it_ended(code)}."


def how_it_ended(code: int) -> str:
    """A return code in words, to follow "The process"."""
    if code >= 0:
        return f"exited with status {code}"
    hint = ", as happens when memory runs out" if code == -signal.SIGKILL else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"
