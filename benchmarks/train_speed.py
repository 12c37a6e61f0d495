"""`train` beside a standard float32 torchvision loop: the same network, data, schedule and seed."""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from PIL import Image
from settings import print_header, print_row
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from meetsafe.auditing.metrics import accuracy_on
from meetsafe.data.published import published
from meetsafe.models.architectures import Blueprint, Network
from meetsafe.ops.rates import describe
from meetsafe.training.examples import Examples
from meetsafe.training.loop import MOMENTUM, train_network
from meetsafe.training.recipe import Recipe


class Pictures(Dataset):
    """Gives items as torchvision's CIFAR10 does."""

    def __init__(self, examples):
        self.pixels, self.labels = examples.pixels.squeeze(3).numpy(), examples.labels.tolist()
        crop = transforms.RandomCrop(examples.geometry.shape[1:], padding=4)
        self.transform = transforms.Compose(
            [crop, transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        )

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        return self.transform(Image.fromarray(self.pixels[row])), self.labels[row]


def standard(examples, recipe, workers):
    torch.manual_seed(recipe.seed)
    channels, classes = examples.geometry.channels, examples.classes.count
    network = Network(Blueprint(recipe.architecture, recipe.width, channels, classes))
    network.mean[:, 0, 0], network.std[:, 0, 0] = examples.mean, examples.std
    loader = DataLoader(Pictures(examples), recipe.batch_size, shuffle=True, num_workers=workers)
    optimiser = torch.optim.SGD(
        network.parameters(), momentum=MOMENTUM, weight_decay=recipe.weight_decay
    )
    batches = (batch for _ in range(recipe.epochs) for batch in loader)
    for step, (images, labels) in enumerate(batches):
        optimiser.param_groups[0]["lr"] = recipe.rate_at(
            (step + 0.5) / (recipe.epochs * len(loader))
        )
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(images), labels).backward()
        optimiser.step()
    return network


if __name__ == "__main__":
    command = argparse.ArgumentParser(description=__doc__)
    command.add_argument("data_dir", type=Path)
    command.add_argument("--arch", default="vgg13")
    command.add_argument("--width", type=float, default=0.25)
    command.add_argument("--epochs", type=int, default=2)
    command.add_argument("--workers", type=int, default=0, help="for the standard loop")
    arguments = command.parse_args()
    training, test = (published("cifar10", s, arguments.data_dir) for s in ("train", "test"))
    examples = Examples.read(training)
    schedule = {"epochs": arguments.epochs, "batch_size": 128, "learning_rate": 0.05, "warmup": 0.2}
    recipe = Recipe(arguments.arch, arguments.width, **schedule)

    def ours():
        train_network(examples, recipe, path := Path(folder, "net"), torch.device("cpu"))
        return path

    print_header("Loop", "Images a second", "Test accuracy")
    with tempfile.TemporaryDirectory() as folder:
        for title, train in [
            ("MeetSafe", ours),
            ("Standard", lambda: standard(examples, recipe, arguments.workers)),
        ]:
            start = time.perf_counter()
            model = train()
            speed = recipe.epochs * len(examples) / (time.perf_counter() - start)
            print_row(title, f"{speed:,.0f}", describe(accuracy_on(model, test)))
