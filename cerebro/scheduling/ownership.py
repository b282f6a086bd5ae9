"""Which worker owns which partitions."""

from cerebro.events import Place
from cerebro.layout import Layout, SplitName


class Ownership:
    """The workers that are present, and the partitions of each.

    Partition p belongs to worker p mod W, and is lent to others while that one is absent. A worker
    that has not joined yet is not absent: its partitions wait for it.
    """

    def __init__(self, layout: Layout, workers: int) -> None:
        self.workers = workers
        self.present: dict[int, Place] = {}
        self._absent: set[int] = set()
        self._counts: dict[SplitName, int] = {
            "train": len(layout.train.partitions),
            "val": len(layout.val.partitions),
        }
        self._owned: dict[tuple[int, SplitName], list[int]] = {}
        self._owners: dict[SplitName, dict[int, int]] = {"train": {}, "val": {}}

    def get_partitions(self, worker: int, split: SplitName) -> list[int]:
        return self._owned.get((worker, split), [])

    def holders(self, split: SplitName) -> dict[int, int]:
        """The worker of each partition that has one."""
        return self._owners[split]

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
        self._owned = {}
        for split, count in self._counts.items():
            owned = {worker: list(range(worker, count, self.workers)) for worker in present}
            for partition in range(count):
                if present and partition % self.workers in self._absent:
                    min(owned.values(), key=len).append(partition)
            self._owned.update({(worker, split): owned[worker] for worker in present})
            self._owners[split] = {p: worker for worker in present for p in owned[worker]}
