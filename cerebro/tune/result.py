"""What a search returns."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, Self

from cerebro.backend.base import Backend
from cerebro.checks import check_integer, counted, listed, require_extra, suggestion
from cerebro.driver.run import explain_failure, no_single_winner
from cerebro.errors import ConfigError, SearchFailed
from cerebro.parallel.settings import DataParallel
from cerebro.scheduling.importances import importances
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.status import search_status
from cerebro.scheduling.trial import TrialRecord
from cerebro.storage.journal import Bookmark
from cerebro.storage.open_store import OpenStore, PathLike
from cerebro.storage.search_folder import SearchFolder, search_names
from cerebro.storage.store import Store, opened
from cerebro.tracking.display.standings import Standings, headline, varying
from cerebro.tracking.metrics import collect_metrics, find_directions, find_front
from cerebro.tune.ensembles.model import Ensemble
from cerebro.tune.ensembles.selection import choose_weights
from cerebro.tune.judging.evaluation import Comparison, compare, evaluate
from cerebro.tune.refit import refit
from cerebro.tune.rehearsal.replay import replay_trial
from cerebro.tune.stored_search import StoredSearch
from cerebro.tune.trained import TrainedModel
from cerebro.tune.trial import Trial, get_trained_model, trial_of
from cerebro.usercode.code import Builder

History = dict[str, list[Any]]


class ModelSelectionResult:
    """Every trial of a search. Where a method speaks of one model, it is the best.

    Attributes:
        name: The search's name in its store.
        status: "completed"; "stopped" by its budget or its user; else "running" while a
            driver has it, and "paused" while none does.
        trials: Each `Trial`, in the order of creation.
        comparable: Whether all trials were validated on the same rows.

    >>> result = search.fit(df)
    >>> result.best_params
    >>> result.transform(test_df)
    >>> result.keras().save("best.keras")
    """

    def __init__(self, stored_search: StoredSearch, state: SearchState) -> None:
        self.name = state.name
        self.status = state.status
        self.trials = [trial_of(stored_search, state, trial.id) for trial in state.trials]
        self.comparable = state.comparable
        self._stored_search = stored_search
        self._state = state

    def __repr__(self) -> str:
        best = f", best={self.best_trial!r}" if self._state.best else ""
        trials = counted(len(self.trials), "trial")
        return f"ModelSelectionResult({self.name!r}, {self.status}, {trials}{best})"

    def _repr_html_(self) -> str:
        title = f'Search "{self.name}", {self.status}: {headline(self._state)}'
        return Standings.of(self._state, 50).as_html(title)

    @property
    def best_trial(self) -> Trial:
        """The finished trial with the best score. All must have been validated on the same rows."""
        if best := self._state.best:
            return self.trials[best.id]
        if self._state.rankings():
            raise no_single_winner(self._state)
        if self.status == "failed":
            raise explain_failure(self._state)
        if self.status == "stopped":
            raise SearchFailed(f'"{self.name}" was stopped before any trial had finished an epoch.')
        raise ConfigError(f'No trial of "{self.name}" has finished yet. Let it run, or resume it.')

    @property
    def best_trials(self) -> dict[str | None, Trial]:
        """For each `row_set`, the best of the finished trials that were validated on those rows.

        >>> for trial in result.best_trials.values():
        ...     print(trial.val_rows, trial.score, trial.params)
        """
        rankings = self._state.rankings()
        return {rows: self.trials[ranking[0].id] for rows, ranking in rankings.items()}

    @property
    def best_params(self) -> dict[str, Any]:
        """What the builder got for the best trial."""
        return self.best_trial.params

    @property
    def best_score(self) -> float | None:
        """The best trial's score. It was chosen for being high, so `evaluate` on new rows too."""
        return self.best_trial.score

    @property
    def classes(self) -> list[Any] | dict[str, list[Any]]:
        """The labels that the best model's output units stand for, in their order."""
        return self.get_best_model().classes

    def evaluate(self, data: Any, top: int = 1) -> Any:
        """A DataFrame of the best trials' metrics on `data`, each with a 95% bootstrap interval.

        It has a row for each trial and metric, and the columns trial, metric, value, low and high.

        Args:
            data: A table with labels, as for `fit`, that the search has not seen.
            top: How many of the best trials to evaluate, for each `row_set`.

        >>> result.evaluate(test_df, top=3)
        """
        import pandas as pd

        rankings, top = self._state.rankings(), check_integer("top", top)
        if not rankings:
            _ = self.best_trial  # which says why
        trials = [trial for ranking in rankings.values() for trial in ranking[:top]]
        if self._state.settings.has_scorer and self._stored_search.scorer is None:
            warnings.warn("A loaded result has no Scorer, so its metric is left out.", stacklevel=2)
        artifacts = [self._stored_search.artifact(self._state, trial) for trial in trials]
        return pd.DataFrame(evaluate(self._stored_search, self._state, artifacts, data))

    def compare(self, a: int, b: int, data: Any = None) -> Comparison:
        """Trial `a`'s score less trial `b`'s, with a 95% interval that is paired by row.

        Args:
            a: A trial's id.
            b: Another's.
            data: A table with labels; by default, the validation rows.

        >>> gap = result.compare(3, 7, test_df)
        >>> gap.low <= 0 <= gap.high  # then these rows cannot tell them apart
        """
        trials = self._record(a, "a"), self._record(b, "b")
        return compare(self._stored_search, self._state, trials, data)

    def importances(self) -> Any:
        """A Series of each varying parameter's share in what made trials good, largest first."""
        import pandas as pd

        costs = self._state.aligned_costs()
        trials = [self._state.trials[number] for number in costs]
        shares = importances(varying(trials), list(costs.values()))
        return pd.Series(shares, name="importance", dtype="float64")

    def get_best_model(self) -> TrainedModel:
        """The best trial's `TrainedModel`."""
        return get_trained_model(self.best_trial)

    def get_all_models(self) -> list[TrainedModel]:
        """The `TrainedModel` of each trial that has one, in the order of creation.

        Failed trials have none, so to find one by its id, use `trials[id]`.
        """
        return [
            get_trained_model(self.trials[trial.id])
            for trial in self._state.trials
            if trial.finished
        ]

    def keras(self) -> Any:
        """The best `keras.Model`."""
        return self.best_trial.keras()

    def torch(self) -> Any:
        """The best `nn.Module`, in eval mode. After `load_result` it needs the builder."""
        return self.best_trial.torch()

    def state_dict(self) -> dict[str, Any]:
        """The best PyTorch model's tensors by name. It needs no builder, and unpickles nothing."""
        return self.best_trial.state_dict()

    def transform(self, data: Any) -> Any:
        """`data` with `<label>__output` and, for a classifier, `<label>__class` added."""
        return self.get_best_model().transform(data)

    def set_output_columns(self, names: str | Sequence[str]) -> Self:
        """Name the columns that `transform` would call `<label>__output`, for the best trial."""
        self.get_best_model().set_output_columns(names)
        return self

    def export(self, path: PathLike) -> None:
        """Write the best model so that it runs without Cerebro, from columns to classes.

        For Keras that is a SavedModel's folder, and for PyTorch a `torch.export` archive. It takes
        the feature columns by name, and returns those that `transform` adds.

        >>> result.export("best")  # or "best.pt2"
        """
        self.get_best_model().export(path)

    def save_pretrained(self, path: PathLike) -> None:
        """Write the best model as a folder that Hugging Face's `from_pretrained` loads.

        It has the tokenizer too, and of a peft model only the adapter. It needs no builder.

        >>> result.save_pretrained("best")
        >>> model = AutoModelForCausalLM.from_pretrained("best")
        """
        self.get_best_model().save_pretrained(path)

    def to_spark(self) -> Any:
        """The best model as a Spark ML `Transformer`."""
        return self.get_best_model().to_spark()

    def to_sklearn(self) -> Any:
        """The best model as a fitted classifier or regressor of scikit-learn, which can be pickled.

        >>> permutation_importance(result.to_sklearn(), test_df[features], test_df["label"])
        """
        return self.get_best_model().to_sklearn()

    def ensemble(self, size: int | None = None) -> Ensemble:
        """A weighted mean of trials, chosen by their validation predictions. It trains nothing.

        Args:
            size: The most trials in it. By default it grows for as long as that helps on rows that
                did not choose it.

        >>> result.ensemble().evaluate(test_df)
        """
        _ = self.best_trial  # which says why, if there is none
        most = None if size is None else check_integer("size", size)
        weights = choose_weights(self._stored_search, self._state, most)
        return Ensemble(self._stored_search, self._state, weights)

    def get_history(self) -> History:
        """The best trial's `history`."""
        return self.best_trial.history

    def get_best_model_history(self) -> History:
        """The same as `get_history`."""
        return self.best_trial.history

    def get_all_model_history(self) -> dict[int, History]:
        """Each trial's `history`, by its id."""
        return {trial.id: trial.history for trial in self.trials}

    def to_pandas(self) -> Any:
        """A row for each trial, best first within each `row_set`, with a column for each parameter.

        Then come its `parameters`, its `seconds_per_row`, and each number that was logged for its
        model. A parameter whose name is taken gets the prefix `params.`, and such a number `logs.`.
        """
        import pandas as pd

        rows, named = [], {name for trial in self.trials for name in trial.params}
        for trial in (self.trials[record.id] for record in self._state.standings()):
            row: dict[str, Any] = {"id": trial.id, "status": trial.status, "score": trial.score}
            row |= {"epochs": len(trial.visits), "parent": trial.parent, "error": trial.error}
            if self._state.num_folds:
                scores = trial.fold_scores or [math.nan] * self._state.num_folds
                row |= {f"fold_{number}": score for number, score in enumerate(scores)}
            if self._state.settings.keep == "best":
                row["best_epoch"] = self._state.trials[trial.id].best_epoch
            if not self.comparable:
                row |= {"val_rows": trial.val_rows, "row_set": trial.row_set}
            row |= {f"params.{k}" if k in row else k: v for k, v in trial.params.items()}
            record = self._record(trial.id, "id")
            metrics = collect_metrics(self._state, record).items()
            rows.append(row | {f"logs.{k}" if k in row or k in named else k: v for k, v in metrics})
        return pd.DataFrame(rows).astype({"parent": "Int64", "score": "float64"} if rows else {})

    def pareto(self, *names: str) -> Any:
        """The rows of `to_pandas` for the trials that no other beats on all of these.

        Args:
            *names: "score", "parameters", "seconds_per_row" or any metric. If it is not plain which
                way that is better, put "min:" or "max:" before it.

        >>> result.pareto("accuracy", "parameters")
        """
        front = find_front(self._state, find_directions(self._state, names))
        table = self.to_pandas()
        return table[table["id"].isin([trial.id for trial in front])].reset_index(drop=True)

    def plot_pareto(self, x: str = "parameters", y: str = "score") -> Any:
        """A matplotlib figure of the trials by two of the names that `pareto` takes."""
        return _plots().pareto(self._state, find_directions(self._state, (x, y)))

    def plot_curves(self, metric: str | None = None) -> Any:
        """A matplotlib figure of each trial's `metric` by epoch; by default, the ranking one."""
        return _plots().curves(self._state, metric)

    def plot_params(self) -> Any:
        """A matplotlib figure of the scores against each parameter that varies."""
        return _plots().params(self._state)

    def plot_importances(self) -> Any:
        """A matplotlib figure of `importances`."""
        return _plots().importances(self._state, self.importances().to_dict())

    def plot_timeline(self) -> Any:
        """A matplotlib figure of the hops on each worker."""
        return _plots().timeline(self._stored_search.folder.journal().read())

    def refit(
        self,
        data: Any = None,
        *,
        backend: Backend | None = None,
        data_parallel: DataParallel | None = None,
        verbose: int = 1,
        **options: Any,
    ) -> TrainedModel:
        """Train the best trial anew, for as many epochs, on all rows of `data`.

        No row is held out, so the model has no score, and callbacks see validation metrics that
        are over a part of the training rows.

        Args:
            data: All rows, as for `fit`. If the search had a `Trainer`'s own, leave it out: the
                model then trains on both the `train_dataset` and the `eval_dataset`.
            backend: The search's by default, or after `load_result` a `LocalBackend`.
            data_parallel: In place of the builder's, so that one model can use every worker.
            verbose: As for a search.
            **options: A search's keyword arguments, such as `name` or `loggers`. The seed,
                `shuffle` and `missing` are by default the search's own.
        """
        best = self._record(self.best_trial.id, "best_trial")
        return refit(
            self._stored_search,
            self._state,
            best,
            data,
            backend,
            data_parallel,
            verbose,
            options,
            ModelSelectionResult,
        )

    def replay(self, trial_id: int) -> Any:
        """Train the trial again, in this process and in its recorded order, and return the model.

        Its callbacks run again too, and write whatever they wrote before. A trial that failed
        runs up to its error, and raises it.

        >>> model = result.replay(result.best_trial.id)
        """
        return replay_trial(self._stored_search, self._state, self._record(trial_id, "trial_id"))

    def _record(self, trial_id: Any, argument: str) -> TrialRecord:
        if trial_id not in range(len(self.trials)):
            raise ConfigError(
                f"{argument} must be from 0 to {len(self.trials) - 1}; got {trial_id!r}."
            )
        trial = self._state.trials[int(trial_id)]
        return trial.finished or trial


