"""The real scheduler on a simulated clock: its makespan, and its time for each decision."""

import random
import statistics
import time

from cerebro.scheduling.policies.full import FullTraining, random_sampler
from cerebro.space.tree import Space
from cerebro.tune import hp_uniform
from tests.simulation import Simulation

SPACE = Space({"x": hp_uniform(0, 1)})


def simulate(workers, trials, epochs, seed):
    """The makespan over its lower bound, and the mean seconds of a decision."""
    rng = random.Random(seed)
    costs = [1, 10, *(rng.uniform(1, 10) for _ in range(trials - 2))]
    rng.shuffle(costs)
    # A single epoch, which is for the largest cluster, has one validation hop that costs nothing.
    shares = {"train": 1, "validate": 0.1 * (epochs > 1)}
    simulation = Simulation(
        FullTraining(random_sampler(SPACE)),
        SPACE,
        (trials, epochs),
        partitions=(workers, workers if epochs > 1 else 1),
        workers=workers,
        seconds=lambda hop: costs[hop.trial] * shares.get(hop.kind, 0),
    )
    handle, spent, decisions = simulation.scheduler.handle, 0, 0

    def timed(signal, now):
        nonlocal spent, decisions
        started = time.perf_counter()
        step = handle(signal, now)
        spent, decisions = spent + time.perf_counter() - started, decisions + 1
        # Millions of them would fill the memory.
        del simulation.journal[:], simulation.hops[:], simulation.groups[:]
        return step

    simulation.scheduler.handle = timed
    simulation.run()
    bound = epochs * sum(shares.values()) * max(sum(costs), workers * max(costs))
    return simulation.now / bound, spent / decisions


if __name__ == "__main__":
    for workers, epochs, seeds in ((8, 3, 9), (32, 3, 3), (256, 1, 1)):
        for each in (2, 8):
            ratios, seconds = zip(
                *(simulate(workers, each * workers, epochs, s) for s in range(seeds)), strict=True
            )
            print(
                f"{workers:3} workers, {each} trials each: "
                f"{statistics.median(ratios):.3f} of the bound "
                f"(at worst {max(ratios):.3f} in {seeds}), {1000 * max(seconds):.2f} ms a decision",
                flush=True,
            )
