"""All that is needed to build any trial of a search, and calling its builder."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from cerebro.checks import listed
from cerebro.data.summary import Summary
from cerebro.errors import ConfigError
from cerebro.events import Point, Settings
from cerebro.layout import Layout
from cerebro.models.artifact import Member
from cerebro.seeds import derive_seed
from cerebro.training import frameworks
from cerebro.training.builds.forks import ending_forks
from cerebro.training.datasets import PackedDatasets
from cerebro.training.estimator import BaseEstimator
from cerebro.training.travel.copies import use_private_copy
from cerebro.usercode.code import UserCode, list_extras


@dataclass(frozen=True)
class SearchSpec:
    """A search, as a worker sees it. Each call of `code` gives a copy for one build.

    With `resamples`, each model is measured for the interval that the search ends with.
    `datasets` are those that `fit` was given in place of a table.
    """

    code: Callable[[], UserCode]
    settings: Settings
    layout: Layout
    num_epochs: int
    frameworks: tuple[str, ...] = frameworks.DEFAULT
    resamples: bool = False
    datasets: PackedDatasets | None = None

    def __post_init__(self) -> None:
        if self.layout.train.slicing is None:
            layout = self.layout.sliced(self.settings.epochs_per_pass, self.settings.whole_batches)
            object.__setattr__(self, "layout", layout)

    def of_fold(self, number: int | None) -> "SearchSpec":
        return replace(self, layout=self.layout.of_fold(number))

    @contextmanager
    def built(self, point: Point, trial: int) -> Iterator[BaseEstimator]:
        """A trial's Estimator, to look at. What its builder has set holds until the block ends."""
        code, summary = self.code(), Summary(self.layout)
        with frameworks.surroundings(self.frameworks, code).in_use():
            yield build(code, point, self.settings.seed, trial, summary, self.frameworks)


def build(
    code: UserCode, point: Point, seed: int, trial: int, summary: Summary, names: tuple[str, ...]
) -> BaseEstimator:
    """Calls the builder, the same way in every process. `names` are the frameworks to seed."""
    params, extras = code.params(point), {"summary": summary, "trial_id": trial}
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(frameworks.named(name).building(derive_seed(seed, "build", trial)))
        stack.enter_context(ending_forks())
        estimator = code.builder(
            params, **{name: extras[name] for name in list_extras(code.builder)}
        )
    estimator = as_estimator(estimator, names)
    if not isinstance(estimator, BaseEstimator):
        raise ConfigError(
            f"The builder returned {type(estimator).__name__} for {params!r}, but it must return a "
            f"{frameworks.package(names[0])}.Estimator. End it with: "
            "return Estimator(model=model, optimizer=..., loss=...)"
        )
    if estimator.framework not in names:
        raise ConfigError(
            f'The builder returned an Estimator of "{estimator.framework}", but its code refers '
            f"only to {listed(names)}, so that framework was not seeded. Import the Estimator "
            f"from {frameworks.package(estimator.framework)} in the builder."
        )
    return estimator


def as_estimator(built: Any, names: tuple[str, ...]) -> Any:
    """What a builder returned, within an Estimator if it is a model that needs no more."""
    for name in names:
        if not isinstance(built, BaseEstimator):
            built = frameworks.named(name).find_estimator(built) or built
    return built


def build_again(member: Member, why: str) -> Any:
    """The Estimator of a stored model's trial. `why` says what needs it, if there is no builder."""
    rebuild, name = member.rebuild, member.card.framework
    if rebuild is None:
        raise ConfigError(
            f"Trial {member.trial}'s model needs its builder, because {why.rstrip('.')}. "
            f"{member.no_builder}"
        )
    with frameworks.loaded([name]), use_private_copy(rebuild.code()) as code:
        own, summary = frameworks.surroundings([name]), rebuild.summary
        with own.in_use():
            estimator = build(code, rebuild.point, rebuild.seed, member.trial, summary, (name,))
    vars(estimator)["_builders_settings"] = own.changes
    return estimator


def builders_settings(estimator: BaseEstimator) -> AbstractContextManager[None]:
    """Within this, what the builder set in its library holds, if `build_again` called it."""
    changes = vars(estimator).get("_builders_settings")
    if not changes:
        return nullcontext()
    own = frameworks.surroundings([estimator.framework])
    own.changes = changes
    return own.borrowed()
