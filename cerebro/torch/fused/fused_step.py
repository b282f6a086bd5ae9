"""The forward and backward passes of a whole group, as one list of calls."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from cerebro.torch.fused.calls import Call, call_in_turn, may_reorder_sums, propose_calls
from cerebro.torch.fused.program import Instruction, Program
from cerebro.torch.fused.stacks import Runs, Stacks

_COMPARED_SUMS = 128  # each of which may well round alike in another order


class FusedStep:
    """Repeats programs of one outline for `count` members, who may be others each time.

    Attributes:
        generators: Each member's generator of random numbers.
        broken: The members for which a call has raised. Their rows mean nothing from then on.
    """

    def __init__(self, program: Program, count: int, runs: Runs) -> None:
        self.stacks = Stacks(program, count, runs)
        self.generators = [torch.Generator() for _ in range(count)]
        self.broken: set[int] = set()
        self._programs: list[Program] = []
        self._chosen: dict[int, tuple[tuple[Instruction, ...], list[Call]]] = {}
        self._calls: list[Call] = []

    def is_prepared_for(self, programs: Sequence[Program]) -> bool:
        return self._programs == list(programs)

    def prepare(self, programs: Sequence[Program]) -> None:
        """Choose each instruction's calls, in a step on the rows and weights that are loaded.

        That step spoils the memory and the generators, so load them again after it.
        """
        self._programs, self._calls = [], []
        for number, own in enumerate(zip(*(each.instructions for each in programs), strict=True)):
            if number in self._chosen and self._chosen[number][0] == own:
                _run_all(self._chosen[number][1])
            else:
                self._chosen[number] = own, self._choose(own)
            self._calls += self._chosen[number][1]
        self._programs = list(programs)

    def run(self) -> None:
        broken = self.broken
        for run, member in self._calls:
            if member not in broken:
                try:
                    run()
                except Exception:
                    broken.update(range(self.stacks.count) if member is None else [member])

    def _choose(self, own: Sequence[Instruction]) -> list[Call]:
        """Carry out an instruction, and pick the quickest way that gives the plain way's bits."""
        plain = call_in_turn(own, self.stacks, self.generators)
        memory = _Memory(own[0], self.stacks, self.generators)
        before = memory.read()
        _run_all(plain)
        expected, chosen = memory.read(), plain
        with suppress(RuntimeError, TypeError):  # torch or NumPy does not take it in that form
            for calls in filter(None, propose_calls(own, self.stacks, self.generators)):
                if not memory.leads_to(before, calls, expected):
                    continue
                if not may_reorder_sums(own[0], calls) or memory.agree_on_noise(plain, calls):
                    chosen = calls
                    break
        memory.write(expected)
        return chosen


class _Memory:
    """The storages and the generators that one instruction reads or writes, for all members."""

    def __init__(self, instruction: Instruction, stacks: Stacks, generators: list[Any]) -> None:
        self._instruction, self._stacks = instruction, stacks
        self._storages = [stacks.view_bytes(storage) for storage in instruction.list_storages()]
        draws = torch.Tag.nondeterministic_seeded in instruction.op.tags
        self._generators = generators if draws else []

    def read(self) -> list[Any]:
        states = [generator.get_state() for generator in self._generators]
        return [storage.clone() for storage in self._storages] + states

    def write(self, contents: list[Any]) -> None:
        for storage, content in zip(self._storages, contents, strict=False):
            storage.copy_(content)
        for generator, state in zip(self._generators, contents[len(self._storages) :], strict=True):
            generator.set_state(state)

    def leads_to(self, before: list[Any], calls: list[Call], expected: list[Any]) -> bool:
        """Whether the calls turn the contents `before` into those that are `expected`."""
        self.write(before)
        _run_all(calls)
        return all(map(_have_same_bytes, self.read(), expected))

    def agree_on_noise(self, plain: list[Call], calls: list[Call]) -> bool:
        """Whether both give the same bits for random numbers. Any order of sums does for zeros."""
        stacks, generator = self._stacks, torch.Generator()
        inputs = [slot for slot in self._instruction.list_inputs() if slot.dtype.is_floating_point]
        result = self._instruction.outputs[0]
        assert result is not None
        sums = max(1, stacks.count * math.prod(result.shape))
        for _ in range(1 + _COMPARED_SUMS // sums):
            for slot in inputs:
                stacks.view_bytes(slot.storage).view(slot.dtype).normal_(generator=generator)
            before = self.read()
            _run_all(plain)
            if not self.leads_to(before, calls, self.read()):
                return False
        return True


def _run_all(calls: list[Call]) -> None:
    for call in calls:
        call.run()


def _have_same_bytes(one: Any, other: Any) -> bool:
    return bool((one.numpy() == other.numpy()).all())  # torch.equal takes ten times as long
