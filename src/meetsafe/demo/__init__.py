"""The demo: a small Fashion-MNIST classifier and 4,000 test images (Zalando SE, MIT licence)."""

from pathlib import Path

from safetensors.torch import load_file
from torch import nn

from meetsafe.models.small import SmallConvNet

ASSETS = Path(__file__).with_name("assets")
IMAGES = ASSETS / "images.npz"
CLASS_NAMES = (
    *("T-shirt", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def model() -> nn.Module:
    """The classifier that recipes/small_model.py trained."""
    module = SmallConvNet()
    module.load_state_dict(load_file(ASSETS / "model.safetensors"))
    return module.eval()
