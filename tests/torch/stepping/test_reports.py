"""Reports of steps from within PyTorch's loops, plain and fused."""

import pytest
import torch
from torch import nn

from cerebro.data.loading.loader import DataLoader
from cerebro.data.loading.options import ReadOptions
from cerebro.events import Hop, Settings
from cerebro.space.tree import Space
from cerebro.storage.search_folder import SearchFolder
from cerebro.training.runners.base import GroupMember
from cerebro.training.spec import SearchSpec
from cerebro.training.trainer import Trainer
from cerebro.usercode.code import UserCode
from tests.tables import layout_of
from tests.torch import plain
from tests.torch.plain import make_estimator


class Files(dict):
    write = dict.__setitem__

    def read(self, checkpoint, file):
        return self[file]


def build(params):
    """Its loss is the first feature, whatever it learns."""
    model = nn.Linear(4, 1)
    return make_estimator(
        model,
        {},
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        lr_scheduler=lambda optimizer, steps: torch.optim.lr_scheduler.LinearLR(
            optimizer, 1, 0, steps
        ),
        loss=None,
        step_fn=lambda model, x, y: (0 * model(x) + x[:, :1]).mean(),
        metrics=None,
        batch_size=1,
        accumulate_grad_batches=3,
    )


def train(store, fuse, report):
    """Trains one partition of two, and gives the outcome."""
    layout, files, settings = layout_of(store), Files(), Settings(shuffle=False, fuse=fuse)
    spec = SearchSpec(UserCode(build, Space({})).copy, settings, layout, 2, ("torch",))
    loader = DataLoader(store, layout, ReadOptions())
    trainer = Trainer(spec, SearchFolder(store, "s"), loader, report_steps=report)
    trainer.run([begin := GroupMember(Hop("1-0", 0, "begin", 0, 0, {}), files)])
    hop = Hop("1-1", 0, "train", 0, 0, {}, begin.outcome.checkpoint, True, own_epochs=range(2))
    trainer.run([member := GroupMember(hop, files)])
    assert member.error is None
    return member.outcome


@pytest.mark.parametrize("fuse", [False, True])
def test_reports_have_the_steps_the_loss_and_the_rate_so_far(prepared, monkeypatch, fuse):
    monkeypatch.setattr("cerebro.training.meter.PERIOD_S", 0)
    monkeypatch.setattr("cerebro.training.meter._BRIEF_S", 0)
    monkeypatch.setattr("cerebro.torch.fused.stretch._CHUNK_BYTES", 200)
    reports = []
    outcome = train(prepared, fuse, lambda _, report: reports.append(report))
    assert outcome.alone is None
    assert len(reports) > 5
    assert (outcome.report.steps, outcome.report.planned) == (25, 100)
    for report in (*reports, outcome.report):
        assert report.rate == pytest.approx(0.1 - report.steps / 1000)
    losses = plain.tensors(plain.partitions(prepared.train_path)[0])[0][:, 0]
    if not fuse:
        expected = losses.reshape(25, 3).mean(1).tolist()
        assert [report.loss for report in reports] == pytest.approx(expected, abs=1e-4)
    assert all(losses.min() <= report.loss <= losses.max() for report in reports)
    assert (
        outcome.checkpoint.variables_checksum
        == train(prepared, fuse, None).checkpoint.variables_checksum
    )
