"""Train the demo's classifier, or its MNIST twin for the benchmarks.

    python recipes/small_model.py TRAIN.npz OUT.safetensors

TRAIN.npz holds `images` (uint8, N x 28 x 28) and `labels`. Two cores take about two minutes.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

from meetsafe.models.small import SmallConvNet

EPOCHS, BATCH, PEAK_RATE, WEIGHT_DECAY, MAX_SHIFT = 6, 128, 4e-3, 0.05, 2


def shifted(images: torch.Tensor) -> torch.Tensor:
    top, left = torch.randint(2 * MAX_SHIFT + 1, (2,)).tolist()
    return F.pad(images, [MAX_SHIFT] * 4)[..., top : top + 28, left : left + 28]


def train(images: torch.Tensor, labels: torch.Tensor) -> SmallConvNet:
    model = SmallConvNet().to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=WEIGHT_DECAY)
    batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(len(images)).split(BATCH)]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, PEAK_RATE, len(batches))
    for rows in batches:
        optimiser.zero_grad()
        F.cross_entropy(model(shifted(images[rows] / 255)), labels[rows]).backward()
        optimiser.step()
        schedule.step()
    return model.eval()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    data = np.load(arguments.data)
    trained = train(torch.tensor(data["images"])[:, None], torch.tensor(data["labels"]).long())
    save_file({k: v.contiguous() for k, v in trained.state_dict().items()}, arguments.output)
