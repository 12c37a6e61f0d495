"""Build the photo models and image sets on which the field attacks are benchmarked.

    python recipes/photo_models.py IMAGENETTE PHOTOS OUT_DIR

IMAGENETTE has a folder of photos for each of ten classes. PHOTOS has other photos, and a
`labels.csv` with the columns `file` and `label` (the ImageNet class, counted from 0).
OUT_DIR receives the image sets as .npz files, and the weights of the two 10-class models.

Each model takes pixels in [0, 1] at 224x224. Name them like this:

    recipes/photo_models.py:resnet10 --weights OUT_DIR/resnet10.safetensors
    recipes/photo_models.py:mobilenet10 --weights OUT_DIR/mobilenet10.safetensors
    recipes/photo_models.py:pooled8
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from meetsafe.data.geometry import Geometry, to_pixels

RESNET, MOBILENET = "resnet18.a1_in1k", "mobilenetv3_large_100.ra_in1k"
# How timm prepares a photo for its ResNet-18.
GEOMETRY = Geometry(3, 224, 224, 235, Image.Resampling.BICUBIC.value)
IMAGENETTE_PARTS = {
    "head": (0, 1000),
    "fit": (1000, 1600),
    "tune": (1600, 2100),
    "eval": (2100, None),
}
PHOTO_PARTS = {"fit": (0, 400), "eval": (400, None)}
# The ImageNet classes of each pooled class, as inclusive ranges. All the others are "things".
POOLS = {
    "birds": "7-24 80-100 127-146",
    "mammals": "101-106 147-299 330-388",
    "bugs": "69-79 110-111 113-114 126 300-326",
    "water animals and reptiles": "0-6 25-68 107-109 112 115-125 327-329 389-397",
    "vehicles": "403-405 407-408 417 436 444 450 466 468 472 484 510-511 537 547 554-555 561 565 "
    "569 573 575-576 586 595 603 609 612 625 627-628 654 656 661 665 670-671 675 690 705 717 724 "
    "734 751 757 779-780 802-803 812 814 817 820 829 833 847 864 866-867 870-871 874 880 895 "
    "913-914",
    "food and plants": "923-967 969 984-998",
    "places": "410 415 424-425 437 442 449 454 460 467 483 497-498 500 509 525 536 538 540 562 "
    "580 582 624 634 646 649 660 663 668 682 698 706 718 727 743 762 788 821 832 839 860 865 873 "
    "884 888 900 915 970 972-980",
}


class PhotoModel(nn.Module):
    """A timm network that normalises its own input, followed by a head."""

    def __init__(self, network: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.network, self.head = network, head
        self.register_buffer("mean", torch.tensor(IMAGENET_DEFAULT_MEAN).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(IMAGENET_DEFAULT_STD).view(3, 1, 1))

    def features(self, images: Tensor) -> Tensor:
        return self.network((images - self.mean) / self.std)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))


class Pooling(nn.Module):
    """Turns 1,000 ImageNet logits into eight, each the log-sum-exp of its pool."""

    def __init__(self) -> None:
        super().__init__()
        pool_of = torch.full((1000,), len(POOLS))
        for pool, ranges in enumerate(POOLS.values()):
            for ends in (text.split("-") for text in ranges.split()):
                pool_of[int(ends[0]) : int(ends[-1]) + 1] = pool
        self.register_buffer("pool_of", pool_of)
        self.register_buffer("mask", nn.functional.one_hot(pool_of).T.float().log())

    def forward(self, logits: Tensor) -> Tensor:
        return (logits[:, None] + self.mask).logsumexp(2)


def _with_new_head(name: str) -> PhotoModel:
    network = timm.create_model(name, pretrained=True, num_classes=0)
    return PhotoModel(network, nn.Linear(network.head_hidden_size, 10)).eval()


def resnet10() -> PhotoModel:
    return _with_new_head(RESNET)


def mobilenet10() -> PhotoModel:
    return _with_new_head(MOBILENET)


def pooled8() -> PhotoModel:
    return PhotoModel(timm.create_model(RESNET, pretrained=True), Pooling()).eval()


def save_images(path: Path, files: list[Path], labels: list[int]) -> None:
    images = [GEOMETRY.shaped(to_pixels(Image.open(file).convert("RGB"))) for file in files]
    np.savez(path, images=torch.stack(images).numpy(), labels=labels)


@torch.no_grad()
def fit_head(model: PhotoModel, data: Path) -> None:
    with np.load(data) as stored:
        images, labels = torch.from_numpy(stored["images"]), stored["labels"]
    batches = (batch.contiguous(memory_format=torch.channels_last) for batch in images.split(16))
    features = torch.cat([model.features(batch / 255) for batch in batches])
    regression = LogisticRegression(max_iter=1000).fit(features.numpy(), labels)
    model.head.weight.copy_(torch.from_numpy(regression.coef_))
    model.head.bias.copy_(torch.from_numpy(regression.intercept_))


def main(imagenette: Path, photos: Path, output: Path) -> None:
    output.mkdir(parents=True, exist_ok=True)
    files = sorted(imagenette.glob("*/*"))
    classes = sorted({file.parent.name for file in files})
    files = [files[row] for row in np.random.default_rng(0).permutation(len(files))]
    for part, ends in IMAGENETTE_PARTS.items():
        chosen = files[slice(*ends)]
        labels = [classes.index(file.parent.name) for file in chosen]
        save_images(output / f"imagenette-{part}.npz", chosen, labels)
    listed = list(csv.DictReader((photos / "labels.csv").read_text().splitlines()))
    for part, ends in PHOTO_PARTS.items():
        rows = listed[slice(*ends)]
        chosen, labels = [photos / row["file"] for row in rows], [int(row["label"]) for row in rows]
        save_images(output / f"photos-{part}.npz", chosen, labels)
    for build in (resnet10, mobilenet10):
        fit_head(model := build(), output / "imagenette-head.npz")
        save_file(model.state_dict(), output / f"{build.__name__}.safetensors")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("imagenette", "photos", "output"):
        parser.add_argument(name, type=Path)
    main(**vars(parser.parse_args()))
