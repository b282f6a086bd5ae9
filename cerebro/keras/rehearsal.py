"""Making every check of a trial that comes before its first hook and its first step."""

from cerebro.data.feed import Feed
from cerebro.data.reading import Reading
from cerebro.errors import CerebroError, SearchFailed
from cerebro.events import Hop, Point
from cerebro.keras import hops, internals
from cerebro.keras.blueprint import Blueprint
from cerebro.keras.trainee import Trainee
from cerebro.storage.open_store import OpenStore
from cerebro.usercode.tracebacks import users_traceback


def rehearse(blueprint: Blueprint, store: OpenStore, point: Point) -> None:
    hop = Hop("", 0, "begin", 0, 0, point)
    try:
        with internals.callers_state_kept():
            hops.check(
                Trainee(blueprint, hop),
                Feed(store, blueprint.layout, Reading()),
                hop,
                blueprint.settings,
            )
    except CerebroError:
        raise
    except Exception as error:
        raise SearchFailed(f"Trial 0 cannot be built:\n{users_traceback(error)}") from error
