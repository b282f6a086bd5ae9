"""Running the members of a group, which are the models that make one hop together."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from cerebro.events import Checkpoint, Hop, Outcome
from cerebro.storage.volumes.pieces import Pieces
from cerebro.training import frameworks, hops
from cerebro.training.builds.forks import ending_forks
from cerebro.training.built_trial import BuiltTrial


class Files(Protocol):
    """Where a hop reads its checkpoint, and writes the next."""

    def read(self, checkpoint: Checkpoint, file: str) -> bytes | memoryview: ...
    def write(self, file: str, content: bytes | Pieces) -> None: ...


class RunAlone(Exception):
    """As a member's error, has it make its hop again in a plain loop. Its text says why."""


@dataclass
class GroupMember:
    """One model's part in a group's hop. It ends with an `outcome` or an `error`.

    `seconds` are those of its own work, without building and moving the model. For `waited` of
    them it had no rows to work on.
    """

    hop: Hop
    files: Files
    trial: BuiltTrial = field(init=False)
    findings: hops.Findings = field(default_factory=dict)
    seconds: float = 0.0
    waited: float = 0.0
    outcome: Outcome | None = None
    error: BaseException | None = None

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Keep whatever the block raises as this member's error, so that the others go on."""
        try:
            with ending_forks():
                yield
        except BaseException as error:  # sys.exit in a builder is that trial's error too
            self.error = error

    @contextmanager
    def working(self) -> Iterator[None]:
        """Run the block as this member's own work: timed, caught, and in its surroundings."""
        started, self.trial.loader.waited = time.perf_counter(), 0.0
        with self.catching(), self.trial.surroundings.in_use():
            yield
        self.seconds += time.perf_counter() - started
        self.waited += self.trial.loader.waited


class Runner:
    """Trains or validates a group's members on one partition. This one takes them in turn.

    A `Framework` that gains by groups derives from this class too.
    """

    def make_group_key(self, trial: BuiltTrial) -> str | None:
        """Make a key that is equal for models that may hop together. With None, one hops alone."""
        return None

    def run(self, members: Sequence[GroupMember]) -> None:
        """Give each member its `findings` or its `error`.

        A model that cannot be fused gets a clause that says why, as "alone" in the findings of a
        hop of training. It then joins no group until such a hop gives none.
        """
        for member in members:
            with member.working():
                member.findings = hops.BY_KIND[member.hop.kind](member.trial, member.hop)


def find_runner(trial: BuiltTrial) -> Runner:
    """Find the runner of the trial's framework, or under `fuse=False` make the plain one."""
    framework = frameworks.named(trial.estimator.framework)
    if trial.settings.fuse and isinstance(framework, Runner):
        return framework
    return Runner()
