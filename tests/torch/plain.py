"""Small PyTorch builders, and a plain loop that knows nothing of hops as their judge."""

import numpy as np
import torch
from torch import nn

from cerebro.torch import Estimator
from tests.tables import arrays, partitions, slice_of

torch.set_num_threads(1)  # as each worker has here, so that sums round alike
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Net(nn.Sequential):
    def get_weights(self):
        """For `assert_same_weights`."""
        return [t.detach().float().cpu().numpy() for t in (*self.parameters(), *self.buffers())]


def make_estimator(model, params, **overrides):
    optimizer = overrides.pop("optimizer", None) or torch.optim.AdamW(
        model.parameters(), params.get("lr", 0.01)
    )
    defaults = {"loss": nn.BCELoss(), "metrics": ["accuracy"], "batch_size": 16}
    return Estimator(model=model, optimizer=optimizer, **{**defaults, **overrides})


def network():
    torch.manual_seed(7)
    return Net(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1), nn.Sigmoid())


def stateful(params, **overrides):
    """It has state in its optimizer, its batch norm and torch's generator."""
    return make_estimator(network(), params, **overrides)


def unseeded(params):
    return make_estimator(Net(nn.Linear(4, 1), nn.Sigmoid()), params)


@torch.no_grad()
def predict(model, x):
    return model.eval()(torch.tensor(np.asarray(x), device=DEVICE)).cpu().numpy()


def tensors(table):
    x, y = arrays(table)
    return torch.tensor(x, device=DEVICE), torch.tensor(y, device=DEVICE).float()[:, None]


def logits(outputs):
    return getattr(outputs, "logits", outputs)


def fit(builder, trial, store, to_tensors=tensors, epochs_per_pass=1):
    e, tables = builder(trial.params), partitions(store.train_path)
    model, optimizer, every = e.model.to(DEVICE), e.optimizer, e.accumulate_grad_batches
    scaler = torch.amp.GradScaler(DEVICE, enabled=e.precision == "16")
    half = {"bf16": torch.bfloat16, "16": torch.float16}.get(e.precision)
    for callback in e.callbacks:
        callback.model, callback.optimizer = model, optimizer
    for epoch, visited in enumerate(trial.visits):
        if epoch % epochs_per_pass == 0:
            pending = 0
        model.train()
        for callback in e.callbacks:
            callback.on_epoch_begin(epoch, {})
        batches = [
            rows[start : start + e.batch_size]
            for rows in (slice_of(tables, n, epoch, epochs_per_pass, e.batch_size) for n in visited)
            for start in range(0, len(rows), e.batch_size)
        ]
        for number, (x, y) in enumerate(map(to_tensors, batches), 1):
            x, y = e.augment_fn(x, y) if e.augment_fn else (x, y)
            with torch.autocast(DEVICE, half, enabled=half is not None):
                loss = e.step_fn(model, x, y)[0] if e.step_fn else e.loss(logits(model(x)), y)
            scaler.scale(loss / every).backward()
            pending += 1
            ends_pass = number == len(batches) and (epoch + 1) % epochs_per_pass == 0
            if pending % every == 0 or ends_pass:
                if e.gradient_clip_val:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), e.gradient_clip_val)
                scaler.step(optimizer)
                scaler.update()
                model.zero_grad()
                optimizer.zero_grad()
                if e.scheduler_interval == "step":
                    e.lr_scheduler.step()
        if e.lr_scheduler and e.scheduler_interval == "epoch":
            e.lr_scheduler.step()
        if e.on_epoch_end:
            e.on_epoch_end(model, epoch, {})
    return model
