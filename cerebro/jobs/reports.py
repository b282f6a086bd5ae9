"""Searches and trials as JSON, for the command line and the server alike."""

import json
import logging
import math
from dataclasses import asdict
from typing import Any

from cerebro.credentials import hide_credentials
from cerebro.errors import StoreError
from cerebro.models.stored_model import StoredModel
from cerebro.scheduling.model_record import ModelRecord
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.storage.search_folder import SearchFolder
from cerebro.tracking.outlook import assess_trial

_log = logging.getLogger("cerebro")


def summarize_search(folder: SearchFolder, state: SearchState) -> dict[str, Any]:
    """A search's name, status and winner, with the path of the best model's file.

    A cross-validated winner has no such file, but one for each fold.
    """
    best = state.best
    paths = [_model_path(folder, each) for each in best.models] if best else [None]
    summary = {"name": state.name, "status": state.status, **winners(state)}
    if best and best.folds:
        return summary | {"model_path": None, "fold_model_paths": paths}
    return summary | {"model_path": paths[0]}


def _model_path(folder: SearchFolder, model: ModelRecord) -> str | None:
    try:
        return model.folder and StoredModel(folder, model.folder, model.checksums).model_path()
    except StoreError as error:  # as for a reader who may not write there
        _log.warning("The best model has no path, since its file cannot be made: %s", error)
        return None


def winners(state: SearchState | None) -> dict[str, Any]:
    """The best trial, unless trials were validated on different rows, and the best on each set."""
    best, rankings = (state.best, state.rankings()) if state else (None, {})
    return {
        "best_trial": best.id if best else None,
        "best_params": best.params if best else None,
        "best_score": best.score if best else None,
        "best_trials": {rows or "": ranking[0].id for rows, ranking in rankings.items()},
    }


def describe_trial(
    state: SearchState, trial: TrialRecord, is_driven: bool = False
) -> dict[str, Any]:
    """What every report says of a trial."""
    validated, outlook = trial.last_epoch, assess_trial(trial, is_driven)
    return {
        "id": trial.id,
        "status": state.get_status(trial),
        "score": trial.score,
        "fold_scores": trial.fold_scores,
        "best_epoch": trial.best_epoch,
        "params": trial.params,
        "parent": trial.parent,
        "val_rows": validated.val_rows,
        "row_set": validated.row_set,
        "error": trial.failure,
        "epochs": len(trial.epochs),
        "progress": outlook and asdict(outlook),
    }


def as_json(value: Any) -> str:
    """Strict JSON: null for a number that is not finite, text for an object, and no credential."""
    return json.dumps(_strict(value), default=str, allow_nan=False)


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, str):
        return hide_credentials(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value
