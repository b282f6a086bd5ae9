"""A trial that a process has built, with the parts of its state that no framework knows of."""

import importlib.util
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from cerebro.data.loading.loader import DataLoader
from cerebro.data.summary import Summary, get_asked_columns
from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.events import Checkpoint, Hop, StepReport
from cerebro.layout import column_names
from cerebro.models.arrays import Values
from cerebro.models.card import CARD_FILE, RAW_ROWS_FILE
from cerebro.models.check_rows import CHECK_ROWS, CheckRows
from cerebro.models.frozen import THIN, thin_out
from cerebro.models.logits import count_logits
from cerebro.training import datasets, frameworks
from cerebro.training.builds.encodings import encode_columns
from cerebro.training.builds.identity import identify
from cerebro.training.builds.inventory import compact
from cerebro.training.evaluation.answers import answer, name_labels
from cerebro.training.evaluation.kept import fits_in_passing, keep_in_passing, shares_weights
from cerebro.training.evaluation.predicted import Predicted, joined, prepare_for_scorer
from cerebro.training.evaluation.tallies import count_row_logits, require_room_for_scorer
from cerebro.training.frozen.sharing import Sharing
from cerebro.training.meter import Meter
from cerebro.training.shown_labels import check_roles
from cerebro.training.sidecar import Sidecar
from cerebro.training.spec import SearchSpec, build
from cerebro.training.trial_model import Pace
from cerebro.training.visit import Visit
from cerebro.usercode.scorer import Scorer

_LABELLED_ROWS = 32
_SERVER = "centre"  # the stored name of the group that holds `server_memory`
_ROWS = "rows"  # in a sidecar: what marks the rows of a Trainer's own data sets
_SETTINGS = "global settings"  # in a sidecar: those that have changed since the builder returned


