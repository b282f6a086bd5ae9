"""The shapes of requests and replies, from which OpenAPI's description is made.

A class's docstring would become part of that description, so they have comments.
"""

from typing import Any, Literal

from pydantic import BaseModel, Field

from cerebro.jobs.schema import Table
from cerebro.scheduling.trial import Status


class NewTrial(Table):
    # A request to add a trial.
    params: dict[str, Any] = Field(description="Those left out are drawn from the space.")
    epochs: int | None = Field(None, ge=1, description="The search's own by default.")


class Clone(Table):
    # A request to copy a trial.
    params: dict[str, Any] = Field({}, description="Those that differ from the trial's own.")
    weights: bool = Field(True, description="Whether to go on from its last whole epoch.")
    epochs: int | None = Field(None, ge=1, description="How many to train.")


class Extension(Table):
    # A request to train a trial for longer.
    epochs: int = Field(ge=1, description="How many more.")


class Problem(BaseModel):
    # The reply to any request that fails.
    detail: str = Field(description="What is wrong, and with which field.")


class Progress(BaseModel):
    # How far a search has come.
    trials: dict[Status, int]
    epochs: int
    planned_epochs: int = Field(description="An estimate, while the search runs.")
    fraction: float
    elapsed_s: float
    seconds_left: float | None = Field(description="An estimate, while the search runs.")


class TrialProgress(BaseModel):
    # How far a running trial has come. Its folds' steps are added up.
    steps: int = Field(description="Of its optimizer, without those of a trial that it copies.")
    planned_steps: int | None
    loss: float | None = Field(description="The mean of its latest batches of training.")
    learning_rate: float | None
    steps_per_s: float
    seconds_left: float | None = Field(description="Of training, without waiting for a worker.")
    validating: bool


class SearchSummary(BaseModel):
    # A search as it stands now.
    name: str
    status: Literal["queued", "running", "paused", "completed", "stopped", "failed"]
    best_trial: int | None = Field(description="Among those that have finished, if `comparable`.")
    best_params: dict[str, Any] | None
    best_score: float | None
    best_trials: dict[str, int] = Field(description="The best on each set of rows, by `row_set`.")
    metric: str | None
    mode: Literal["min", "max"] | None
    modes: dict[str, Literal["min", "max"] | None] = Field(description="By metric, if it is known.")
    comparable: bool = Field(description="Whether all trials were validated on the same rows.")
    progress: Progress
    created_at: float | None
    error: str | None
    steerable: bool = Field(description="False if it was run from Python or the command line.")
    events: int = Field(description="How many its journal has.")


class Trial(BaseModel):
    # A trial as a list shows it.
    id: int
    status: Status
    score: float | None
    fold_scores: list[float | None] | None = Field(description="Their mean is the score.")
    best_epoch: int | None = Field(description='Under keep = "best", that of its model, from 1.')
    params: dict[str, Any]
    parent: int | None
    val_rows: int | None
    row_set: str | None
    error: str | None
    epochs: int
    progress: TrialProgress | None = Field(description="Only while it is running.")
    target_epochs: int = Field(description="How many it is training for.")
    held: bool = Field(description="Whether it was paused by a user, and not by the searcher.")
    has_model: bool
    waiting: bool = Field(description="Whether it is paused until the searcher decides on it.")
    plotted_at: float | None = Field(description="The time of its latest point by step.")
    metrics: dict[str, float | None] = Field(description="At the epoch that gave its score.")
    fold_metrics: dict[str, list[float | None]] = Field(description="The same, for each fold.")
    cause: str | None = Field(description="Its error, in one line.")


class TrialDetail(Trial):
    # A trial, with what each of its epochs gave.
    history: dict[str, list[Any]]
    visits: list[list[int]]


class StepPoint(BaseModel):
    # A point of a trial's curves by step.
    fold: int | None
    step: int
    at: float
    loss: float | None
    learning_rate: float | None
    steps_per_s: float


class Hop(BaseModel):
    # One worker's part in a hop that has ended.
    trial: int
    kind: Literal["begin", "train", "validate", "finish", "rescore", "lost"]
    partition: int | None
    fold: int | None
    worker: int
    host: str
    device: str
    start: float
    end: float
    seconds: float = Field(description="Of its own work, without building and moving the model.")


class Page(BaseModel):
    # Where a page lies in its whole list.
    total: int
    offset: int
    limit: int


class SearchPage(Page):
    # A page of the store's searches.
    items: list[SearchSummary]


class TrialPage(Page):
    # A page of a search's trials.
    items: list[Trial]
