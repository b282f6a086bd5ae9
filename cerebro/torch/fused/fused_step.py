"""The forward and backward passes of a whole group, as one list of calls."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from cerebro.torch.fused.calls import Call, call_in_turn, propose_calls
from cerebro.torch.fused.program import Instruction, Program
from cerebro.torch.fused.stacks import Runs, Stacks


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
        storages = [self.stacks.view_bytes(storage) for storage in own[0].list_storages()]
        draws = torch.Tag.nondeterministic_seeded in own[0].op.tags
        generators = self.generators if draws else []

        def read() -> list[Any]:
            return [each.clone() for each in storages] + [each.get_state() for each in generators]

        def write(contents: list[Any]) -> None:
            for storage, content in zip(storages, contents, strict=False):
                storage.copy_(content)
            for generator, state in zip(generators, contents[len(storages) :], strict=True):
                generator.set_state(state)

        before, plain = read(), call_in_turn(own, self.stacks, self.generators)
        _run_all(plain)
        expected = read()
        with suppress(RuntimeError, TypeError):  # torch or NumPy does not take it in that form
            for calls in propose_calls(own, self.stacks, self.generators):
                write(before)
                _run_all(calls)
                if calls and all(map(_have_same_bytes, read(), expected)):
                    return calls
        write(expected)
        return plain


def _run_all(calls: list[Call]) -> None:
    for call in calls:
        call.run()


def _have_same_bytes(one: Any, other: Any) -> bool:
    return bool((one.numpy() == other.numpy()).all())  # torch.equal takes ten times as long