def load_result(
    store: Store | OpenStore | PathLike, name: str, estimator_gen_fn: Builder | None = None
) -> ModelSelectionResult:
    """Open a stored search, finished or not. It needs no Spark, and unpickles nothing.

    Args:
        store: The search's store.
        name: Its name, as in `result.name`.
        estimator_gen_fn: Its builder. Only `replay`, `refit`, a `transformation_fn`, and models
            that their framework cannot load safely need it, and they say so.

    >>> load_result(LocalStore("experiments"), "occupancy").best_params
    """
    folder = SearchFolder(opened(store), name)
    journal, mark = folder.journal(), Bookmark()
    state = SearchState.fold(journal.read_on(mark))
    if state is None:
        if not folder.store.exists(folder.store.runs_path):
            raise ConfigError(f"There is no store with searches at {folder.store.prefix_path}.")
        names = search_names(folder.store)
        raise ConfigError(
            f'{folder.store.runs_path} has no search named "{name}".{suggestion(name, names)} '
            f"It has {listed(names)}."
        )
    if search_status(state, folder.is_locked) != state.status:  # its driver may just have finished
        state = SearchState.fold(journal.read_on(mark), state) or state
        state.status = search_status(state, folder.is_locked)
    return ModelSelectionResult(StoredSearch(folder, estimator_gen_fn, None), state)


def get_journal(result: ModelSelectionResult) -> tuple[SearchFolder, SearchState]:
    """The search's folder, and the state of its journal when the result was made."""
    return result._stored_search.folder, result._state


def _plots() -> Any:
    with require_extra("plots", "A plot"):
        from cerebro.tracking.display import plots
    return plots
