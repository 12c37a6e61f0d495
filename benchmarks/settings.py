"""The model and data that a benchmark runs on, from its command line."""

import argparse
import timeit
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from meetsafe.data.labels import find_labels
from meetsafe.models.classifier import Classifier, wrap


class Bare(nn.Module):
    """The user's own eager model with its normalisation, as they would call it themselves."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.module, self.normalised = classifier.module.eval(), classifier.model.normalised

    def forward(self, images: Tensor) -> Tensor:
        output = self.module(self.normalised(images))
        return getattr(output, "logits", output)


@dataclass
class Setting:
    """The first images are for fitting and calibration, and the rest for evaluation alone."""

    classifier: Classifier
    bare: Bare
    fitting: Tensor
    images: Tensor
    labels: Tensor

    @torch.no_grad()
    def correct(self, count: int) -> tuple[Tensor, Tensor]:
        """The first evaluation images that the model gets right, and their labels."""
        images, labels = self.images[: 2 * count], self.labels[: 2 * count]
        right = self.bare(images).argmax(1) == labels
        return images[right][:count], labels[right][:count]


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("model", help="a model name, as for `meetsafe fit`")
    arguments.add_argument("images", help="labelled images that the model never trained on")
    arguments.add_argument("--weights")
    arguments.add_argument("--fit", type=int, default=7000, help="how many of them to fit on")
    arguments.add_argument("--shuffle", action="store_true", help="before they are divided")
    return arguments


def setting(arguments: argparse.Namespace) -> Setting:
    classifier, source = wrap(
        arguments.model, arguments.images, weights=arguments.weights, device="cpu"
    )
    images = torch.cat(list(classifier.images(source)))
    labels = find_labels(source, None, classifier.classes).indices
    if arguments.shuffle:
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
        images, labels = images[order], labels[order]
    split = arguments.fit
    return Setting(classifier, Bare(classifier), images[:split], images[split:], labels[split:])


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def compare(
    title: str, ours: Callable[[], object], peer: Callable[[], object], rounds: int = 7
) -> None:
    """A row with the peer's time, ours and their ratio: each the best of rounds taken in turn."""
    times = [[timeit.timeit(work, number=1) for work in (ours, peer)] for _ in range(rounds)]
    own, other = map(min, zip(*times, strict=True))
    print_row(title, f"{1000 * other:.1f}", f"{1000 * own:.1f}", f"{other / own:.2f}x")


def print_header(*cells: object) -> None:
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))
