"""The contenders on workload D in PyTorch, with the made-up base or with a ResNet."""

from functools import partial

from benchmarks.fine_tuning import bases, by_hand
from benchmarks.harness import grids, rounds, torch_loop
from benchmarks.workloads import IMAGES, channels_first, seed_of


def base_of(folder):
    from safetensors.torch import load_file
    from torch import nn

    convolutions, before = nn.ModuleList(), 3
    for channels, stride in bases.CONVOLUTIONS:
        convolutions.append(nn.Conv2d(before, channels, 3, stride, 1))
        before = channels
    convolutions.load_state_dict(load_file(bases.file_in(folder)))
    layers = [layer for convolution in convolutions for layer in (convolution, nn.ReLU())]
    return nn.Sequential(channels_first(), *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def resnet_of(folder):
    """The ResNet up to its last block, and that block with the pooling."""
    import timm
    from torch import nn

    source = {"file": bases.file_in(folder)}
    net = timm.create_model("resnet18.a1_in1k", pretrained=True, pretrained_cfg_overlay=source)
    stem = [channels_first(), net.conv1, net.bn1, net.act1, net.maxpool]
    body = nn.Sequential(*stem, net.layer1, net.layer2, net.layer3, net.layer4[0])
    return body, nn.Sequential(net.layer4[1], net.global_pool)


def head_of(params, width):
    import torch
    from torch import nn

    torch.manual_seed(seed_of(params))
    hidden = nn.Linear(width, bases.HEAD_WIDTH)
    return nn.Sequential(
        nn.Dropout(params["dropout"]), hidden, nn.ReLU(), nn.Linear(bases.HEAD_WIDTH, 10)
    )


def build_model(workload, folder, params, frozen):
    """The model and its optimizer. `frozen` marks a part that does not train at first."""
    import torch
    from torch import nn

    if workload == "D":
        base, head = base_of(folder), head_of(params, bases.CONVOLUTIONS[-1][0])
        return nn.Sequential(frozen(base), head), torch.optim.Adam(head.parameters(), params["lr"])
    (body, block), head = resnet_of(folder), head_of(params, 512)
    groups = [
        {"params": head.parameters()},
        {"params": block.parameters(), "lr": params["lr"] / 10},
    ]
    model = nn.Sequential(frozen(body), frozen(block), head)
    return model, torch.optim.Adam(groups, params["lr"])


def thaw_halfway(model, epoch, logs=None):
    if epoch + 1 == IMAGES.epochs // 2:
        model[1].requires_grad_(True)


def cerebro(workload, folder, visit_order="dynamic", fuse="auto", **options):
    def build(params):
        from torch import nn

        from cerebro.torch import Estimator, Frozen

        model, optimizer = build_model(workload, folder, params, Frozen)
        return Estimator(
            model=model,
            optimizer=optimizer,
            loss=nn.CrossEntropyLoss(),
            batch_size=params["batch"],
            on_epoch_end=thaw_halfway if workload == "D-resnet" else None,
            **options,
        )

    return grids.with_cerebro(IMAGES, folder, build, visit_order=visit_order, fuse=fuse)


def frozen_by_hand(module):
    """With no gradients, and in eval mode whatever its parent's is."""
    module.requires_grad_(False).eval()
    module.train = lambda mode=True: module
    return module


def ray_tune(workload, folder):
    def trial(params):
        model, optimizer = build_model(workload, folder, params, frozen_by_hand)

        def after_epoch(epoch, loss):
            torch_loop.tell_ray(epoch, loss)
            if workload == "D-resnet":
                thaw_halfway(model, epoch)

        splits, size = torch_loop.tensors(workload, folder), params["batch"]
        torch_loop.fit(model, optimizer, splits, size, IMAGES.epochs, after_epoch=after_epoch)

    return grids.with_ray(IMAGES, trial, reuse_actors=True)


def outputs_of(folder, images):
    import torch

    base = frozen_by_hand(base_of(folder))
    return torch.cat([base(batch) for batch in torch.from_numpy(images).split(64)]).numpy()


def head_trial(splits, params):
    import torch

    head = head_of(params, bases.CONVOLUTIONS[-1][0])
    optimizer = torch.optim.Adam(head.parameters(), params["lr"])
    tensors = [tuple(map(torch.tensor, split)) for split in splits]
    return torch_loop.fit(head, optimizer, tensors, params["batch"], IMAGES.epochs)


CONTENDERS = {
    "cerebro": cerebro,
    "hand-made": partial(by_hand.search, outputs_of, head_trial),
    "ray-tuned": ray_tune,
    "cerebro-unfused": partial(cerebro, fuse=False),
    "cerebro-fixed": partial(cerebro, visit_order="fixed"),
    "cerebro-unshared": partial(cerebro, visit_order="fixed", cache_frozen=False),
}

if __name__ == "__main__":
    rounds.answer(CONTENDERS)
