"""Building a stored search's trials again, to see whether the builder still makes the same."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from cerebro.errors import CerebroError, DataError
from cerebro.events import Point
from cerebro.training.builds.inventory import (
    Items,
    digest_item,
    find_differences,
    name_paths,
    take_inventory,
)
from cerebro.training.datasets import INVENTORY_PATHS, find_sources, take_data_inventory
from cerebro.training.spec import SearchSpec
from cerebro.usercode.tracebacks import users_traceback


class Witness(NamedTuple):
    """A trial, with the inventory that was taken when it began."""

    trial: int
    fold: int | None
    point: Point
    inventory: Items


class Testimony(NamedTuple):
    """How a witness differs now, as a phrase; or else the `error` that building it raised."""

    trial: int = 0
    difference: str | None = None
    error: str | None = None


def examine(spec: SearchSpec, witnesses: Sequence[Witness]) -> Testimony:
    """The testimony of the first witness that is not built as it was; an empty one if all are."""
    for witness in witnesses:
        try:
            paths = _compare(spec.of_fold(witness.fold), witness)
        except DataError:
            return Testimony(witness.trial, "the columns that the builder asks summary for")
        except (Exception, SystemExit) as error:
            cause = str(error) if isinstance(error, CerebroError) else users_traceback(error)
            return Testimony(witness.trial, error=cause)
        if set(paths).intersection(INVENTORY_PATHS):
            return Testimony(witness.trial, "the data (its items, or files that it reads)")
        if paths:
            where = ", ".join(name_paths(paths)[:3]) or "it lacks a part"
            return Testimony(
                witness.trial,
                f"what the builder builds (for trial {witness.trial}: {where}), as when a file or "
                "an environment variable that it reads has changed",
            )
    return Testimony()


def _compare(spec: SearchSpec, witness: Witness) -> list[str]:
    def rebuild() -> Items:
        with spec.built(witness.point, witness.trial) as estimator:
            sources = find_sources(estimator, spec.layout, spec.datasets)
            return take_inventory(estimator) | take_data_inventory(sources, estimator.framework)

    fresh = rebuild()
    unseen = {digest_item(path) for path in INVENTORY_PATHS if path not in fresh}  # as in a refit
    stored = {key: value for key, value in witness.inventory.items() if key not in unseen}
    if not find_differences(stored, fresh, fresh):
        return []
    time.sleep(1)  # so that a seed from the clock differs too
    return find_differences(stored, fresh, rebuild())
