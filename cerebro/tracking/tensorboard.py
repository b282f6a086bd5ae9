"""Curves and the HParams dashboard, written without TensorFlow."""

import io
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
from tensorboard.summary.writer.record_writer import RecordWriter, masked_crc32c

from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.storage.search_folder import SearchFolder
from cerebro.tracking.exporter import Exporter
from cerebro.tracking.flattening import (
    SPEED,
    epoch_scalars,
    flat_params,
    name_for_fold,
    scalars,
    step_scalars,
)

_OURS = re.compile(r"(\d+)/events\.out\.tfevents\.\d+\.cerebro-(\d+)")
_LONGEST_VALUE = 250
_REMOTE_GAP_S = 60


@dataclass
class _Log:
    """What is in one trial's files. An epoch, or a point by step, is known by its time."""

    epochs: list[float]
    points: dict[str, list[float]] = field(default_factory=dict)  # by their first tag
    ended_at: int | None = None  # epochs
    stale: bool = False  # a file is damaged, or has the trial in another group
    path: str = ""  # of the file that this run appends to
    size: int = 0


class TensorBoard(Exporter):
    """Exports a search as TensorBoard's event files, in a folder for each trial.

    Each run of a search adds files of its own, with only the epochs that the earlier lack.
    """

    title, key = "TensorBoard", "tensorboard"

    def __init__(self, folder: SearchFolder) -> None:
        self._store = folder.store
        self._root = folder.logs_path
        self._search = folder.name
        self._created = 0
        self._appends = False
        self._files: dict[int, list[str]] = {}
        self._logs: dict[int, _Log] = {}

    def open(self, state: SearchState) -> None:
        self._created, self._files, self._logs = int(state.created_at * 1000), {}, {}
        self._appends = self._store.can_append(self._root)
        for name in self._store.files(self._root):
            if ours := _OURS.fullmatch(name):
                if int(ours[2]) == self._created:
                    self._files.setdefault(int(ours[1]), []).append(f"{self._root}/{name}")
                else:  # of a search that had this name before
                    self._store.delete(f"{self._root}/{name}")

    def update(self, trial: TrialRecord) -> None:
        log = self._logs.get(trial.id) or self._read(trial.id)
        times = [epoch.at for epoch in trial.epochs if scalars(epoch.logs)]
        curves = {name_for_fold(SPEED, model.fold): model for model in trial.models}
        points = {tag: [point.at for point in model.steps.curve] for tag, model in curves.items()}
        pairs = [(log.epochs, times), *((log.points.get(tag, []), points[tag]) for tag in points)]
        if log.stale or any(has != due[: len(has)] for has, due in pairs):  # the trial went back
            for path in self._files.pop(trial.id):
                self._store.delete(path)
            log = _Log([])
        self._logs[trial.id] = log
        records = [] if trial.id in self._files else [_start(trial, self._group(trial.id))]
        for step, epoch in list(enumerate(trial.epochs))[len(log.epochs) :]:
            records.append(_scalars(epoch.at, step, epoch_scalars(trial, step)))
        by_step = [
            _scalars(at, report.steps, step_scalars(report, model.fold))
            for tag, model in curves.items()
            for at, report in model.steps.curve[len(log.points.get(tag, ())) :]
        ]
        if records or trial.stage == "ended" or self._are_worth_a_write(by_step):
            records, log.points = records + by_step, points
        if trial.stage == "ended" and log.ended_at != len(times):
            records.append(_end(trial))
            log.ended_at = len(times)
        log.epochs = times
        if records:
            self._append(trial.id, log, records)

    def _are_worth_a_write(self, records: list[Any]) -> bool:
        """Each write to a remote store is a new file, so there it takes a minute's points."""
        times = [record.wall_time for record in records]
        return bool(times) and (self._appends or max(times) - min(times) >= _REMOTE_GAP_S)

    def _group(self, trial: int) -> str:
        """A trial's group, which includes the search's name.

        The HParams page merges all runs of one group, across the searches that it shows.
        """
        return f"{self._search}/{trial}"

    def _append(self, trial: int, log: _Log, records: list[Any]) -> None:
        """Add records to a trial's log. A remote store cannot append, so it gets a new file."""
        if not log.size:
            name = f"events.out.tfevents.{time.time_ns()}.cerebro-{self._created}"
            log.path = f"{self._root}/{trial}/{name}"
            self._files.setdefault(trial, []).append(log.path)
            records.insert(0, event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2"))
        content = io.BytesIO()
        for record in records:
            RecordWriter(content).write(record.SerializeToString())
        if self._appends:
            self._store.append(log.path, log.size, content.getvalue())
            log.size += content.tell()
        else:
            self._store.write(log.path, content.getvalue())

    def _read(self, trial: int) -> _Log:
        log, group = _Log([]), None
        for path in self._files.get(trial, ()):
            for event in _events(self._store.read(path)):
                log.stale |= event is None
                for value in event.summary.value[:1] if event else ():
                    if value.tag == metadata.SESSION_END_INFO_TAG:
                        log.ended_at = len(log.epochs)
                    elif value.tag == metadata.SESSION_START_INFO_TAG:
                        content = value.metadata.plugin_data.content
                        group = metadata.parse_session_start_info_plugin_data(content).group_name
                    elif value.tag.startswith(SPEED):
                        log.points.setdefault(value.tag, []).append(event.wall_time)
                    else:
                        log.epochs.append(event.wall_time)
        log.stale |= trial in self._files and group != self._group(trial)
        return log


def _scalars(at: float, step: int, numbers: dict[str, float]) -> Any:
    values = [{"tag": name, "simple_value": value} for name, value in numbers.items()]
    return event_pb2.Event(wall_time=at, step=step, summary={"value": values})


def _start(trial: TrialRecord, group: str) -> Any:
    info = plugin_data_pb2.SessionStartInfo(group_name=group, start_time_secs=time.time())
    for name, value in flat_params(trial.params).items():
        if isinstance(value, bool):
            info.hparams[name].bool_value = value
        elif isinstance(value, int | float) and abs(value) < 1e300:
            info.hparams[name].number_value = value
        else:
            info.hparams[name].string_value = str(value)[:_LONGEST_VALUE]
    return _hparams(metadata.SESSION_START_INFO_TAG, session_start_info=info)


def _end(trial: TrialRecord) -> Any:
    status = api_pb2.STATUS_FAILURE if trial.error else api_pb2.STATUS_SUCCESS
    info = plugin_data_pb2.SessionEndInfo(status=status, end_time_secs=time.time())
    return _hparams(metadata.SESSION_END_INFO_TAG, session_end_info=info)


def _hparams(tag: str, **data: Any) -> Any:
    described = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(**data))
    value = summary_pb2.Summary.Value(tag=tag, metadata=described, tensor=metadata.NULL_TENSOR)
    return event_pb2.Event(wall_time=time.time(), summary={"value": [value]})


def _events(content: bytes) -> Iterator[Any]:
    """The events in a file, ending with None if a record is broken.

    A record is its length, a checksum, its data and another checksum.
    """
    start = 0
    while start < len(content):
        stop = start + 12 + int.from_bytes(content[start : start + 8], "little")
        data = content[start + 12 : stop]
        if content[stop : stop + 4] != masked_crc32c(data).to_bytes(4, "little"):
            yield None
            return
        yield event_pb2.Event.FromString(data)
        start = stop + 4
