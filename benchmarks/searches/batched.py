"""Workload F in PyTorch, batched by hand: the networks of one width are one model.

All of them take the same batch. There are no checkpoints or logs.
"""

from functools import partial

from benchmarks.harness import grids, torch_loop
from benchmarks.workloads import WORKERS, WORKLOADS, torch_model_of

BETAS, EPSILON = (0.9, 0.999), 1e-8


class Stack:
    """Networks of one width. Each has a row of `flat`, so that AdamW is a few operations."""

    def __init__(self, workload, points):
        import torch

        networks = []
        for point in points:
            layers = [each for each in torch_model_of(workload, point)[0] if hasattr(each, "bias")]
            networks.append(
                [w.detach() for each in layers for w in (each.weight.T, each.bias[None])]
            )
        self.flat = torch.stack([torch.cat([w.flatten() for w in each]) for each in networks])
        parts = self.flat.split([weight.numel() for weight in networks[0]], 1)
        self.weights = [
            part.unflatten(1, weight.shape).detach().requires_grad_()
            for part, weight in zip(parts, networks[0], strict=True)
        ]
        self.gradient, self.mean, self.square = (torch.zeros_like(self.flat) for _ in range(3))
        self.steps = 0
        self.rate, decay, dropout = (
            torch.tensor([[point[name]] for point in points]) for name in ("lr", "decay", "dropout")
        )
        self.shrink, self.keep = 1 - self.rate * decay, 1 - dropout[:, None]

    def compute_loss(self, inputs, labels, training):
        """Compute each network's loss on each row."""
        import torch

        hidden = inputs.expand(len(self.flat), -1, -1)
        for layer in (0, 2):
            hidden = torch.baddbmm(self.weights[layer + 1], hidden, self.weights[layer]).relu_()
            if training:
                hidden = hidden * torch.rand_like(hidden).lt_(self.keep).div_(self.keep)
        logits = torch.baddbmm(self.weights[5], hidden, self.weights[4])
        labels = labels.expand(len(self.flat), -1)
        return torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none")

    def step(self, inputs, labels):
        import torch

        loss = self.compute_loss(inputs, labels, training=True).sum() / len(labels)
        gradients = torch.autograd.grad(loss, self.weights)
        gradient = torch.cat([each.flatten(1) for each in gradients], 1, out=self.gradient)
        self.steps += 1
        self.mean.lerp_(gradient, 1 - BETAS[0])
        self.square.mul_(BETAS[1]).addcmul_(gradient, gradient, value=1 - BETAS[1])
        correction = (1 - BETAS[1] ** self.steps) ** 0.5
        scale = torch.sqrt(self.square, out=gradient).add_(EPSILON * correction).div_(self.rate)
        size = correction / (1 - BETAS[0] ** self.steps)
        self.flat.mul_(self.shrink).addcdiv_(self.mean, scale, value=-size)


def fit_stack(workload, folder, points):
    """Train networks of one width, and return their last validation losses."""
    import torch

    stack, (train, val) = Stack(workload, points), torch_loop.tensors(workload, folder)
    for _ in range(WORKLOADS[workload].epochs):
        for batch in torch_loop.sliced(train, points[0]["batch"], True):
            stack.step(*batch)
        with torch.no_grad():
            batches = torch_loop.sliced(val, 256, False)
            total = sum(stack.compute_loss(*batch, training=False).sum(1) for batch in batches)
    return (total / len(val[1])).tolist()


def search(workload, folder):
    """Give each process an equal part of each width's networks, so that they end together."""
    grid, stacks = WORKLOADS[workload].grid, []
    for width in sorted({point["width"] for point in grid}, reverse=True):
        alike = [point for point in grid if point["width"] == width]
        stacks += [alike[worker::WORKERS] for worker in range(WORKERS)]
    found = grids.in_processes(partial(fit_stack, workload, folder), stacks)
    order = [point for stack in stacks for point in stack]
    losses = [loss for stack in found for loss in stack]
    return {"losses": [losses[order.index(point)] for point in grid]}
