"""A trial's learning rates: all its schedules, and how far along them it is."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

from cerebro.errors import ConfigError
from cerebro.events import Mode
from cerebro.torch.estimator import Estimator, list_optimizers, list_schedulers, makes_scheduler
from cerebro.torch.stepping.schedules import Schedule

_SCHEDULED = ("lr", "momentum", "betas")
_PLATEAU = ("best", "num_bad_epochs", "cooldown_counter")


class Rates:
    """Steps the Estimator's schedulers, and makes those that it gives as functions.

    Attributes:
        schedulers: One for each of `list_schedulers`; None until its function has been called.
            They must travel with the trial.
        steps: The position of those that follow optimizer steps.
        epochs: The position of the others.
        total_steps: What the functions were last given.
        stride: How far each optimizer step moves `steps`.
    """

    def __init__(self, estimator: Estimator) -> None:
        self._estimator, self._given = estimator, list_schedulers(estimator)
        self.schedulers = [None if makes_scheduler(each) else each for _, each in self._given]
        self.needs_plan = None in self.schedulers
        self._built = [
            [{name: group[name] for name in _SCHEDULED if name in group} for group in groups]
            for groups in self._list_groups()
        ]
        self._parent: dict[str, Any] | None = None
        self.move_to(0, 0, None)

    def move_to(self, steps: int, epochs: int, total_steps: int | None) -> None:
        """Takes note of where the schedulers stand, as after they have been restored."""
        self.steps, self.epochs, self.total_steps = steps, epochs, total_steps
        self.stride: Fraction | int = 1
        self._owed: Fraction | int = 0
        by_step = self._estimator.scheduler_interval == "step"
        self.schedules = [
            Schedule(scheduler, by_step, makes_scheduler(given))
            for scheduler, (_, given) in zip(self.schedulers, self._given, strict=True)
            if scheduler is not None
        ]

    @property
    def by_step(self) -> bool:
        return any(schedule.by_step for schedule in self.schedules)

    @property
    def watches_metric(self) -> bool:
        return any(schedule.plateau is not None for schedule in self.schedules)

    def get_lent(self) -> Any:
        """Gives what callbacks have as their `lr_scheduler`."""
        if not self.needs_plan:
            return self._estimator.lr_scheduler
        is_list = isinstance(self._estimator.lr_scheduler, list) or len(self.schedulers) > 1
        return self.schedulers if is_list else self.schedulers[0]

    def plan(self, total_steps: int) -> None:
        """Makes the schedulers for so many steps in all, and takes them to where the trial is."""
        if total_steps == self.total_steps:
            return
        kept = [s.scheduler for s in self.schedules if s.plateau is not None or not s.is_planned]
        optimizers = list_optimizers(self._estimator)
        for number, (optimizer, function) in enumerate(self._given):
            if not any(self.schedulers[number] is each for each in kept):
                _reset(optimizer, self._built[optimizers.index(optimizer)])
                self.schedulers[number] = _make_scheduler(function, optimizer, total_steps)
        self.move_to(self.steps, self.epochs, total_steps)
        self._catch_up([s for s in self.schedules if not any(s.scheduler is k for k in kept)])

    def follow_step(self) -> None:
        self.skip(self.stride)

    def skip(self, steps: Fraction | int) -> None:
        """Moves the schedules that follow optimizer steps on by so many."""
        whole, self._owed = divmod(self._owed + steps, 1)
        for _ in range(whole):
            self.steps += 1
            for schedule in self.schedules:
                if schedule.by_step and self._reaches(schedule, self.steps):
                    schedule.advance(self.steps)

    def end_epoch(self, score: float) -> None:
        self.epochs += 1
        for schedule in self.schedules:
            if not schedule.by_step:
                schedule.advance(self.epochs, score)

    def check_direction(self, metric: str, mode: Mode | None) -> None:
        for schedule in self.schedules:
            if schedule.plateau is not None and schedule.plateau.mode != mode:
                name = type(schedule.scheduler).__name__
                raise ConfigError(f'{name} gets "{metric}", so it needs mode="{mode}".')

    def describe(self) -> dict[str, Any]:
        """Gives the position, and what a child needs of the schedules that watch the metric."""
        plateaus = {}
        for schedule in self.schedules:
            if schedule.plateau is not None:
                number = self._find_optimizer(schedule)
                pairs = zip(self._list_groups()[number], self._built[number], strict=False)
                decays = [float(g["lr"] / built["lr"]) if built["lr"] else 1 for g, built in pairs]
                state = {k: v for k, v in vars(schedule.plateau).items() if k in _PLATEAU}
                plateaus[number] = state, decays
        return {"position": (self.steps, self.epochs, self.total_steps), "plateaus": plateaus}

    def succeed(self, parent: dict[str, Any]) -> None:
        """Takes its own schedules to where those of a parent, of this description, were."""
        self._parent = parent
        steps, epochs, _ = parent["position"]
        self.move_to(steps, epochs, None)
        with self._without_added_groups():
            self._catch_up(self.schedules)

    def _catch_up(self, schedules: list[Schedule]) -> None:
        with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
            for position in range(1, max(self.steps, self.epochs) + 1 if schedules else 0):
                for schedule in schedules:
                    end = self.steps if schedule.by_step else self.epochs
                    if position <= end and self._reaches(schedule, position):
                        schedule.advance(position)
        for schedule in schedules:
            inherited = self._parent and self._parent["plateaus"].get(
                self._find_optimizer(schedule)
            )
            if schedule.plateau is not None and inherited:
                state, decays = inherited
                vars(schedule.plateau).update(state)
                for group, decay in zip(schedule.scheduler.optimizer.param_groups, decays):  # noqa: B905
                    group["lr"] *= decay

    def _reaches(self, schedule: Schedule, position: int) -> bool:
        """A planned schedule stays at its end."""
        return not (schedule.is_planned and schedule.by_step) or position <= (self.total_steps or 0)

    @contextmanager
    def _without_added_groups(self) -> Iterator[None]:
        """Hides the groups that a callback has added, which were not scheduled till then."""
        added = []
        for groups, built in zip(self._list_groups(), self._built, strict=True):
            added.append(groups[len(built) :])
            del groups[len(built) :]
        yield
        for groups, own in zip(self._list_groups(), added, strict=True):
            groups += own

    def _list_groups(self) -> list[list[dict[str, Any]]]:
        return [optimizer.param_groups for optimizer in list_optimizers(self._estimator)]

    def _find_optimizer(self, schedule: Schedule) -> int:
        return list_optimizers(self._estimator).index(schedule.scheduler.optimizer)


def _reset(optimizer: Any, built: list[dict[str, Any]]) -> None:
    """Undoes what an earlier scheduler, or a parent's, has set."""
    for number, group in enumerate(optimizer.param_groups):
        group["lr"] = group.pop("initial_lr", group["lr"])
        group.update(built[number] if number < len(built) else {})


def _make_scheduler(function: Any, optimizer: Any, total_steps: int) -> Any:
    scheduler = function(optimizer, total_steps)
    if getattr(scheduler, "optimizer", None) is not optimizer:
        raise ConfigError(
            "As a function, lr_scheduler must return a scheduler of the optimizer that it is "
            f"given; got {scheduler!r:.200}."
        )
    return scheduler
