"""`Framework`: what Cerebro asks of Keras, or of any other library, in order to train models."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from cerebro.data.tensors.decoding import Array
from cerebro.layout import Layout
from cerebro.training.estimator import BaseEstimator
from cerebro.training.frozen.sharing import Sharing
from cerebro.training.serving.base import Serving
from cerebro.training.trial_model import TrialModel
from cerebro.usercode.code import GlobalState
from cerebro.usercode.surroundings import Setting

Environment = Mapping[str, str]
"""What must be decided before a framework's library is imported, such as Keras's backend."""


class Weight(NamedTuple):
    """One of a model's weights, as its builder made it."""

    value: Array
    trainable: bool


class Framework(ABC):
    """A library that trains models. `frameworks.named` finds each by its name.

    The driver makes one too, so its module must not import the library. The first three methods
    run there, and must not load it either.
    """

    name: str
    estimator: type[BaseEstimator]
    serving: Serving
    """Loads and exports the models that the framework has trained."""
    predicts_in_passing = False
    """Whether `run_and_predict` costs its trial models no more than `run`."""
    reads_datasets = False
    """Whether its trial models take a layout with `indexing`."""

    def environment(self) -> Environment:
        """The environment of this process, which the fingerprint has and every worker adopts.

        Each key is the name of the environment variable that sets it, in lower case.
        """
        return {}

    def settings(self) -> GlobalState | None:
        """What the user's script has set in the library. It counts as part of the builder."""
        return None

    def registrations(self) -> GlobalState | None:
        """The user's own objects that the script has registered with the library."""
        return None

    def adopt(self, environment: Environment) -> None:  # noqa: B027
        """Makes the driver's environment this process's, before the library is loaded."""

    def load(self) -> None:  # noqa: B027
        """Imports the library."""

    def find_gpu_fault(self) -> str | None:
        """Says why the loaded library cannot use the GPU that is visible, and how to mend that."""
        return None

    def has_broken_gpu(self) -> bool:
        """Whether an error has left this process unable to use its GPU ever again."""
        return False

    def release_memory(self) -> None:  # noqa: B027
        """Gives the GPU back the memory that the library has kept from dropped models."""

    def using_threads(self, threads: int) -> AbstractContextManager[object]:
        """A block that computes with so many threads, in a library that can change that."""
        return nullcontext()

    def contained(self) -> AbstractContextManager[object]:
        """A block within which building and training leave the process's state as it was."""
        return nullcontext()

    def seeded(self, seed: int) -> AbstractContextManager[object]:
        """A block to read a data set's items in, which has random generators of its own."""
        return nullcontext()

    def global_settings(self) -> Mapping[str, Setting]:
        """The library's process-wide settings, of which each trial gets its own."""
        return {}

    @abstractmethod
    def building(self, seed: int) -> AbstractContextManager[object]:
        """A block to call the builder in, which seeds whatever draws a model's first weights."""

    def share_bases(self, builder: Any, bases: dict[str, Any]) -> AbstractContextManager[object]:
        """A block in which a builder gets what earlier builds have loaded, which `bases` keeps."""
        return nullcontext()

    def find_estimator(self, built: Any) -> BaseEstimator | None:
        """The Estimator for something else that a builder has returned, if that can have one."""
        return None

    @abstractmethod
    def trial_model(
        self, estimator: Any, layout: Layout, num_epochs: int, sharing: Sharing
    ) -> TrialModel:
        """Binds the Estimator's model to the table's columns, and gets it ready to train.

        It need not use `sharing`; its frozen weights then travel like the others.
        """

    @abstractmethod
    def initial_weights(self, estimator: Any, layout: Layout) -> list[Weight]:
        """The weights that `trial_model` would start from, found without getting ready to train."""
