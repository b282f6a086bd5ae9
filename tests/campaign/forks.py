"""Real workers that are forked from their driver, so that they inherit its injected faults."""

import json
import os
import signal
import tempfile
import time
from dataclasses import asdict, replace

from cerebro.backend import LocalBackend
from cerebro.worker.main import main
from cerebro.worker.process import WorkerProcess, how_it_ended


class Fork:
    """It waits for its ticket. Forking is safe only before there are threads or connections."""

    def __init__(self):
        reading, self._pipe = os.pipe()
        parent, self._ending = os.getpid(), None
        if not (pid := os.fork()):
            try:
                os.close(self._pipe)
                log = tempfile.TemporaryFile()  # noqa: SIM115
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
                main(json.loads(os.read(reading, 4096)), parent)
            finally:
                os._exit(1)
        os.close(reading)
        self._pid = pid

    def start(self, ticket):
        os.write(self._pipe, json.dumps(asdict(ticket)).encode())
        return self

    def ending(self, wait_s):
        deadline = time.monotonic() + wait_s
        while self._ending is None:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            if pid:
                self._ending = f"{how_it_ended(os.waitstatus_to_exitcode(status))}."
            elif time.monotonic() >= deadline:
                break
            time.sleep(0.005)
        return self._ending

    def stop(self):
        if self._ending is None:
            os.kill(self._pid, signal.SIGKILL)
            self.ending(30)


class ForkedBackend(LocalBackend):
    def __init__(self, workers, spares, **options):
        super().__init__(workers, **options)
        self._forks = [Fork() for _ in range(workers + spares)]
        plan = replace(self._engine.plan(), launch=self._launch)
        self._engine.plan = lambda: plan

    def _launch(self, ticket):
        return self._forks.pop().start(ticket) if self._forks else WorkerProcess(ticket)
