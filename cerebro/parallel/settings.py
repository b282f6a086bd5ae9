"""What a user says of data-parallel training."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Literal

from cerebro.checks import check_integer, finite_number, listed, one_of, positive_number
from cerebro.errors import ConfigError

_OPTIONS = {
    "average": (),
    "async": ("learning_rate",),
    "hogwild": ("learning_rate",),
    "downpour": ("optimizer", "learning_rate", "momentum"),
    "easgd": ("alpha",),
    "gem": ("kappa", "momentum"),
}


@dataclass(frozen=True)
class DataParallel:
    """Trains a trial on all workers at once, each on a copy that exchanges with a central model.

    It is quicker than hopping when trials are few, and it is not sequential SGD.

    Args:
        mode: "average", "async", "hogwild", "downpour", "easgd" or "gem".
        sync_every: A worker's batches between its exchanges; by default, one exchange an epoch.
        optimizer: For "downpour", the central model's own: "sgd", the default, or "adam".
        learning_rate: For "async" and "hogwild", the share of a copy's change that the central
            model takes; 1 / workers by default. For "downpour", its optimizer's; by default
            (1 - momentum) / workers for "sgd", and 0.003 for "adam".
        momentum: For "downpour", 0.5 by default; for "gem", 0.9.
        alpha: For "easgd", the share of their distance that a copy and the central model move
            towards each other; 0.9 / workers by default.
        kappa: For "gem", the energy allowed, as a multiple of the momentum's; 0.25 by default.

    >>> Estimator(model=model, optimizer="adam", loss="mse",
    ...           data_parallel=DataParallel("average", sync_every=10))
    """

    mode: Literal["average", "async", "hogwild", "downpour", "easgd", "gem"]
    sync_every: int | None = None
    _: KW_ONLY
    optimizer: Literal["sgd", "adam"] | None = None
    learning_rate: float | None = None
    momentum: float | None = None
    alpha: float | None = None
    kappa: float | None = None

    def __post_init__(self) -> None:
        one_of("DataParallel's mode", self.mode, list(_OPTIONS))
        if self.sync_every is not None:
            check_integer("sync_every", self.sync_every)
        for name in (field.name for field in fields(self) if field.kw_only):
            if getattr(self, name) is not None and name not in _OPTIONS[self.mode]:
                modes = listed(mode for mode, has in _OPTIONS.items() if name in has)
                raise ConfigError(f'{name} is for {modes}, and not "{self.mode}". Remove it.')
        one_of("The parameter server's optimizer", self.optimizer or "sgd", ("sgd", "adam"))
        for name in ("learning_rate", "alpha", "kappa"):
            if getattr(self, name) is not None:
                positive_number(name, getattr(self, name))
        if (self.alpha or 0) > 1:
            raise ConfigError(f"alpha must be in (0, 1]; got {self.alpha!r}.")
        if self.momentum is not None and not 0 <= finite_number("momentum", self.momentum) < 1:
            raise ConfigError(f"momentum must be in [0, 1); got {self.momentum!r}.")
