"""Calling a function of a trained model in a fresh process."""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from cerebro.errors import CerebroError, ConfigError
from cerebro.models.artifact import ModelArtifact
from cerebro.training import frameworks
from cerebro.training.export.interface import gist
from cerebro.training.serving.members import make_portable

Result = TypeVar("Result")

_BOOT = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    f"from {__name__} import answer; answer(*pickle.load(sys.stdin.buffer))"
)
_TIMEOUT_S = 600


def call_in_child(function: Callable[..., Result], artifact: ModelArtifact, *more: Any) -> Result:
    """Calls `function(artifact, *more)` in a child process. Any failure is a ConfigError.

    The caller need not load the framework, and the user's code there is left undisturbed.
    """
    setup = frameworks.read_setup([artifact.card.framework])
    with tempfile.TemporaryDirectory(prefix="cerebro-") as folder:
        reply = Path(folder, "reply")
        order = function, (make_portable(artifact), *more), setup, reply
        try:
            ran = subprocess.run(
                [sys.executable, "-P", "-c", _BOOT],
                input=pickle.dumps([*map(str, sys.path)]) + pickle.dumps(order),
                capture_output=True,
                timeout=_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            raise ConfigError(f"Its process took over {_TIMEOUT_S} seconds.") from None
        if ran.returncode:
            said = ran.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ConfigError(said or f"Its process ended with status {ran.returncode}.")
        result: Result = pickle.loads(reply.read_bytes())
        return result


def answer(
    function: Callable[..., Any], arguments: tuple[Any, ...], setup: frameworks.Setup, reply: Path
) -> None:
    """Runs in the child. If the function fails, the last line that is printed says why."""
    try:
        frameworks.adopt(setup)
        reply.write_bytes(pickle.dumps(function(*arguments)))
    except CerebroError as error:
        sys.exit("\n" + " ".join(str(error).split()))
    except Exception as error:
        sys.exit(f"\n{gist(error)}.")
