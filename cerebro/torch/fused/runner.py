"""Taking a group of PyTorch models through a hop of training or validation."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Sequence
from contextlib import ExitStack

from cerebro.seeds import derive_seed
from cerebro.torch.fused.fused_step import FusedStep
from cerebro.torch.fused.recording import find_obstacle
from cerebro.torch.fused.stretch import Stretch
from cerebro.torch.fused.updates import list_run_storages
from cerebro.torch.fused.visitor import Visitor
from cerebro.torch.trial_model import TorchTrialModel
from cerebro.training.built_trial import BuiltTrial
from cerebro.training.runners.base import GroupMember, RunAlone, Runner

_STACK_BYTES = 8 << 20  # a larger stack would leave the processor's cache between two operations
_CACHED_BYTES = 64 << 20
_CACHED_STEPS = 64

_steps: OrderedDict[Hashable, FusedStep] = OrderedDict()
"""The steps that this process has used lately. They hold nothing of any trial but scratch."""


def make_group_key(trial: BuiltTrial) -> str | None:
    """Make a key of the model's shape. Whether two steps are alike shows only as they are taken."""
    model = trial.model
    assert isinstance(model, TorchTrialModel)
    if find_obstacle(model):
        return None
    shape = repr((model.estimator.batch_size, model.module_weights.describe()))
    return f"{derive_seed(0, shape):x}"


def run_group(members: Sequence[GroupMember]) -> None:
    """Fuse the members whose steps are alike. Those that cannot be fused take plain steps."""
    has_own_loop = type(members[0].trial.model) is not TorchTrialModel  # and so is alone
    if has_own_loop or members[0].hop.kind not in ("train", "validate"):
        Runner().run(members)
        return
    with ExitStack() as stack:
        visitors = []
        for member in members:
            with member.working():
                visitors.append(Visitor(member, len(members)))
                stack.enter_context(visitors[-1].resources)
        while visitors := [visitor for visitor in visitors if visitor.advance()]:
            alike = defaultdict(list)
            for visitor in visitors:
                alike[visitor.make_key()].append(visitor)
            for key, group in alike.items():
                for part in _divide(group):
                    _run_stretch(key, part)


def _run_stretch(key: Hashable, group: list[Visitor]) -> None:
    """Fuse a group's next steps. A fault that is no member's, such as full memory, fails none."""
    try:
        Stretch(group, _find_step(key, group)).run()
    except Exception as error:
        _steps.clear()
        for visitor in group:
            visitor.member.error = visitor.member.error or RunAlone(f"fusing raised {error!r}")


def _divide(group: list[Visitor]) -> list[list[Visitor]]:
    """Divide a group evenly into parts that are small enough. Their order lets steps be reused."""
    assert group[0].recording is not None
    most = max(1, _STACK_BYTES // sum(group[0].recording.program.sizes))
    count = -(-len(group) // most)
    group = sorted(group, key=lambda visitor: visitor.member.hop.key)
    return [group[start::count] for start in range(count)]


def _find_step(key: Hashable, group: list[Visitor]) -> FusedStep:
    """Find the step that these members had, or else make one."""
    model, recording = group[0].model, group[0].recording
    assert recording is not None
    key = key, tuple(visitor.member.hop.key for visitor in group)
    step = _steps.pop(key, None)
    if step is None:
        step = FusedStep(recording.program, len(group), list_run_storages(model, recording))
        cached = sum(each.stacks.nbytes for each in _steps.values())
        while cached > _CACHED_BYTES or len(_steps) >= _CACHED_STEPS:
            cached -= _steps.popitem(last=False)[1].stacks.nbytes
    _steps[key] = step
    return step
