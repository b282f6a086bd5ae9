"""One member's way through a partition: some plain steps, and stretches that it hands over."""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from cerebro.data.loading.loader import Window
from cerebro.data.tensors.decoding import Array
from cerebro.torch.fused.program import NotFused
from cerebro.torch.fused.recording import Recording, find_obstacle, has_gradients, record_step
from cerebro.torch.fused.updates import list_run_storages
from cerebro.torch.loop import PassTally
from cerebro.torch.state.generators import Generators
from cerebro.torch.stepping.step import Batch
from cerebro.torch.tensors import as_array
from cerebro.torch.trial_model import TorchTrialModel
from cerebro.training import hops
from cerebro.training.runners.base import GroupMember

LEAST_BATCHES = 8
"""Fewer than these would not repay moving a model into a group's memory and back."""

_LEAST_IN_ALL = 32  # of a partition's batches over all epochs; fewer would not repay recording
_ATTEMPTS = 2  # a first step may fill a cache, or import a module


class Visitor:
    """A member of a hop of training or validation. Make it while the member is `working`.

    Attributes:
        recording: Its step, once that has been recorded.
        obstacle: Why it takes plain steps, once that is known.
    """

    def __init__(self, member: GroupMember, sharers: int) -> None:
        trial, hop = member.trial, member.hop
        assert isinstance(trial.model, TorchTrialModel)
        self.member, self.model, self.training = member, trial.model, hop.kind == "train"
        self._stopping = hops.open_hop(trial, hop)
        self._visit = trial.make_visit(hop, sharers)
        self.generators = self.model.open_visit(self._visit)
        parts = self.model.step, self.model.metrics, self.model.progress
        self.tally = PassTally(*parts, self._visit.meter)
        self.tally.predicted = [] if trial.wants_predictions(hop) else None
        self.batch_size = self._visit.batch_size
        self.resources = ExitStack()
        arranged = self.model.arrange(self._visit, self.tally.predicted is not None)
        windows = arranged.windows(in_blocks=bool(self.model.keeper))
        self._windows = self.resources.enter_context(closing(windows))
        self._window: Window | None = None
        self._position = 0
        self._attempts, self._has_fused = 0, False
        self._may_draw = self.training  # until a plain step on a trimmed batch has drawn nothing
        self._doubt = "a partition has too few of its batches for fusing to pay"
        self.recording: Recording | None = None
        self.obstacle = find_obstacle(self.model)
        earlier = self.model.recordings.get(self.training)
        if isinstance(earlier, Recording) and earlier.is_current(self.model):
            self.recording = earlier
        elif isinstance(earlier, str):
            self.obstacle = self.obstacle or earlier

    @property
    def batches_ahead(self) -> int:
        """The full batches that are left of its window."""
        assert self._window is not None
        return (len(self._window.order) - self._position) // self.batch_size

    def make_key(self) -> Hashable:
        """Make a key that is equal for members whose next steps can be taken together."""
        recording = self.recording
        assert recording is not None
        results = tuple(recording.results)
        runs = list_run_storages(self.model, recording)
        settings = repr(self.member.trial.surroundings.changes)
        return recording.program.outline, runs, tuple(recording.feeds), results, settings

    @property
    def needs_outputs(self) -> bool:
        return bool(self.model.metrics.objects) or self.tally.predicted is not None

    def has_current_recording(self) -> bool:
        """Whether all that its step reaches is as it was, in spite of its metrics and schedule."""
        with self.member.trial.surroundings.borrowed():
            return self.recording is not None and self.recording.is_current(self.model)

    def list_arrays(self) -> list[Array]:
        """List the arrays that its recording's feeds are numbered in."""
        assert self._window is not None
        answered = self.model.keeper.answered if self.model.keeper else []
        return [*self._window.arrays, *(as_array(each.window) for each in answered)]

    def peek_rows(self, batches: int) -> Array:
        assert self._window is not None
        return self._window.order[self._position : self._position + batches * self.batch_size]

    def skip(self, batches: int) -> None:
        self._position += batches * self.batch_size

    @contextmanager
    def working(self) -> Iterator[None]:
        """Run the block as the member's own work, with its own generators."""
        with self.member.working(), self.model.stepping(self.training, self.generators):
            yield

    def advance(self) -> bool:
        """Take plain steps, until a stretch can be fused or else to the end of the hop."""
        if self.member.error is not None:
            return False
        with self.working():
            if self._reach_stretch():
                self._has_fused = True
                return True
            self.tally.close()
            if self.model.ends_pass(self.member.hop):
                self.model.optimization.step()
        self._window = None
        if self.member.error is None:
            with self.member.working():
                self._close()
        return False

    def _reach_stretch(self) -> bool:
        while not (self.training and self.model.optimization.halted):
            if self._window is None or self._position >= len(self._window.order):
                self._window, self._position = next(self._windows, None), 0
                if self._window is None:
                    return False
            is_open = self._is_open_to_fusing()
            if is_open and self.recording:
                return True
            records = is_open and self._is_worth_recording()
            batch = self.model.step.load(self._window, self.peek_rows(1), may_trim=not records)
            self.skip(1)
            if records:
                self._record(batch)
            else:
                self._take_plain_step(batch)
        return False

    def _take_plain_step(self, batch: Batch) -> None:
        step, wants_outputs = self.model.step, self.tally.predicted is not None
        before = Generators.current() if self._may_draw and step.cutter.trims else None
        self.tally.add(batch, *step.take(batch, self.training, wants_outputs))
        if before and before.are_current():
            self._may_draw = False
        elif before:
            self.obstacle = "it draws random numbers for batches that differ in length"

    def _is_open_to_fusing(self) -> bool:
        """Whether enough batches lie ahead. A window's first ones fetch and check kept outputs."""
        keeper = self.model.keeper
        if self.obstacle or self.batches_ahead < LEAST_BATCHES:
            return False
        if self._may_draw and self.model.step.cutter.trims:
            return False  # a fused step has the table's padding, and so would draw other masks
        if self.training and not self.model.optimization.pending and has_gradients(self.model):
            return False  # a callback has left them, and only a plain step takes them in
        if keeper and self._position < keeper.CHECKED_BATCHES * self.batch_size:
            return False
        if keeper and self.recording and self.recording.kept != keeper.list_answered_keys():
            self.recording = None
        return True

    def _is_worth_recording(self) -> bool:
        """Whether enough steps will follow, and they are like the next, which may accumulate."""
        if self._visit.stored_rows // self.batch_size * self.model.num_epochs < _LEAST_IN_ALL:
            return False
        accumulates = self.training and self.model.optimization.every > 1
        return not accumulates or self.model.optimization.pending > 0

    def _record(self, batch: Batch) -> None:
        self._attempts += 1
        try:
            self.recording = record_step(self.model, batch, self.tally, self.training)
            self.model.recordings[self.training] = self.recording
        except NotFused as reason:
            self._doubt = str(reason)
            if self._attempts >= _ATTEMPTS:
                self.obstacle = self.model.recordings[self.training] = self._doubt

    def _close(self) -> None:
        trial, hop = self.member.trial, self.member.hop
        self.model.close_visit()
        predicted = self.model.step.cutter.restore_order(self.tally.predicted or [])
        trial.note_visit(self._visit, predicted)
        findings: dict[str, Any] = hops.close_hop(trial, hop, self._stopping)
        if self.training and (self.obstacle or not self._has_fused):
            findings["alone"] = self.obstacle or self._doubt
        self.member.findings = findings
