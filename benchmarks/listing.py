"""How long a real server takes to list a search of 2,000 trials, whose journal is simulated."""

import statistics
import tempfile
import time
from pathlib import Path

from cerebro.scheduling.policies.full import FullTraining, random_sampler
from cerebro.space.tree import Space
from cerebro.storage.open_store import OpenStore
from cerebro.storage.search_folder import SearchFolder
from cerebro.tune import hp_choice, hp_uniform
from tests.integration.serving import server
from tests.simulation import Simulation

SPACE = Space({"x": hp_uniform(0, 1), "y": hp_uniform(0, 1), "width": hp_choice([16, 64])})
TRIALS, EPOCHS = 2000, 5


def seconds_to_list(client):
    started = time.perf_counter()
    assert len(client.get("/searches/large/trials").json()["items"]) == TRIALS
    return time.perf_counter() - started


if __name__ == "__main__":
    simulation = Simulation(FullTraining(random_sampler(SPACE)), SPACE, (TRIALS, EPOCHS))
    simulation.run()
    with tempfile.TemporaryDirectory() as folder, server(Path(folder)) as (_, client):
        client.get("/searches")
        SearchFolder(OpenStore(f"{folder}/store"), "large").journal().append(simulation.journal)
        first = seconds_to_list(client)
        later = statistics.median(seconds_to_list(client) for _ in range(9))
    print(f"{len(simulation.journal):,} events: {first:.3f} s at first sight, then {later:.3f} s")
