"""Running a trial's hops in the user's own process, as one model that never moves."""

from collections.abc import Sequence
from typing import Any

from cerebro.data.loading.loader import DataLoader
from cerebro.data.loading.options import ReadOptions
from cerebro.errors import CerebroError, SearchFailed
from cerebro.events import Hop, Point
from cerebro.storage.open_store import OpenStore
from cerebro.training import frameworks, hops
from cerebro.training.built_trial import BuiltTrial
from cerebro.training.frozen.sharing import Sharing
from cerebro.training.sidecar import Sidecar
from cerebro.training.spec import SearchSpec
from cerebro.usercode.tracebacks import users_traceback


def replay(spec: SearchSpec, store: OpenStore, itinerary: Sequence[Hop]) -> Any:
    """The model after these hops. A later "begin" starts a child of the trial before it."""
    loader, trial = DataLoader(store, spec.layout, ReadOptions()), None
    sharing = Sharing(loader, spec.settings.keeps_outputs)
    with frameworks.loaded(spec.frameworks):
        for hop in itinerary:
            if hop.kind == "begin":
                parent, trial = trial, BuiltTrial(spec, loader, hop, sharing)
                if parent:
                    trial.model.inherit(Sidecar.loads(parent.sidecar()).extras, parent.values())
            assert trial is not None
            hops.BY_KIND[hop.kind](trial, hop)
    assert trial is not None
    return trial.model.native


def check_first_trial(spec: SearchSpec, store: OpenStore, point: Point) -> None:
    """For a dry run: builds the trial, and makes every check that comes before its first hook."""
    hop, loader = Hop("", 0, "begin", 0, 0, point), DataLoader(store, spec.layout, ReadOptions())
    try:
        with frameworks.loaded(spec.frameworks):
            hops.check(BuiltTrial(spec, loader, hop), hop)
    except CerebroError:
        raise
    except Exception as error:
        raise SearchFailed(f"Trial 0 cannot be built:\n{users_traceback(error)}") from error
