"""A stretch of full batches, which several members take together.

Their weights and generators are copied into a `FusedStep`, and back at the end. In between, none
of their Python runs but the metrics, which get many batches' outputs at a time.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from cerebro.data.tensors.decoding import Array
from cerebro.torch.fused import internals
from cerebro.torch.fused.fused_step import FusedStep
from cerebro.torch.fused.recording import Recording
from cerebro.torch.fused.updates import Settings, Updates, run_schedule
from cerebro.torch.fused.visitor import Visitor
from cerebro.torch.internals import unflatten
from cerebro.torch.state.generators import Generators
from cerebro.torch.tensors import as_array
from cerebro.training.runners.base import RunAlone

_CHUNK_BYTES = 8 << 20  # of a group's rows and outputs, which are handled many batches at a time
_DISTURBED = "a fused step raised, or its schedule and its step depend on each other"


class Stretch:
    """The next batches of members whose `make_key` is one and the same."""

    def __init__(self, visitors: Sequence[Visitor], step: FusedStep) -> None:
        self._visitors, self._step, self._stacks = visitors, step, step.stacks
        self._recordings: list[Recording] = [each.recording for each in visitors if each.recording]
        self._arrays = [visitor.list_arrays() for visitor in visitors]
        self._first = self._recordings[0]
        self._feeds = [as_array(self._stacks.view(slot)) for slot in self._first.feeds]
        needs_outputs = any(visitor.needs_outputs for visitor in visitors)
        self._results = self._first.pick_results(needs_outputs)
        self._training = visitors[0].training

    def run(self) -> None:
        """Take as many batches as all have. The members share the time that it takes."""
        members = [visitor.member for visitor in self._visitors]
        started, before = time.perf_counter(), sum(member.seconds for member in members)
        if self._prepare():
            self._take(min(visitor.batches_ahead for visitor in self._visitors))
        own = sum(member.seconds for member in members) - before
        for member in members:
            member.seconds += (time.perf_counter() - started - own) / len(members)

    def _prepare(self) -> bool:
        """Have the step choose its calls. If one raises, plain steps show whose error it is."""
        programs = [recording.program for recording in self._recordings]
        if self._step.is_prepared_for(programs):
            return True
        try:
            with self._visitors[0].member.trial.surroundings.borrowed():
                self._load()
                self._feed(self._gather(1), 0)
                with torch.set_grad_enabled(self._training):
                    self._step.prepare(programs)
        except Exception as error:
            for visitor in self._visitors:
                visitor.obstacle = f"its step could not be repeated ({type(error).__name__})"
            return False
        return True

    def _take(self, batches: int) -> None:
        step, updates = self._step, dict[int, Updates]()
        step.broken.clear()
        self._load()
        for member, visitor in enumerate(self._visitors if self._training else ()):
            schedule = self._run_schedule(member, batches)
            with torch.no_grad():
                recording = self._recordings[member]
                updates[member] = Updates(visitor.model, recording, self._stacks, member, schedule)
        slots = [*self._first.feeds, *filter(None, self._results)]
        chunk = max(1, _CHUNK_BYTES // self._stacks.count // sum(slot.nbytes for slot in slots))
        for start in range(0, batches, chunk):
            count = min(chunk, batches - start)
            with self._visitors[0].member.trial.surroundings.borrowed():
                results = self._take_chunk(count, updates)
            self._tally(results, count)
            for member in updates.keys() - step.broken:
                self._visitors[member].tally.report(*updates[member].read_position())
        for member, visitor in enumerate(self._visitors):
            if member not in step.broken:
                self._unload(member, updates.get(member))
            if member in step.broken or not visitor.has_current_recording():
                visitor.member.error = visitor.member.error or RunAlone(_DISTURBED)

    def _run_schedule(self, member: int, batches: int) -> list[list[Settings]]:
        """Run a member's scheduler ahead, unless that raises or draws random numbers."""
        visitor = self._visitors[member]
        if not visitor.model.optimization.rates.by_step:
            return run_schedule(visitor.model, batches)
        with visitor.working(), suppress(Exception):
            before, schedule = Generators.current(), run_schedule(visitor.model, batches)
            if before.are_current():
                return schedule
        self._step.broken.add(member)
        return []

    def _take_chunk(self, count: int, updates: dict[int, Updates]) -> list[Any]:
        """Take some batches. Return each result, with an axis of members and one of batches."""
        step, stacks, rows = self._step, self._stacks, self._gather(count)
        results: list[Any] = [
            slot and torch.empty(stacks.count, count, *slot.shape, dtype=slot.dtype)
            for slot in self._results
        ]
        copies = [
            (result.unbind(1), stacks.view(slot))
            for result, slot in zip(results, self._results, strict=True)
            if slot
        ]
        mode = torch.set_grad_enabled(self._training)  # an LSTM's kernel goes by that
        with mode, internals.bypassing_autograd(), np.errstate(all="ignore"):
            for number in range(count):
                self._feed(rows, number)
                step.run()
                for kept, latest in copies:
                    kept[number].copy_(latest)
                self._update(updates)
        return results

    def _update(self, updates: dict[int, Updates]) -> None:
        for member, update in updates.items():
            if member not in self._step.broken:
                try:
                    update.follow_batch()
                except Exception:
                    self._step.broken.add(member)

    def _gather(self, count: int) -> list[Array]:
        """Gather each feed's next rows, with an axis of members and one of batches."""
        gathered = [
            np.empty((len(feed), count, *feed.shape[1:]), feed.dtype) for feed in self._feeds
        ]
        for member, visitor in enumerate(self._visitors):
            rows = visitor.peek_rows(count).reshape(count, -1)
            for out, source in zip(gathered, self._recordings[member].feeds.values(), strict=True):
                self._arrays[member][source].take(rows, 0, out[member], mode="clip")
        return gathered

    def _feed(self, gathered: list[Array], number: int) -> None:
        for feed, rows in zip(self._feeds, gathered, strict=True):
            feed[...] = rows[:, number]

    def _tally(self, results: list[Any], count: int) -> None:
        for member, visitor in enumerate(self._visitors):
            visitor.skip(count)
            if member in self._step.broken:
                continue
            own = [None if result is None else result[member].clone() for result in results]
            scored, labels, weights = unflatten(own, self._recordings[member].nesting)
            if not visitor.needs_outputs:
                scored, labels, weights = scored._replace(outputs=None), None, None
            with visitor.member.catching(), visitor.member.trial.surroundings.borrowed():
                visitor.tally.add_many(visitor.batch_size, scored, labels, weights)
            if visitor.member.error is not None:
                self._step.broken.add(member)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _load(self) -> None:
        stacks = self._stacks
        for member, recording in enumerate(self._recordings):
            for storage, tensor in recording.held.items():
                stacks.view_bytes(storage)[member] = _view_storage(tensor)
            for parameter, _, slot in recording.trained:
                is_gathered = parameter.grad is not None
                stacks.view_rows(slot)[member].copy_(parameter.grad if is_gathered else 0)
            state = self._visitors[member].generators.states["torch"]
            self._step.generators[member].set_state(torch.tensor(state))

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _unload(self, member: int, updates: Updates | None) -> None:
        """Copy back what has changed. To write to a frozen weight would end its sharing."""
        for storage, tensor in self._recordings[member].held.items():
            latest, own = self._stacks.view_bytes(storage)[member], _view_storage(tensor)
            if (latest.numpy() != own.clone().numpy()).any():
                own.copy_(latest)
        if updates:
            updates.finish()
        generators, state = self._visitors[member].generators, self._step.generators[member]
        generators.states = generators.states | {"torch": state.get_state().numpy()}


def _view_storage(tensor: Any) -> Any:
    """View all the bytes of the memory that a tensor is in."""
    numbers = tensor.untyped_storage().nbytes() // tensor.itemsize
    return tensor.detach().as_strided((numbers,), (1,), 0).view(torch.uint8)
