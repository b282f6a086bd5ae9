"""A trial as users see it."""

from dataclasses import dataclass, field
from typing import Any

from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import Status
from cerebro.storage.open_store import PathLike
from cerebro.tune.stored_search import StoredSearch
from cerebro.tune.trained import TrainedModel


@dataclass(frozen=True)
class Trial:
    """One set of parameters, and how its training went.

    Attributes:
        id: Counts from 0, in the order of creation.
        params: What the builder got.
        status: "completed", "stopped" or "failed"; while live, "pending", "running" or "paused".
        score: The validation metric of its stored model; None if there is none, and for a refit.
            While the trial is being extended, that is still the model that it had finished.
        history: For each of "train_loss", "val_loss" and so on, a value an epoch.
        visits: For each epoch, the partitions in the order that they were trained on; for a
            data-parallel trial, which trains on all at once, in numerical order.
        error: Why it failed, with your own traceback. If only its extension failed, the trial is
            "stopped", and has its earlier model, score and history.
        parent: The id of the trial that it is a copy of, by PBT or by `clone`.
        val_rows: How many rows its score is over.
        row_set: Equal for trials that were validated on the same rows.
        fold_scores: Under `KFold`, each fold's score. `score` is their mean, and so is each value
            in `history`. `visits` are those of the first fold that trained longest.
    """

    id: int
    params: dict[str, Any]
    status: Status
    score: float | None
    history: dict[str, list[Any]] = field(repr=False)
    visits: list[list[int]] = field(repr=False)
    error: str | None = field(repr=False)
    parent: int | None = field(repr=False)
    val_rows: int | None = field(repr=False)
    row_set: str | None = field(repr=False)
    _model: TrainedModel = field(repr=False, compare=False)
    fold_scores: list[float] | None = field(default=None, repr=False)

    def keras(self) -> Any:
        """The trained `keras.Model`, loaded on the first call."""
        return self._model.keras()

    def torch(self) -> Any:
        """The trained `nn.Module`, in eval mode. After `load_result` it needs the builder."""
        return self._model.torch()

    def state_dict(self) -> dict[str, Any]:
        """The trained PyTorch model's tensors by name. It needs no builder."""
        return self._model.state_dict()

    def transform(self, data: Any) -> Any:
        """`data` with this trial's predictions added, as `result.transform` adds the best one's."""
        return self._model.transform(data)

    def export(self, path: PathLike) -> None:
        """Write this trial's model, as `result.export` writes the best one's."""
        self._model.export(path)

    def save_pretrained(self, path: PathLike) -> None:
        """Write this trial's model, as `result.save_pretrained` writes the best one's."""
        self._model.save_pretrained(path)


def trial_of(stored_search: StoredSearch, state: SearchState, number: int) -> Trial:
    """The user's view of one trial, as it stands in `state`."""
    record = state.trials[number].snapshot()
    finished, params = record.finished or record, stored_search.params(record)
    return Trial(
        record.id,
        params,
        state.get_status(record),
        finished.score,
        record.history,
        [list(epoch.trained) for epoch in record.epochs],
        record.failure,
        record.parent,
        finished.last_epoch.val_rows,
        finished.last_epoch.row_set,
        TrainedModel(
            params,
            finished.history,
            lambda: stored_search.artifact(state, finished),
            lambda: stored_search.open_models(state, finished),
            stored_search.folder.store,
            state.layout.val.folder,
        ),
        finished.fold_scores,
    )


def get_trained_model(trial: Trial) -> TrainedModel:
    return trial._model
