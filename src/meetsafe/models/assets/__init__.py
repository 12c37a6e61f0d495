"""A Fashion-MNIST classifier, its sentinel and 4,000 test images (Zalando SE, MIT licence).

The sentinel is from `meetsafe harden` on the training images: --eps 16/255 --epochs 4 --width 0.25.
"""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from meetsafe.models.small import SmallConvNet

ASSETS = Path(__file__).parent
SENTINEL = ASSETS / "sentinel.safetensors"
CLASS_NAMES = (
    *("T-shirt", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def model() -> nn.Module:
    """Return the classifier that recipes/small_model.py trained."""
    module = SmallConvNet()
    module.load_state_dict(load_file(ASSETS / "model.safetensors"))
    return module.eval()


def fashion_mnist() -> tuple[Tensor, Tensor]:
    """Images in [0, 1] that the classifier never trained on, and their labels."""
    with np.load(ASSETS / "images.npz") as data:
        return torch.tensor(data["images"])[:, None] / 255, torch.tensor(data["labels"]).long()
