"""Adding up batches' losses, each by the items that it is a mean over."""

import copy
from typing import Any

import torch

from cerebro.torch.tensors import device, on_device


class LossTotal:
    """The sum of a hop's losses, and what to divide it by. No step waits for the device.

    Batches are added many at a time, since each operation costs a small model's step a percent.
    """

    def __init__(self, is_sum: bool) -> None:
        self._is_sum = is_sum
        self._sums = torch.zeros(2, dtype=torch.float64, device=device())
        self._pending: list[tuple[Any, Any, int]] = []

    def add(self, loss: Any, divisor: Any, rows: int) -> None:
        if divisor is not None and divisor.device != loss.device:  # it was counted on the host
            divisor = on_device(divisor)
        self._pending.append((loss.detach(), divisor, rows))
        if len(self._pending) == 256:
            self._add_pending()

    def add_many(self, losses: Any, divisors: Any, rows: int) -> None:
        """Adds batches of so many rows, whose losses and divisors are each in one tensor."""
        if divisors is None:
            self._add_by_rows(_widen(losses), torch.full([len(losses)], rows))
        else:
            self._add_by_divisors(_widen(losses), _widen(divisors))

    def sums(self) -> list[float]:
        """Gives both sums so far. To ask changes nothing, not even how later sums round."""
        total = copy.copy(self)
        total._sums, total._pending = self._sums.clone(), list(self._pending)
        total._add_pending()
        return list(total._sums.tolist())

    def _add_pending(self) -> None:
        if plain := [(loss, rows) for loss, divisor, rows in self._pending if divisor is None]:
            rows = torch.tensor([rows for _, rows in plain]).to(device(), non_blocking=True)
            self._add_by_rows(_stack([loss for loss, _ in plain]), rows)
        if divided := [each[:2] for each in self._pending if each[1] is not None]:
            self._add_by_divisors(*map(_stack, zip(*divided, strict=True)))
        self._pending.clear()

    def _add_by_rows(self, losses: Any, rows: Any) -> None:
        self._sums += torch.stack([(losses if self._is_sum else losses * rows), rows]).sum(1)

    def _add_by_divisors(self, losses: Any, divisors: Any) -> None:
        weighted = torch.where(divisors > 0, losses * divisors, 0)  # NaN with no counted target
        self._sums += torch.stack([weighted, divisors]).sum(1)


def _stack(numbers: Any) -> Any:
    return _widen(torch.stack([each.reshape(()) if each.ndim else each for each in numbers]))


def _widen(numbers: Any) -> Any:
    return numbers.flatten().to(device(), torch.float64)
