"""The server's end of the process that runs one search."""

import os
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from cerebro.errors import Untimely
from cerebro.events import Event
from cerebro.jobs import schema
from cerebro.scheduling.steering import Action
from cerebro.server.child import ANSWER, ENDED
from cerebro.worker.process import how_it_ended

_EXIT_WAIT_S = 20.0
_BOOT = "import sys; from cerebro.server.child import main; main(int(sys.argv[1]))"


class SearchProcess:
    """Starts the process that runs one search, and talks to it.

    `settled` is set once the search takes actions, or its process has ended.
    """

    def __init__(self, job: schema.Job, home: Path, mark: str, begun: bool, kept: bool) -> None:
        self.settled = threading.Event()
        self._answers: SimpleQueue[Any] = SimpleQueue()
        self._dismissed = False
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                cwd=home,
                env={key: value for key, value in os.environ.items() if key != "CEREBRO_TOKEN"},
                start_new_session=True,  # Ctrl-C is for the server to handle
            )
        with suppress(OSError):
            self._pipe.send((job, home, mark, begun, kept))

    def follow(self) -> str | None:
        """Read the process's messages until it ends, and return its error if it had one."""
        error, orderly = None, False
        with suppress(EOFError, OSError):
            while self._process.poll() is None or self._pipe.poll():
                if self._pipe.poll(0.2):  # a fork may hold the pipe open after the process's end
                    kind, content = self._pipe.recv()
                    if kind == ANSWER:
                        self._answers.put(content)
                    elif kind == ENDED:
                        error, orderly = content, True
                    else:
                        self.settled.set()
        code = self._process.wait()
        self._answers.put(None)
        self.settled.set()
        if not orderly and not self._dismissed:
            return f"The search's process {how_it_ended(code)}. The server's log may say why."
        return error

    def ask(self, action: Action) -> list[Event] | None:
        """Send an action, and return its events; None if the process ended without taking it.

        One thread may ask at a time.
        """
        if self._process.poll() is not None:
            return None
        with suppress(OSError):
            self._pipe.send(action)
        answer: list[Event] | Exception | None = self._answers.get()
        if isinstance(answer, Exception):
            raise answer
        if answer is None and self._process.returncode:
            raise Untimely("The search's process died, and may or may not have taken the action.")
        return answer

    def dismiss(self) -> None:
        """End the process. The search is left as it stands in its journal."""
        self._dismissed = True
        self._process.terminate()
        try:
            self._process.wait(_EXIT_WAIT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
