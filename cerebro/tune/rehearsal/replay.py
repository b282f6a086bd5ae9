"""Training a stored trial again, in its recorded order."""

import warnings
from dataclasses import replace
from typing import Any

from cerebro.data.prepare.partitions import in_threads, require_unchanged
from cerebro.data.profiling.missing import Missing
from cerebro.driver.requirements import DataRequirements, describe_withheld
from cerebro.driver.resuming.rebuilding import make_spec
from cerebro.errors import ConfigError
from cerebro.scheduling.itinerary import itinerary, lineage
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.training import frameworks
from cerebro.training.builds.witnesses import Testimony, Witness, examine
from cerebro.training.replay import replay
from cerebro.training.spec import SearchSpec
from cerebro.tune.same_code import require_same_builder
from cerebro.tune.stored_search import StoredSearch
from cerebro.usercode.code import UserCode


def replay_trial(search: StoredSearch, state: SearchState, trial: TrialRecord) -> Any:
    """A trial that raised an error may have an edited builder, as with a `breakpoint()` in it."""
    has_raised, store = trial.error is not None and trial.blame != "diverged", search.folder.store
    if len(trial.epochs) == trial.inherited and not has_raised:
        raise ConfigError(f"Trial {trial.id} finished no epoch, so there is nothing to replay.")
    if other := next((t for t in lineage(state, trial) if t.parallel), None):
        raise ConfigError(
            f'Trial {other.id} was trained data-parallel ("{other.parallel}"), which is not '
            "sequential SGD, so neither it nor a copy of it can be replayed."
        )
    try:
        code = search.code(lineage(state, trial))
    except ConfigError as lack:
        raise ConfigError(f"replay needs the builder. {lack}") from None
    names = frameworks.find_used(code)
    frameworks.require_same_environment(names, state.fingerprint)
    datasets = search.require_datasets(state.layout, "replay")

    def examine_here(own: UserCode, witnesses: list[Witness]) -> Testimony:
        with frameworks.loaded(names):
            spec = replace(make_spec(state, own.copy, names), datasets=datasets)
            return examine(spec, witnesses)

    if not has_raised:
        require_same_builder(search, state, "replay", examine_here)
    if state.settings.has_scorer:  # callbacks and schedulers may go by it
        code = replace(code, scorer=search.require_scorer("replay"))
    layout, models = require_unchanged(store, state.layout, in_threads), trial.models
    if has_raised:  # perhaps before the journal had the columns that it reads
        wanted = DataRequirements(layout.features, layout.labels, Missing.of("error"))
        layout = describe_withheld(store, layout, state.settings.in_order, wanted, in_threads)
        models = (trial.get_model(trial.failed_hop[2]),) if trial.failed_hop else models
    epochs = state.limits.num_epochs
    spec = SearchSpec(code.copy, state.settings, layout, epochs, names, datasets=datasets)
    model = replay(spec, store, [itinerary(state, each) for each in models])
    if has_raised:
        warnings.warn(f"Trial {trial.id} has passed the place where it failed.", stacklevel=3)
    return model
