"""Running a trial's hops in the user's own process, as one model that never moves."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cerebro.data.loading.loader import DataLoader
from cerebro.data.loading.options import ReadOptions
from cerebro.errors import CerebroError, SearchFailed
from cerebro.events import Hop, Logs, Point
from cerebro.layout import Layout
from cerebro.storage.open_store import OpenStore
from cerebro.training import frameworks, hops
from cerebro.training.builds import inheritance
from cerebro.training.built_trial import BuiltTrial
from cerebro.training.frozen.sharing import Sharing
from cerebro.training.serving.members import require_alike
from cerebro.training.spec import SearchSpec
from cerebro.training.travel.copies import use_private_copy
from cerebro.usercode.code import list_extras
from cerebro.usercode.tracebacks import users_traceback

FEW_STEPS = 5


def replay(spec: SearchSpec, store: OpenStore, itineraries: Sequence[Sequence[Hop]]) -> Any:
    """The model after a trial's hops. With an itinerary for each fold, it is their average."""
    loader = DataLoader(store, spec.layout, ReadOptions())
    sharing = Sharing(loader)
    with frameworks.loaded(spec.frameworks):
        if len(itineraries) > 1 and "summary" in list_extras(spec.code().builder):
            built = [BuiltTrial(spec, loader, each[0], sharing) for each in itineraries]
            require_alike([each.estimator for each in built], built[0].model.signature)
        trials = []
        for itinerary in itineraries:
            with use_private_copy(spec.code()) as code:
                trials.append(_retrace(itinerary, replace(spec, code=code.copy), loader, sharing))
        models = [trial.model.native for trial in trials]
        if len(models) == 1:
            return models[0]
        signatures = [trial.model.signature for trial in trials]
        serving = frameworks.named(trials[0].estimator.framework).serving
        return serving.combine(models, signatures, [1.0] * len(models))


def _retrace(
    itinerary: Sequence[Hop], spec: SearchSpec, loader: DataLoader, sharing: Sharing
) -> BuiltTrial:
    """Make the hops. A later "begin" starts a child of the trial before it."""
    trial = None
    for hop in itinerary:
        if hop.kind == "begin":
            parent, trial = trial, BuiltTrial(spec, loader, hop, sharing)
            if parent:
                with parent.surroundings.in_use():
                    extras, values = parent.model.capture()
                with trial.surroundings.in_use():
                    inheritance.inherit(trial, hop.constants, extras, values)
        assert trial is not None
        with trial.surroundings.in_use():
            hops.BY_KIND[hop.kind](trial, hop)
    assert trial is not None
    return trial


def take_few_steps(spec: SearchSpec, store: OpenStore, point: Point) -> Logs:
    """Takes a trial through all of its hooks, with one short epoch. Returns that epoch's logs."""
    hop = Hop("", 0, "begin", 0, 0, point, fold=0 if spec.layout.folds else None)
    loader = DataLoader(store, spec.layout, ReadOptions())
    sharing = Sharing(loader)
    sharing.outputs = None
    with frameworks.loaded(spec.frameworks), use_private_copy(spec.code()) as code:
        trial = BuiltTrial(replace(spec, code=code.copy), loader, hop, sharing)
        trial.most_batches = FEW_STEPS
        with trial.surroundings.in_use():
            hops.begin(trial, hop)
            hops.visit(trial, replace(hop, kind="train", first=True, last=True))
            logs: Logs = hops.visit(trial, replace(hop, kind="validate", first=True, last=True))[
                "logs"
            ]
            trial.capture()  # which refuses new state that could not travel
            hops.finish(trial, replace(hop, kind="finish", epoch=1))
    return logs


def check_first_trial(spec: SearchSpec, store: OpenStore, point: Point) -> Layout:
    """For a dry run: builds the trial, and makes every check that comes before its first hook.

    It returns the trial's layout, which with folds is the first one's.
    """
    hop = Hop("", 0, "begin", 0, 0, point, fold=0 if spec.layout.folds else None)
    loader = DataLoader(store, spec.layout, ReadOptions())
    try:
        with frameworks.loaded(spec.frameworks), use_private_copy(spec.code()) as code:
            trial = BuiltTrial(replace(spec, code=code.copy), loader, hop)
            with trial.surroundings.in_use():
                hops.check(trial, hop)
            return trial.loader.layout
    except CerebroError:
        raise
    except Exception as error:
        raise SearchFailed(f"Trial 0 cannot be built:\n{users_traceback(error)}") from error
