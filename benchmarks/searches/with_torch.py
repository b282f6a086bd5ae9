"""The contenders on searches from scratch, in PyTorch."""

from functools import partial

from benchmarks.harness import grids, rounds, torch_loop
from benchmarks.searches import batched
from benchmarks.workloads import WORKLOADS, torch_model_of


def build(workload, params):
    from torch import nn

    from cerebro.torch import Estimator

    model, optimizer = torch_model_of(workload, params)
    return Estimator(
        model=model, optimizer=optimizer, loss=nn.CrossEntropyLoss(), batch_size=params["batch"]
    )


def cerebro(workload, folder, **options):
    return grids.with_cerebro(WORKLOADS[workload], folder, partial(build, workload), **options)


def trial(workload, folder, params, fused=None, **options):
    splits, epochs = torch_loop.tensors(workload, folder), WORKLOADS[workload].epochs
    model, optimizer = torch_model_of(workload, params, fused=fused)
    return torch_loop.fit(model, optimizer, splits, params["batch"], epochs, **options)


def bare_loop(workload, folder):
    return grids.with_processes(WORKLOADS[workload], partial(trial, workload, folder))


def ray_tune(workload, folder, tuned=False):
    work, batches = WORKLOADS[workload], torch_loop.sliced if tuned else torch_loop.loaded

    def reporting(params):
        trial(
            workload,
            folder,
            params,
            tuned or None,
            batches=batches,
            after_epoch=torch_loop.tell_ray,
        )

    order = grids.dearest_first(work.grid) if tuned else None
    return grids.with_ray(work, reporting, tuned, order)


CONTENDERS = {
    "cerebro": cerebro,
    "cerebro-unfused": partial(cerebro, fuse=False),
    "hand-batched": batched.search,
    "bare-loop": bare_loop,
    "ray-tuned": partial(ray_tune, tuned=True),
    "ray": ray_tune,
}

if __name__ == "__main__":
    rounds.answer(CONTENDERS)
