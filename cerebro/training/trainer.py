"""Running a worker's hops: whole state in, one part of the training, whole state out."""

import gc
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from cerebro.data.loading.loader import DataLoader
from cerebro.errors import CerebroError, ConfigError, StoreError
from cerebro.events import Checkpoint, Hop, ModelKey, Outcome, StepReport
from cerebro.models import arrays
from cerebro.storage.checkpoint_files import join_pieces
from cerebro.storage.checksums import checksum, checksum_pieces, checksums
from cerebro.storage.search_folder import (
    SearchFolder,
    follows_earlier_run,
    name_checkpoint,
    name_model_folder,
)
from cerebro.training import frameworks, hops
from cerebro.training.builds import inheritance
from cerebro.training.builds.losses import LossProbe
from cerebro.training.built_trial import BuiltTrial
from cerebro.training.estimator import unused_params
from cerebro.training.evaluation.baseline import Baselines
from cerebro.training.evaluation.finishing import gather_evidence, measure_costs
from cerebro.training.evaluation.speed import Speeds
from cerebro.training.frozen.sharing import Sharing
from cerebro.training.runners.base import Files, GroupMember, RunAlone, Runner, find_runner
from cerebro.training.sidecar import Sidecar
from cerebro.training.spec import SearchSpec
from cerebro.usercode.tracebacks import users_traceback

MODEL_CACHE_BYTES = 2 << 30
_MOST_UNCOLLECTED_BYTES = 64 << 20


