"""A model that notes each process that loads it, with the GPUs that CUDA would see there."""

import os

from cerebro.models.predictions import list_predictions
from cerebro.tune.trained import get_artifact


class GpuSpy:
    """Stands in for a result's artifact, and is that artifact once it has been unpickled."""

    def __init__(self, result, folder):
        self._artifact, self._log = get_artifact(result.get_best_model()), folder / "loads"
        self.card = self._artifact.card
        self.predictions = list_predictions(self.card.signature, None)

    def __reduce__(self):
        return _noted, (self._artifact, self._log)

    def loads(self):
        lines = map(str.split, self._log.read_text().splitlines())
        return [(int(pid), gpus) for pid, gpus in lines]


def _noted(artifact, log):
    with log.open("a") as file:
        file.write(f"{os.getpid()} {os.environ['CUDA_VISIBLE_DEVICES']}\n")
    return artifact