class BuiltTrial:
    """One trial's `TrialModel`, with the rows that it can be run on.

    Attributes:
        checkpoint: The one whose state it has now, if any.
        identity: What its `begin` hop reports of the build, as the builder left it.
        most_batches: How many a hop takes, if not all.
        report_steps: What gets the reports from within its hops of training, if anything.
        server_memory: What a data-parallel trial's parameter server keeps between epochs.
        surroundings: Its settings and modules. Call its methods, and its model's, within them.
    """

    def __init__(
        self, spec: SearchSpec, loader: DataLoader, hop: Hop, sharing: Sharing | None = None
    ) -> None:
        code, sharing = spec.code(), sharing or Sharing(loader)
        sharing.settings = spec.settings
        spec, loader = spec.of_fold(hop.fold), loader.of_fold(hop.fold)
        self.space, self.point, self.scorer = code.space, hop.point, code.scorer
        self.settings, self.loader = spec.settings, loader
        self._rows_mark: str | None = None
        self._summary, seed = Summary(spec.layout), spec.settings.seed
        self.surroundings = frameworks.surroundings(spec.frameworks, code)
        with self.surroundings.in_use():
            with ExitStack() as stack:
                for framework in map(frameworks.named, spec.frameworks):
                    stack.enter_context(framework.share_bases(code.builder, sharing.bases))
                self.estimator = build(
                    code, hop.point, seed, hop.trial, self._summary, spec.frameworks
                )
            self.identity = identify(self.estimator, hop, spec.settings)
            self._framework = frameworks.named(self.estimator.framework)
            layout = encode_columns(self.estimator, spec.layout, loader.store)
            if layout.indexing:
                self.loader = self._open_datasets(spec, hop)
                layout, sharing = self.loader.layout, sharing.with_loader(self.loader)
            self.model = self._framework.trial_model(
                self.estimator, layout, spec.num_epochs, sharing
            )
        self.model.loader = self.loader
        self._builders_settings = self.surroundings.changes
        if hop.kind == "begin":
            check_roles(self.model.signature, spec.layout)
        self._num_epochs = spec.num_epochs
        self._is_fold = hop.fold is not None
        self.checkpoint: Checkpoint | None = None
        self.server_memory: list[Array] = []
        self.report_steps: Callable[[Hop, StepReport], None] | None = None
        self.most_batches: int | None = None
        self._meter: Meter | None = None
        self._planned_steps: dict[range, int | None] = {}

    def _open_datasets(self, spec: SearchSpec, hop: Hop) -> DataLoader:
        sources = datasets.find_sources(self.estimator, spec.layout, spec.datasets)
        if hop.witness:
            items = datasets.take_data_inventory(sources, self.estimator.framework)
            self.identity["inventory"] |= compact(items)
        if spec.datasets is None:
            self._rows_mark = datasets.mark_rows(sources)
        store = self.loader.store
        return datasets.open_loader(store, spec.layout, sources, spec.settings, hop.fold)

    def capture(self) -> tuple[bytes, Values]:
        """Gives the trial's whole state: a sidecar, and the variables."""
        extras, values = self.model.capture()
        if later := self.surroundings.changes_since(self._builders_settings):
            extras = extras | {_SETTINGS: later}
        if self._rows_mark:
            extras = extras | {_ROWS: self._rows_mark}
        if self.server_memory:
            values = values | {_SERVER: self.server_memory}
        return Sidecar(self.model.progress, extras).dumps(), values

    def can_restore(self, sidecar: Sidecar) -> bool:
        """Whether it can take that state without being built again."""
        return not sidecar.is_earlier and self.model.can_restore(sidecar.extras)

    def resume(self, sidecar: Sidecar, values: Values | None) -> None:
        """Restores the trial from outside its surroundings, and their settings too."""
        self.surroundings.changes = self._builders_settings | sidecar.extras.get(_SETTINGS, {})
        with self.surroundings.borrowed():
            self.restore(sidecar, values)

    def restore(self, sidecar: Sidecar, values: Values | None) -> None:
        """Takes a checkpoint's state. `values` is None if the trial has those already."""
        if sidecar.extras.get(_ROWS) != self._rows_mark:
            raise ConfigError(
                "The Trainer's data sets differ from one call of the builder to the next, so the "
                "workers would disagree on which row is which. Seed any shuffling or splitting, or "
                "make the data sets outside the builder."
            )
        reader = f"cerebro.storage.migrations.{self.estimator.framework}_checkpoints"
        if sidecar.is_earlier and importlib.util.find_spec(reader):
            importlib.import_module(reader).restore(self.model, sidecar.extras, values)
        else:
            self.model.restore(sidecar.extras, values)
        self.model.progress = sidecar.progress
        if values is not None:
            self.server_memory = values.get(_SERVER, [])

    def other_columns(self, hop: Hop) -> tuple[str, ...]:
        """The columns that it reads beside the search's own.

        Those of its rows are told only as it begins. Its summary can be asked at any time.
        """
        layout, view, read = self.loader.layout, self.model.view, get_asked_columns(self._summary)
        if hop.kind == "begin" and not layout.indexing:
            read.update(view.names, self.loader.filter_names(view, (hop.split, hop.partition)))
        return tuple(sorted(read.difference(column_names(layout.features, layout.labels))))

    def model_files(self, partition: int, scratch: Path) -> dict[str, bytes]:
        """The files of its trained model, by name. Its check rows come from `partition`."""
        sample = partial(self.loader.sample, self.model.view, partition)
        card, files = self.model.save(sample, scratch)
        name, frozen = f"model{self._framework.serving.file_suffix}", self.model.frozen
        if frozen:
            frozen.settle()
            if name in files and (thin := thin_out(files[name], frozen.shared_arrays())):
                del files[name]
                files[name + THIN] = thin
        if self.estimator.row_filter is not None:
            card = replace(card, filtered=True)
        if get_asked_columns(self._summary):
            card = replace(card, summarized=True)
        if card.summarized and self._is_fold and self._framework.serving.name_preprocessing(card):
            files[RAW_ROWS_FILE] = CheckRows(sample(_LABELLED_ROWS), []).dumps()
        elif card.signature.transformed:
            files[RAW_ROWS_FILE] = CheckRows(sample(CHECK_ROWS), []).dumps()
        if self.model.is_stateful:
            card = replace(card, stateful=True)
        card = replace(card, framework=self.estimator.framework)
        return files | {CARD_FILE: card.dumps()}

    def plan(self, hop: Hop) -> None:
        """Lays out its schedules, from the start of the hop's epoch to the trial's end."""
        self.model.plan(hop.epoch, hop.planned_epochs or self._num_epochs)

    def start_pass(self, training: bool) -> None:
        self.model.progress.batches = self.model.progress.checksum = 0
        self.model.progress.predicted, self.model.progress.first_predictions = {}, {}
        self.model.start_pass(training)

    def start_meter(self, hop: Hop) -> None:
        """Begins to measure a hop of training, whose batches come next."""
        if self.report_steps is None or (gauges := self.model.read_gauges()) is None:
            return
        epochs, planned = hop.own_epochs, self._planned_steps
        if epochs not in planned:  # a copy's share of a data-parallel epoch may vary
            planned[epochs] = None if hop.share else self.model.plan_steps(epochs)
        send = partial(self.report_steps, hop)
        self._meter = Meter(gauges, self.model.progress.steps, planned[epochs], send)

    def stop_meter(self) -> StepReport | None:
        """Gives the report with which a hop of training ends."""
        meter, self._meter = self._meter, None
        if meter is None or (gauges := self.model.read_gauges()) is None:
            return None
        report = meter.measure(gauges)
        self.model.progress.steps = report.steps
        return report

    def run(self, hop: Hop, partition: int, pace: Pace | None = None) -> None:
        """Trains or validates on one partition."""
        visit = self.make_visit(replace(hop, partition=partition))
        parts: Iterable[Predicted] = ()
        if self.wants_predictions(hop):
            parts = self.model.run_and_predict(visit)
        else:
            self.model.run(visit, pace)
        self.note_visit(visit, parts)

    def make_visit(self, hop: Hop, sharers: int = 1) -> Visit:
        size = self.estimator.batch_size
        visit = Visit(self.loader, self.model.view, size, hop, self.settings, sharers, self._meter)
        return replace(visit, most_batches=self.most_batches)

    def wants_predictions(self, hop: Hop) -> bool:
        return hop.kind != "train" and (self._scores_outputs or self._keeps_predictions(hop))

    def note_visit(self, visit: Visit, parts: Iterable[Predicted]) -> None:
        """Notes which rows a visit had, and what was predicted for them if that was wanted."""
        model, partition = self.model, visit.hop.partition
        model.progress.checksum = (model.progress.checksum + visit.reading.checksum) % 2**64
        if self.scorer and self.scorer.predict and not visit.training:
            self._answer(self.scorer, partition)
        elif self.scorer:
            parts = list(parts)
            if parts:
                model.progress.predicted[partition] = prepare_for_scorer(
                    joined(parts), model.signature
                )
        if self._keeps_predictions(visit.hop):
            keep_in_passing(model, partition, parts)

    def check_scorer(self) -> None:
        """Refuses a Scorer that would get a vocabulary's logits for all validation rows."""
        if not self._scores_outputs:
            return
        model, logits = self.model, count_logits(self.model.signature)
        if not model.signature.outputs:
            with self._leaving_no_trace(), suppress(Exception):  # validation will say why
                rows = self.loader.sample(model.view, 0, 1)
                logits = count_row_logits(model.signature, model.evaluator(), rows)
        require_room_for_scorer(logits, self.loader.layout.val.rows)

    @property
    def _scores_outputs(self) -> bool:
        return self.scorer is not None and self.scorer.predict is None

    def _answer(self, scorer: Scorer, partition: int) -> None:
        """Notes what the Scorer's `predict` gives for a validation partition."""
        model, rows = self.model, self.loader.read_rows(self.model.view, ("val", partition))
        labels = name_labels(model.signature, self.loader.layout.labels)
        with self._leaving_no_trace():
            size = self.estimator.batch_size
            answers = answer(scorer, model.evaluator(), rows, size, labels, self.most_batches)
        model.progress.predicted[partition] = tuple(answers)

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        extras, values = self.model.capture()
        yield
        self.model.restore(extras, values)

    def _keeps_predictions(self, hop: Hop) -> bool:
        """Whether this epoch's validation is a cheaper place to predict than the trial's end."""
        if hop.kind != "validate" or (self.scorer and self.scorer.predict):
            return False
        if not (self.settings.held_out and fits_in_passing(self.model, self.loader)):
            return False
        if self.scorer or self._framework.predicts_in_passing:
            return True
        return hop.epoch + 1 == self._num_epochs and shares_weights(self.model)