class Trainer:
    """Runs the hops of one search. It keeps the trials that it ran lately, to build each once.

    Beside the group that it runs, they take at most `cache_bytes`. `report_steps` gets the
    reports from within hops of training.
    """

    def __init__(
        self,
        spec: SearchSpec,
        folder: SearchFolder,
        loader: DataLoader,
        cache_bytes: int = MODEL_CACHE_BYTES,
        report_steps: Callable[[Hop, StepReport], None] | None = None,
    ) -> None:
        self._spec = spec
        self._frameworks = [frameworks.named(name) for name in spec.frameworks]
        self._store = folder.store
        self._sharing = Sharing(loader, folder)
        self._loader = loader
        self._losses = LossProbe(spec, loader, self._sharing.bases)
        self._baselines, self._speeds = Baselines(), Speeds()
        self._cache_bytes = cache_bytes
        self._report_steps = report_steps
        self._built: OrderedDict[ModelKey, BuiltTrial] = OrderedDict()
        self._sizes: dict[ModelKey, int] = {}  # of those, as of their latest hops
        self._running: set[ModelKey] = set()
        self._uncollected_bytes = 0  # of the models that have been dropped

    def forget(self, trial: int) -> None:
        """Drop all of a trial's models."""
        self._free([key for key in self._built if key[0] == trial])

    def forget_all(self) -> None:
        self._built.clear()
        self._sizes.clear()
        self._collect()
        if not self.has_broken_gpu():
            for framework in self._frameworks:
                framework.release_memory()

    def has_broken_gpu(self) -> bool:
        return any(framework.has_broken_gpu() for framework in self._frameworks)

    def _free(self, keys: Iterable[ModelKey]) -> None:
        """Drop these models. Small ones share one collection of garbage, which is slow."""
        for key in keys:
            self._built.pop(key, None)
            self._uncollected_bytes += self._sizes.pop(key, 0)
        if self._uncollected_bytes > min(_MOST_UNCOLLECTED_BYTES, self._cache_bytes // 8):
            self._collect()

    def _collect(self) -> None:
        self._uncollected_bytes = 0
        gc.collect()  # a model is full of cycles, and holds memory that Python cannot see

    def _make_room(self) -> None:
        """Drop the models that ran longest ago, until those that are not running fit."""
        idle = [key for key in self._built if key not in self._running]
        excess, dropped = sum(self._sizes[key] for key in idle) - self._cache_bytes, []
        for key in idle:
            if excess <= 0:
                break
            dropped.append(key)
            excess -= self._sizes[key]
        self._free(dropped)

    def _note_size(self, key: ModelKey, trial: BuiltTrial) -> None:
        self._sizes[key] = trial.model.nbytes + trial.model.overhead_bytes

    def lacks(self, key: ModelKey, checkpoint: Checkpoint) -> list[str]:
        """The files that a hop from this checkpoint would read. Any thread may call it."""
        built = self._built.get(key)
        loaded = built.checkpoint if built else None
        has = loaded.checksums if loaded else {}
        return [file for file in checkpoint.checksums if file not in has]

    def run(self, members: Sequence[GroupMember], runner: Runner | None = None) -> None:
        """Give each member its outcome or its error. With no `runner`, its framework's is used.

        One that runs out of memory beside other trials' models is run once more without them.
        """
        self._run(members, runner)
        for member in members:
            if isinstance(member.error, RunAlone):
                reason, member.error = str(member.error), None
                self._run([member], Runner())
                if member.outcome and member.hop.kind == "train":
                    member.outcome = replace(member.outcome, alone=reason)
            if self._built and is_out_of_memory(member.error) and not member.hop.share:
                member.error, member.seconds = None, 0.0
                self.forget_all()  # only now, since the error's frames held the trial
                self._run([member], runner)

    def _run(self, members: Sequence[GroupMember], runner: Runner | None) -> None:
        self._running = {member.hop.key for member in members}
        for member in members:
            with member.catching():
                load = self._begin if member.hop.kind == "begin" else self._resume
                member.trial = load(member.hop, member.files)
        loaded = [member for member in members if member.error is None]
        if loaded:
            (runner or find_runner(loaded[0].trial)).run(loaded)
        for member in loaded:
            if member.hop.kind == "finish":
                self._choose_final_state(member)
            if member.error is None:
                with member.catching():
                    member.outcome = self._conclude(member)
            del member.trial
        failed = [member.hop.key for member in members if member.error is not None]
        if failed:  # their states are those of no checkpoint, and their sizes are not known
            self._free(failed)
            self._collect()

    def _choose_final_state(self, member: GroupMember) -> None:
        """Put a trial whose hooks have seen the end of training in the state that is to be stored.

        That is its best epoch's under `keep="best"`.
        """
        hop, final = member.hop, member.hop.best
        if member.error is None:
            with member.working():
                member.trial.capture()  # which refuses a model that could not be restored
        if isinstance(member.error, ConfigError):
            warnings.warn(
                "The model is stored as it was before on_train_end, since what that made of it "
                f"could not be loaded again. {member.error}",
                stacklevel=1,
            )
            self._free([hop.key])
            member.error, final = None, final or hop.checkpoint
        if final and member.error is None:
            with member.catching():
                member.hop, member.trial.checkpoint = replace(hop, checkpoint=final), None
                member.trial = self._resume(member.hop, member.files)
                member.findings = {"rescore": member.trial.model.progress.stale}

    def _conclude(self, member: GroupMember) -> Outcome:
        """Write a member's files, and gather what its hop has found."""
        hop, trial, files, findings = member.hop, member.trial, member.files, member.findings
        self._note_size(hop.key, trial)
        if hop.share and hop.share.rank:  # the leader writes the checkpoint
            trial.checkpoint = None
            return Outcome(name_checkpoint(hop))
        findings["waited"] = round(member.waited, 4) or None
        findings["other_columns"] = trial.other_columns(hop) or None
        with trial.surroundings.borrowed():
            checkpoint = trial.checkpoint = self._write_checkpoint(trial, hop, files)
        if hop.kind == "begin":
            findings |= _report_build(trial, hop)
            findings["loss_changers"] = self._losses.find_changers(trial, hop) or None
        is_taken_up = hop.kind == "train" and follows_earlier_run(hop)  # which may have had no key
        if hop.kind == "begin" or is_taken_up:
            findings["group_key"] = find_runner(trial).make_group_key(trial)
            findings["state_bytes"] = trial.model.nbytes if findings["group_key"] else None
        if hop.kind == "finish" and trial.model.progress.logs:  # it has had an epoch of its own
            with trial.surroundings.in_use():
                findings |= self._save(trial, hop, files, findings["rescore"])
        elif hop.kind == "finish":
            findings["rescore"] = False
        return Outcome(checkpoint, **findings)

    def _write_checkpoint(self, trial: BuiltTrial, hop: Hop, files: Files) -> Checkpoint:
        """Write the trial's state. Variables that a hop without training left keep their file."""
        sidecar, values = trial.capture()
        names, pieces = name_checkpoint(hop), arrays.pieces(values)
        file, digest = names.variables, checksum_pieces(pieces)
        before = None if hop.kind in ("begin", "train") else hop.checkpoint
        if before and before.variables_checksum == digest:
            file = before.variables
        else:
            files.write(file, join_pieces(pieces))
        files.write(names.sidecar, sidecar)
        return Checkpoint(file, names.sidecar, digest, checksum(sidecar))

    def _save(self, trial: BuiltTrial, hop: Hop, files: Files, is_stale: bool) -> hops.Findings:
        folder = name_model_folder(hop)
        trial.checkpoint = None  # trying the model may move a seed or a recurrent state
        with self._store.scratch() as scratch:
            saved = trial.model_files(hop.partition, scratch)
        resamples = self._spec.resamples
        baseline, predictions = gather_evidence(trial, self._baselines, is_stale, resamples)
        saved |= predictions
        for name, content in saved.items():
            files.write(f"{folder}/{name}", content)
        scored = {
            "baseline": baseline,
            "costs": measure_costs(trial, self._speeds, hop.partition),
            "logged_score": bool(trial.model.progress.hook_scores) or None,
        }
        return {"model": folder, "model_checksums": checksums(saved), **scored}

    def _begin(self, hop: Hop, files: Files) -> BuiltTrial:
        """Builds a trial. A child also takes its parent's state."""
        if hop.parent_point is None or hop.checkpoint is None:
            return self._build(hop)
        sidecar, values = _read_sidecar(hop.checkpoint, files), _read_values(hop.checkpoint, files)
        extras = sidecar.extras
        if sidecar.is_earlier:  # only a build of the parent can read it
            as_parent = replace(hop, kind="train", point=hop.parent_point)
            parent = BuiltTrial(self._spec, self._loader, as_parent, self._sharing)
            parent.resume(sidecar, values)
            with parent.surroundings.borrowed():
                extras, values = parent.model.capture()
        succession = inheritance.Succession(self._spec, hop, hop.parent_point, values)
        hop = succession.plan(extras.get("refroze", False))
        child = self._build(hop)
        with child.surroundings.in_use():
            inheritance.inherit(child, hop.constants, extras, values)
        child.identity["constants"] = hop.constants or None
        return child

    def _resume(self, hop: Hop, files: Files) -> BuiltTrial:
        """As `_restore`, but a trial from an earlier run does not fail for what has changed."""
        try:
            return self._restore(hop, files)
        except Exception as error:
            if isinstance(error, StoreError) or not follows_earlier_run(hop):
                raise
            cause = str(error) if isinstance(error, CerebroError) else users_traceback(error)
            raise StoreError(
                f"Trial {hop.trial} trained in an earlier run, but cannot be taken up here. Its "
                "checkpoint is kept: run the search again with the libraries and files that it "
                f"had then. Or delete trials/{hop.trial} in the search's folder, and it will start "
                f"afresh. The cause:\n{cause}"
            ) from error

    def _restore(self, hop: Hop, files: Files) -> BuiltTrial:
        """The trial, in the state of the hop's checkpoint. It is built if it is not cached."""
        checkpoint, trial = hop.checkpoint, self._built.get(hop.key)
        assert checkpoint is not None
        if trial is None or trial.checkpoint != checkpoint:
            sidecar = _read_sidecar(checkpoint, files)
            if not (trial and trial.point == hop.point and trial.can_restore(sidecar)):
                trial = self._build(hop)
            has_them = trial.checkpoint and trial.checkpoint.variables == checkpoint.variables
            trial.resume(sidecar, None if has_them else _read_values(checkpoint, files))
            # A view would keep the whole file in memory, for as long as the trial is cached.
            trial.server_memory = [array.copy() for array in trial.server_memory]
        self._built.move_to_end(hop.key)
        return trial

    def _build(self, hop: Hop) -> BuiltTrial:
        self._free([hop.key])
        self._make_room()
        trial = BuiltTrial(self._spec, self._loader, hop, self._sharing)
        trial.report_steps = self._report_steps
        self._note_size(hop.key, trial)
        self._built[hop.key] = trial
        return trial


def _report_build(trial: BuiltTrial, hop: Hop) -> hops.Findings:
    """What was built, and with which parameters if those are not the ones that it was given."""
    findings, unused = dict(trial.identity), unused_params(trial.estimator)
    if trial.settings.held_out:  # a refit's trials follow one another
        findings["written_files"] = trial.model.written_files or None
    if hop.parent_point is not None or unused:
        params = trial.space.stored_params(trial.point)
        findings["point"] = trial.point
        findings["params"] = {name: params[name] for name in params if name not in unused}
    return findings


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether an allocation failed. TensorFlow, JAX and PyTorch's CPU raise no `MemoryError`."""
    if isinstance(error, MemoryError) or type(error).__name__ == "ResourceExhaustedError":
        return True
    signs = "RESOURCE_EXHAUSTED", "DefaultCPUAllocator: can't allocate memory"
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def _read_sidecar(checkpoint: Checkpoint, files: Files) -> Sidecar:
    return Sidecar.loads(bytes(files.read(checkpoint, checkpoint.sidecar)))


def _read_values(checkpoint: Checkpoint, files: Files) -> arrays.Values:
    return arrays.loads(files.read(checkpoint, checkpoint.variables))
