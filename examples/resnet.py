"""Fine-tune a pretrained ResNet in PyTorch: its head, and after two epochs its last block too.

    pip install ".[torch]" timm
    python examples/resnet.py

It downloads ResNet-18, 47 MB, from Hugging Face. The images ship with scikit-learn: UCI's Optical
Recognition of Handwritten Digits, by Alpaydin and Kaynak.
"""

from collections import OrderedDict

import pandas as pd
from sklearn.datasets import load_digits

from cerebro.backend import LocalBackend
from cerebro.storage import LocalStore
from cerebro.torch import Callback, Estimator, Frozen
from cerebro.tune import GridSearch, hp_choice

EPOCHS, FROZEN_EPOCHS = 4, 2


class Thaw(Callback):
    def on_epoch_begin(self, epoch, logs):
        self.model.block.requires_grad_(epoch >= FROZEN_EPOCHS)


def collate(columns):
    """Digits of 8 by 8 pixels, from 0 to 16, become colour images of 64 by 64."""
    import torch

    grey = columns["pixels"].reshape(-1, 1, 8, 8) / 4 - 2
    large = torch.nn.functional.interpolate(grey, 64, mode="bilinear")
    return large.expand(-1, 3, -1, -1), columns["digit"]


def build(params):
    import timm
    import torch
    from torch import nn

    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    stem = Frozen(nn.Sequential(*list(resnet.children())[:-3]))  # up to layer3; run once a row
    block = Frozen(resnet.layer4)  # its batch norm keeps the pretrained statistics, even thawed
    head = nn.Sequential(resnet.global_pool, resnet.fc)
    groups = [{"params": head.parameters()}, {"params": block.parameters(), "lr": params["lr"]}]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, fused=True)
    return Estimator(
        model=nn.Sequential(OrderedDict(stem=stem, block=block, head=head)),
        optimizer=optimizer,
        lr_scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS),
        loss=nn.CrossEntropyLoss(),
        metrics=["accuracy"],
        batch_size=64,
        collate_fn=collate,
        callbacks=[Thaw()],
    )


x, y = load_digits(return_X_y=True)
digits = pd.DataFrame({"pixels": list(x), "digit": y})
held_out = digits.index % 5 == 0

search = GridSearch(
    LocalBackend(2),
    LocalStore("experiments"),
    build,
    {"lr": hp_choice([1e-3, 2e-3])},
    num_epochs=EPOCHS,
    evaluation_metric="accuracy",
    feature_columns=["pixels"],
    label_columns=["digit"],
    visit_order="fixed",  # so that every run gives the same figures
)
result = search.fit(digits[~held_out])
scores = result.best_trial.history["val_accuracy"]
print(f"Validation accuracy, frozen and thawed: {scores[FROZEN_EPOCHS - 1]:.1%}, {scores[-1]:.1%}")
scored = result.transform(digits[held_out])
accuracy = (scored["digit__class"] == scored["digit"]).mean()
print(f"Accuracy on {len(scored):,} held-out images: {accuracy:.1%}")
