"""A search as MLflow's runs. Their tags let a resumed search find them again."""

import hashlib
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mlflow
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunStatus, RunTag
from mlflow.exceptions import MlflowException
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.rest_utils import http_request
from mlflow.utils.uri import is_databricks_uri

from cerebro.credentials import hide_credentials
from cerebro.models.artifact import ModelArtifact
from cerebro.scheduling.model_record import ModelRecord
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.tracking import databricks, mlflow_model
from cerebro.tracking.exporter import Exporter, Refused
from cerebro.tracking.flattening import epoch_scalars, flat_params, name_for_fold, step_scalars
from cerebro.tracking.mlflow_logger import MLflowLogger

_STATUSES = {"completed": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
_LONGEST_KEY, _LONGEST_VALUE, _BATCH = 250, 6000, 100
_PARENT = "mlflow.parentRunId"


@dataclass
class _Run:
    """An MLflow run, with the tags, status and parameters that it is known to have."""

    id: str
    tags: dict[str, str]
    status: str
    params: frozenset[str] = frozenset()


class MLflowRuns(Exporter):
    """Exports a search as a parent run in MLflow, with a child run for each trial.

    It uses no fluent API after it is made, so the user's own active run is left alone.
    """

    title = "MLflow"

    def __init__(
        self, logger: MLflowLogger, artifact: Callable[[SearchState, TrialRecord], ModelArtifact]
    ) -> None:
        self._logger = logger
        logger.run_id = logger.model_uri = None
        self._artifact = artifact
        self._uri = logger.tracking_uri or mlflow.get_tracking_uri()
        own = self._uri == mlflow.get_tracking_uri()
        self._registry = mlflow.get_registry_uri() if own else self._uri
        self._on_databricks = is_databricks_uri(self._uri)
        if self._on_databricks and not own:
            self._registry = databricks.registry_for(self._uri, logger.registered_model_name)
        self._outer = mlflow.active_run() if own else None
        self._experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID") if own else None
        if self._outer:
            self._experiment_id = self._outer.info.experiment_id
        self._experiment = logger.experiment
        if not (self._experiment or self._experiment_id):
            self._experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not (self._experiment or self._experiment_id) and self._on_databricks and own:
            self._experiment_id = databricks.notebook_experiment()
        if not (self._experiment or self._experiment_id):
            self._experiment = "cerebro"
        self.flush_timeout_s = logger.flush_timeout_s
        where = self._experiment or self._experiment_id
        server = hide_credentials(self._uri)  # a digest would let a password be guessed
        self.key = (
            f"mlflow-{_digest(server, where, logger.log_model, logger.registered_model_name)}"
        )
        self._runs: dict[str, _Run] = {}  # by trial; "" for the search

    def open(self, state: SearchState) -> None:
        self._state = state
        self._id = state.fingerprint.get("about:mlflow") or _digest(state.name, state.created_at)
        self._reach()
        self._client = client = MlflowClient(self._uri, self._registry)
        if self._experiment:
            if self._on_databricks:
                self._experiment = databricks.workspace_path(self._uri, self._experiment)
            found = client.get_experiment_by_name(self._experiment)
            self._experiment_id = (
                found.experiment_id if found else client.create_experiment(self._experiment)
            )
        self._runs = {run.tags.get("cerebro.trial", ""): run for run in self._find_runs()}
        outer = self._outer and self._outer.info
        nested = (
            {_PARENT: outer.run_id} if outer and outer.experiment_id == self._experiment_id else {}
        )
        parent = self._run("", state.name, nested, state.created_at)
        self._logger.run_id = parent.id
        shown = {k: v for k, v in state.fingerprint.items() if ":" not in k}
        self._write(parent, params={k: v for k, v in shown.items() if k not in parent.params})

    def update(self, trial: TrialRecord) -> None:
        if trial.stage == "begin" and str(trial.id) not in self._runs:
            return  # its parameters may still change, and a run's cannot
        with self._refusals():
            lineage = {} if trial.parent is None else {"cerebro.parent": str(trial.parent)}
            tags = {_PARENT: self._runs[""].id, "cerebro.trial": str(trial.id), **lineage}
            run = self._run(str(trial.id), f"{self._state.name}/{trial.id}", tags)
            logged = int(run.tags.get("cerebro.epochs", -1))
            metrics = [
                Metric(_key(name), value, int(epoch.at * 1000), step)
                for step, epoch in list(enumerate(trial.epochs))[max(logged, 0) :]
                for name, value in epoch_scalars(trial, step).items()
            ]
            tags = {"cerebro.status": trial.status, "cerebro.epochs": str(len(trial.epochs))}
            for model in trial.models:
                tag = name_for_fold("cerebro.steps", model.fold)
                if by_step := _list_step_metrics(model, after=int(run.tags.get(tag, 0))):
                    metrics += by_step
                    tags[tag] = str(by_step[-1].step)
            if trial.failure or "cerebro.error" in run.tags:  # a later extension may succeed
                tags["cerebro.error"] = (trial.failure or "")[-_LONGEST_VALUE // 2 :]
            if trial.last_epoch.row_set:
                tags["cerebro.row_set"] = trial.last_epoch.row_set
            if trial.stage == "ended":
                metrics += _score("score", trial, len(trial.epochs) - 1)
                for fold in trial.folds:
                    metrics += _score(f"score/fold_{fold.fold}", fold, len(trial.epochs) - 1)
            self._write(run, metrics, flat_params(trial.params) if logged < 0 else {}, tags)
            self._set_status(run, _STATUSES.get(trial.status, "RUNNING"))
            self._set_status(self._runs[""], "RUNNING")

    def close(self, status: str, best: TrialRecord | None) -> None:
        parent = self._runs[""]
        with self._refusals():
            tags = {"cerebro.status": status}
            if best and status != "paused":
                tags["cerebro.best_trial"] = str(best.id)
                tags |= {f"best.{k}": str(v) for k, v in flat_params(best.params).items()}
                self._write(parent, _score("best_score", best, self._state.runs - 1), tags=tags)
            self._write(parent, tags=tags)
            if status != "paused":  # an earlier run's winner may have had other parameters
                for key in parent.tags.keys() - set(map(_key, tags)):
                    if key.startswith(("best.", "cerebro.best_trial")):
                        self._client.delete_tag(parent.id, key)
                        del parent.tags[key]
            for run in self._runs.values():
                if run.status == "RUNNING" and run is not parent:
                    self._set_status(run, "KILLED")
            ending = {"paused": "KILLED", "failed": "FAILED"}.get(status, "FINISHED")
            self._set_status(parent, ending)
            if best and ending == "FINISHED" and self._logger.log_model:
                self._log_model(parent, best)
            elif ending == "FINISHED" and self._logger.log_model and not self._state.comparable:
                raise Refused(
                    "No model is logged, since the trials were validated on different rows. Pass "
                    "log_model=False, and choose among result.best_trials."
                )

    def receipt(self) -> dict[str, Any]:
        return {"run_id": self._logger.run_id, "model_uri": self._logger.model_uri}

    def recall(self, receipt: dict[str, Any]) -> None:
        self._logger.run_id, self._logger.model_uri = receipt["run_id"], receipt["model_uri"]

    def _log_model(self, parent: _Run, best: TrialRecord) -> None:
        uri, name = f"runs:/{parent.id}/model", self._logger.registered_model_name
        if parent.tags.get("cerebro.model") != best.models[0].folder:
            with tempfile.TemporaryDirectory(prefix="cerebro-") as folder:
                try:
                    mlflow_model.save(self._artifact(self._state, best), f"{folder}/model")
                except Exception as error:
                    raise Refused(f"The best model cannot be logged: {error}") from error
                self._client.log_artifacts(parent.id, f"{folder}/model", "model")
            self._write(parent, tags={"cerebro.model": str(best.models[0].folder)})
        self._logger.model_uri = uri
        if name and parent.tags.get("cerebro.registered") != f"{name} {best.models[0].folder}":
            self._register(name, parent)
            self._write(parent, tags={"cerebro.registered": f"{name} {best.models[0].folder}"})

    def _register(self, name: str, parent: _Run) -> None:
        try:
            self._client.create_registered_model(name)
        except MlflowException as error:
            if "ALREADY_EXISTS" not in error.error_code:
                raise
        source = f"{self._client.get_run(parent.id).info.artifact_uri}/model"
        self._client.create_model_version(name, source, parent.id)

    def _find_runs(self) -> Iterator[_Run]:
        token, query = None, f"tags.`cerebro.search` = '{self._id}'"
        while True:
            page = self._client.search_runs([str(self._experiment_id)], query, page_token=token)
            for run in page:
                yield _Run(
                    run.info.run_id,
                    dict(run.data.tags),
                    run.info.status,
                    frozenset(run.data.params),
                )
            token = page.token
            if not token:
                return

    def _run(self, key: str, name: str, tags: dict[str, str], at: float | None = None) -> _Run:
        """The MLflow run with this key, created if there is none."""
        if key not in self._runs:
            tags, start = {"cerebro.search": self._id, **tags}, at and int(at * 1000)
            made = self._client.create_run(str(self._experiment_id), start, tags, name)
            self._runs[key] = _Run(made.info.run_id, tags, "RUNNING")
        return self._runs[key]

    def _write(
        self,
        run: _Run,
        metrics: list[Any] | None = None,
        params: dict[str, Any] | None = None,
        tags: dict[str, str] | None = None,
    ) -> None:
        """Log to `run` in batches. The tags go last, since they say what has been written."""
        changed = {k: v for k, v in (tags or {}).items() if run.tags.get(_key(k)) != _value(v)}
        items = [
            *(("params", Param(_key(k), _value(v))) for k, v in (params or {}).items()),
            *(("metrics", metric) for metric in metrics or ()),
            *(("tags", RunTag(_key(k), _value(v))) for k, v in changed.items()),
        ]
        for start in range(0, len(items), _BATCH):
            batch: dict[str, Any] = {}
            for kind, item in items[start : start + _BATCH]:
                batch.setdefault(kind, []).append(item)
            self._client.log_batch(run.id, **batch, synchronous=True)
        run.tags |= {_key(k): _value(v) for k, v in changed.items()}

    def _set_status(self, run: _Run, status: str) -> None:
        if run.status != status:
            if status == "RUNNING":
                self._client.update_run(run.id, status)
            else:
                # The client's own method prints two lines for each run.
                ended = int(time.time() * 1000)
                store = self._client._tracking_client.store
                store.update_run_info(run.id, RunStatus.from_string(status), ended, None)
            run.status = status

    def _reach(self) -> None:
        """Raise at once if the server is down, where MLflow's client would back off for minutes."""
        if self._uri.startswith(("http://", "https://")):
            credentials = get_default_host_creds(self._uri)
            http_request(credentials, "/health", "GET", max_retries=0, timeout=5, retry_codes=())

    @contextmanager
    def _refusals(self) -> Iterator[None]:
        """Check that the server is up, and raise `Refused` for errors that no retry would mend."""
        self._reach()
        try:
            yield
        except MlflowException as error:
            if error.error_code in (
                "INVALID_PARAMETER_VALUE",
                "INVALID_STATE",
                "PERMISSION_DENIED",
            ):
                raise Refused(str(error)) from error
            raise


def _list_step_metrics(model: ModelRecord, after: int) -> list[Any]:
    """MLflow cannot take a point back, so steps that are taken again are not logged again."""
    return [
        Metric(name, value, int(at * 1000), report.steps)
        for at, report in model.steps.curve
        if report.steps > after
        for name, value in step_scalars(report, model.fold).items()
    ]


def _score(name: str, record: TrialRecord | ModelRecord, step: int) -> list[Any]:
    if record.score is None:
        return []
    return [Metric(name, record.score, int(record.epochs[-1].at * 1000), step)]


def _key(name: str) -> str:
    """`name` in the few characters that MLflow allows. If changed, a digest keeps it distinct."""
    safe = re.sub(r"[^\w. /-]|^[./]|/$|\.\.|/[./]", "_", name)
    return (
        name
        if name == safe and 0 < len(name) <= _LONGEST_KEY
        else f"{safe[:200]}-{_digest(name)[:6]}"
    )


def _value(value: Any) -> str:
    text: str = hide_credentials(str(value))
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
