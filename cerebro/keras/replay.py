"""Training a trial again in this process, as one model that never moves."""

from collections.abc import Sequence
from typing import Any

from cerebro.data.feed import Feed
from cerebro.data.reading import Reading
from cerebro.events import Hop
from cerebro.keras import hops, inheritance, internals
from cerebro.keras.blueprint import Blueprint
from cerebro.keras.quiet import quiet_tracing
from cerebro.keras.sidecar import Sidecar
from cerebro.keras.trainee import Trainee
from cerebro.storage.open_store import OpenStore


def replay(blueprint: Blueprint, store: OpenStore, itinerary: Sequence[Hop]) -> Any:
    """The model after these hops. A later "begin" starts a child of the trial before it."""
    feed = Feed(store, blueprint.layout, Reading())
    trainee = None
    with internals.callers_state_kept(), quiet_tracing():
        for hop in itinerary:
            if hop.kind == "begin":
                parent, trainee = trainee, Trainee(blueprint, hop)
                if parent:
                    inheritance.inherit(trainee, Sidecar.loads(parent.sidecar()), parent.values())
            assert trainee is not None
            hops.BY_KIND[hop.kind](trainee, feed, hop, blueprint.settings)
    assert trainee is not None
    return trainee.model
