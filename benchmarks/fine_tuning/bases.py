"""The bases' weights, in a file that every build loads, as a pretrained model's would be."""

import shutil
from pathlib import Path

CONVOLUTIONS = ((64, 2), (128, 2), (256, 2), (512, 2), (512, 1), (1152, 1))
"""The channels and stride of each of the made-up base's 3 by 3 layers, which take 37 MB."""

HEAD_WIDTH = 64
RESNET = "timm/resnet18.a1_in1k"


def file_in(folder):
    return str(Path(folder, "base.safetensors"))


def write(workload, folder):
    if workload == "D-resnet":
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(RESNET, "model.safetensors"), file_in(folder))
        return
    import numpy as np
    from safetensors.numpy import save_file

    rng, weights, before = np.random.default_rng(0), {}, 3
    for number, (channels, _) in enumerate(CONVOLUTIONS):
        kernel = rng.standard_normal((channels, before, 3, 3), "float32")
        weights[f"{number}.weight"] = kernel * (2 / (9 * before)) ** 0.5
        weights[f"{number}.bias"], before = np.zeros(channels, "float32"), channels
    save_file(weights, file_in(folder))
