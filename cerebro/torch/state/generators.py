"""The global random generators, whose state is part of a trial's."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch


@dataclass
class Generators:
    """The state of torch's generators, and of NumPy's and Python's, as plain data."""

    states: dict[str, Any]

    @classmethod
    def current(cls) -> "Generators":
        states = {"torch": torch.get_rng_state().numpy(), "python": random.getstate()}
        states["numpy"] = np.random.get_state()
        if torch.cuda.is_available():
            states["cuda"] = torch.cuda.get_rng_state().numpy()
        return cls(states)

    @classmethod
    def seeded(cls, seed: int) -> "Generators":
        return cls(_make_seeded_states(seed))

    def are_current(self) -> bool:
        """Whether nothing has been drawn since these were taken."""
        return pickle.dumps(self.states) == pickle.dumps(Generators.current().states)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes the block's draws come from these states and advance them, and no others."""
        outer = Generators.current()
        self.install()
        try:
            yield
        finally:
            self.states = self.states | Generators.current().states  # a GPU's outlasts a CPU's hop
            outer.install()

    def install(self) -> None:
        torch.set_rng_state(torch.tensor(self.states["torch"]))
        random.setstate(self.states["python"])
        np.random.set_state(self.states["numpy"])
        if "cuda" in self.states and torch.cuda.is_available():
            torch.cuda.set_rng_state(torch.tensor(self.states["cuda"]))


@lru_cache(maxsize=256)
def _make_seeded_states(seed: int) -> dict[str, Any]:
    """Seeding takes as long as a small hop, and validation has the same seeds in every epoch."""
    made = Generators.current()
    with made.in_use():
        seed_all(seed)
    return made.states


def seed_all(seed: int) -> None:
    torch.manual_seed(seed % 2**63)
    random.seed(seed)
    np.random.seed(seed % 2**32)
