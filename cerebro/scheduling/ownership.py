"""Which worker holds which partitions."""

from cerebro.events import Place
from cerebro.layout import Layout, SplitName


class Ownership:
    """Partition p belongs to worker p mod W, and is lent to others while that one is absent.

    A worker that has not joined yet is not absent: its partitions wait for it.
    """

    def __init__(self, layout: Layout, workers: int) -> None:
        self.workers = workers
        self.present: dict[int, Place] = {}
        self._absent: set[int] = set()
        self._counts: dict[SplitName, int] = {
            "train": len(layout.train.partitions),
            "val": len(layout.val.partitions),
        }
        self._held: dict[tuple[int, SplitName], list[int]] = {}
        self._holders: dict[SplitName, dict[int, int]] = {"train": {}, "val": {}}

    def held(self, worker: int, split: SplitName) -> list[int]:
        return self._held.get((worker, split), [])

    def holders(self, split: SplitName) -> dict[int, int]:
        """The worker of each partition that has one."""
        return self._holders[split]

    def join(self, place: Place) -> None:
        self.present[place.worker] = place
        self._absent.discard(place.worker)
        self._share_out()

    def leave(self, worker: int) -> None:
        self.present.pop(worker, None)
        self._absent.add(worker)
        self._share_out()

    def _share_out(self) -> None:
        present = sorted(self.present)
        self._held = {}
        for split, count in self._counts.items():
            held = {worker: list(range(worker, count, self.workers)) for worker in present}
            for partition in range(count):
                if present and partition % self.workers in self._absent:
                    min(held.values(), key=len).append(partition)
            self._held.update({(worker, split): held[worker] for worker in present})
            self._holders[split] = {p: worker for worker in present for p in held[worker]}
