"""The plain PyTorch loop that the peers share."""

from functools import cache

from benchmarks.workloads import arrays


@cache
def tensors(workload, folder):
    """The training and the validation rows, each as inputs and labels."""
    import torch

    return [
        tuple(torch.tensor(each) for each in arrays(workload, folder, split))
        for split in ("train", "val")
    ]


def sliced(rows, size, shuffle):
    """Batches as slices of whole tensors, which is much quicker than a `DataLoader`."""
    import torch

    if shuffle:
        order = torch.randperm(len(rows[0]))
        rows = [each[order] for each in rows]
    return zip(*(each.split(size) for each in rows), strict=True)


def loaded(rows, size, shuffle):
    """Batches as PyTorch's tutorials make them."""
    from torch.utils.data import DataLoader, TensorDataset

    return DataLoader(TensorDataset(*rows), size, shuffle)


def train(model, optimizer, batches):
    from torch.nn.functional import cross_entropy

    model.train()
    for inputs, labels in batches:
        optimizer.zero_grad()
        cross_entropy(model(inputs), labels).backward()
        optimizer.step()


def validate(model, batches):
    """The sum of the rows' losses, and their number."""
    import torch

    model.eval()
    total, rows = 0.0, 0
    with torch.no_grad():
        for inputs, labels in batches:
            total += torch.nn.functional.cross_entropy(model(inputs), labels, reduction="sum")
            rows += len(labels)
    return float(total), rows


def fit(model, optimizer, splits, size, epochs, batches=sliced, after_epoch=None):
    """The last validation loss. `after_epoch` gets each epoch's number and loss."""
    for epoch in range(epochs):
        train(model, optimizer, batches(splits[0], size, True))
        total, rows = validate(model, batches(splits[1], size, False))
        if after_epoch:
            after_epoch(epoch, total / rows)
    return total / rows


def tell_ray(epoch, loss):
    from ray import tune

    tune.report({"val_loss": loss})
