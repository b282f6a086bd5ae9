"""How many optimizer steps a trial's epochs take."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from cerebro.layout import sum_over_epochs


@dataclass(frozen=True)
class StepCounter:
    """Counts steps as the loop takes them.

    A step may span partitions and short epochs, and a pass ends with one. The copies of a
    data-parallel trial step side by side, so there an epoch counts as its longest partition.

    Attributes:
        count_batches: Gives the batches of each partition in an epoch.
        every: How many batches make a step.
    """

    count_batches: Callable[[int], list[int]]
    every: int
    epochs_per_pass: int
    is_parallel: bool

    def ends_pass(self, epoch: int) -> bool:
        return (epoch + 1) % self.epochs_per_pass == 0

    def count(self, first: int, end: int, pending: int | None = None) -> int:
        """Counts the steps from epoch `first` up to `end`. `pending` batches await one already."""
        length, steps = self.epochs_per_pass, 0
        start, stop = -(-first // length) * length + length, end // length * length
        if stop > start:  # each whole pass but the first starts afresh, and so they are alike
            between = (stop - start) // length * self.count(0, length)
            return self.count(first, start, pending) + between + self.count(stop, end)
        if self.is_parallel:
            longest = [max(self.count_apart(epoch)) for epoch in range(length)]
            return sum_over_epochs(longest, range(first, end))
        batches = [sum(self.count_batches(epoch)) for epoch in range(length)]
        if pending is None:
            pending = sum(batches[: first % length]) % self.every
        for epoch in range(first, end):
            taken, pending = divmod(pending + batches[epoch % length], self.every)
            if pending and self.ends_pass(epoch):
                taken, pending = taken + 1, 0
            steps += taken
        return steps

    def count_apart(self, epoch: int, partitions: Iterable[int] | None = None) -> list[int]:
        """Counts the steps on each partition, or on these, where each ends with a step."""
        steps = [-(-count // self.every) for count in self.count_batches(epoch)]
        return steps if partitions is None else [steps[number] for number in partitions]
