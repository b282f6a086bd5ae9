"""The five searches. Each adds a policy to what `Search` does."""

from dataclasses import KW_ONLY, field
from typing import Literal

from cerebro.checks import check_integer, finite_number, one_of
from cerebro.errors import ConfigError
from cerebro.scheduling.policies.asha import ASHA, rung_epochs
from cerebro.scheduling.policies.base import Policy
from cerebro.scheduling.policies.full import (
    AdaptiveFullTraining,
    FullTraining,
    Sampler,
    grid_sampler,
    random_sampler,
    warm_first,
)
from cerebro.scheduling.policies.model import ModelSampler
from cerebro.scheduling.policies.patient_asha import PatientASHA
from cerebro.scheduling.policies.pbt import PBT
from cerebro.scheduling.policies.repeats import without_repeats
from cerebro.scheduling.policies.tpe import TPESampler
from cerebro.space.tree import Space
from cerebro.tune.definition import Arguments, takes_arguments
from cerebro.tune.search import Search


@takes_arguments
class GridSearch(Search):
    """Trains every combination of the space's values. `Search` has the arguments.

    >>> space = {"lr": hp_choice([1e-2, 1e-3]), "width": hp_choice([16, 64])}
    >>> result = GridSearch(backend, store, build, space, num_epochs=5).fit(df)
    """

    num_models: int = field(init=False)

    def __post_init__(self) -> None:
        self._grid = Space(self.search_space).grid()
        self.num_models = len(self._grid)
        super().__post_init__()

    def _policy(self, space: Space, num_epochs: int) -> Policy:
        return FullTraining(grid_sampler(self._grid))


@takes_arguments
class RandomSearch(Search):
    """Trains `num_models` distinct draws from the space. `Search` has the other arguments.

    >>> space = {"lr": hp_loguniform(low=1e-4, high=1e-1)}
    >>> result = RandomSearch(backend, store, build, space, num_models=20, num_epochs=5).fit(df)
    """

    def _policy(self, space: Space, num_epochs: int) -> Policy:
        return FullTraining(_draw_distinct(space, random_sampler(space)), space.size)


@takes_arguments
class _WithParallelism(Arguments):
    """Puts `parallelism` before `verbose`, which is where a script for cerebro-dl has it."""

    parallelism: int | None = None


@takes_arguments
class TPESearch(Search, _WithParallelism):
    """Draws each trial from where earlier ones did well. `Search` has the other arguments.

    Args:
        num_models: The number of trials.
        parallelism: How many train at once; one and a half for each worker by default. Fewer
            learn more from each other, and leave workers idle.

    >>> result = TPESearch(backend, store, build, space, num_models=40, num_epochs=5).fit(df)
    """

    def _policy(self, space: Space, num_epochs: int) -> Policy:
        at_once = self.parallelism
        if at_once is not None:
            at_once = check_integer("parallelism", at_once)
        return AdaptiveFullTraining(_draw_distinct(space, TPESampler(space)), at_once, space.size)


@takes_arguments
class ASHASearch(Search):
    """Trains many trials briefly, and only the best for long. `Search` has the other arguments.

    Args:
        num_models: The number of trials.
        min_epochs: The epochs of the lowest rung: the earliest at which trials are judged.
        reduction_factor: Each rung has this many times the epochs of the one below, and takes
            one in this many of its trials.
        brackets: Above 1, asynchronous Hyperband: bracket s starts its trials at rung s.
        sampler: "model" draws from a model of all epochs' scores, and is patient with trials that
            start slowly. "random" is plain ASHA, and "tpe" is that with Optuna's TPE.

    >>> result = ASHASearch(backend, store, build, space, num_models=27, num_epochs=9).fit(df)
    """

    _: KW_ONLY
    min_epochs: int = 1
    reduction_factor: int = 3
    brackets: int = 1
    sampler: Literal["random", "tpe", "model"] = "model"

    def __post_init__(self) -> None:
        self._min_epochs = check_integer("min_epochs", self.min_epochs)
        self._eta = check_integer("reduction_factor", self.reduction_factor, 2)
        self._brackets = check_integer("brackets", self.brackets)
        self._sampler = one_of("sampler", self.sampler, ("random", "tpe", "model"))
        super().__post_init__()

    def _policy(self, space: Space, num_epochs: int) -> Policy:
        if self._min_epochs > num_epochs:
            raise ConfigError(f"min_epochs is {self._min_epochs}, above num_epochs ({num_epochs}).")
        rungs = rung_epochs(self._min_epochs, self._eta, num_epochs)
        if self._brackets > len(rungs):
            raise ConfigError(
                f"brackets is {self._brackets}, but the rungs are at {rungs} epochs, and each "
                f"bracket starts at its own. Use at most {len(rungs)}."
            )
        schedule = self._min_epochs, self._eta, self._brackets, space.size
        if self._sampler == "model":
            model = ModelSampler(space)
            return PatientASHA(_draw_distinct(space, model), *schedule, model)
        is_tpe = self._sampler == "tpe"
        sampler = TPESampler(space, rungs[:2]) if is_tpe else random_sampler(space)
        return ASHA(_draw_distinct(space, sampler), *schedule, learns=is_tpe)

    def _searcher(self) -> str:
        return (
            f"ASHASearch(min_epochs={self._min_epochs}, reduction_factor={self._eta}, "
            f"brackets={self._brackets}, sampler={self._sampler})"
        )


@takes_arguments
class PBTSearch(Search):
    """Replaces weak trials with varied copies of strong ones. `Search` has the other arguments.

    Each copy is a new trial, whose `parent` is the strong one, and whose history continues it.

    Args:
        num_models: The size of the population.
        perturbation_interval: Epochs between a trial's comparisons with the others.
        quantile_fraction: The share of the population that counts as weak, and as strong.
        resample_probability: How often a parameter is drawn anew, and not just nudged.

    >>> result = PBTSearch(backend, store, build, space, num_models=8, num_epochs=20).fit(df)
    """

    _: KW_ONLY
    perturbation_interval: int = 1
    quantile_fraction: float = 0.25
    resample_probability: float = 0.25

    def __post_init__(self) -> None:
        check_integer("num_models", self.num_models, 2)
        self._interval = check_integer("perturbation_interval", self.perturbation_interval)
        self._quantile = finite_number("quantile_fraction", self.quantile_fraction)
        self._resample = finite_number("resample_probability", self.resample_probability)
        if not 0 < self._quantile <= 0.5:
            raise ConfigError(f"quantile_fraction must be in (0, 0.5]; got {self._quantile!r}.")
        if not 0 <= self._resample <= 1:
            raise ConfigError(f"resample_probability must be in [0, 1]; got {self._resample!r}.")
        super().__post_init__()

    def _policy(self, space: Space, num_epochs: int) -> Policy:
        return PBT(space, self._interval, self._quantile, self._resample)

    def _searcher(self) -> str:
        return (
            f"PBTSearch(perturbation_interval={self._interval}, "
            f"quantile_fraction={self._quantile}, resample_probability={self._resample})"
        )


def _draw_distinct(space: Space, sampler: Sampler) -> Sampler:
    """Draws a warm start's points and then the sampler's, each at most once."""
    return without_repeats(space, warm_first(space, sampler))
