"""A small network for 28-pixel grey images: the demo's classifier."""

from torch import Tensor, nn


def _block(inputs: int, outputs: int, *, pool: bool) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.MaxPool2d(2) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


class SmallConvNet(nn.Module):
    """Four convolutions and a linear head, for (N, 1, 28, 28) images in [0, 1]."""

    def __init__(self, width: int = 16, classes: int = 10) -> None:
        super().__init__()
        self.blocks = nn.Sequential(
            _block(1, width, pool=True),
            _block(width, 2 * width, pool=False),
            _block(2 * width, 4 * width, pool=True),
            _block(4 * width, 4 * width, pool=True),
        )
        self.head = nn.Linear(4 * width * 3 * 3, classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(images).flatten(1))
        return logits
