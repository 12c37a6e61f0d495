"""Make accurate models for the rows of the MeetSafe paper, for `meetsafe reproduce --model`.

    python recipes/paper_models.py stl10 DATA_DIR stl10.safetensors
    python recipes/paper_models.py tiny-imagenet DATA_DIR tiny-imagenet.safetensors
    python recipes/paper_models.py cifar10 DATA_DIR cifar10-al.safetensors --base MODEL

The first two put a new head on a frozen ResNet-50 that was pretrained on ImageNet. Both data sets
were drawn from ImageNet, so these models have an advantage that the paper's lack. Their names are:

    recipes/paper_models.py:stl10 with the weights stl10.safetensors
    recipes/paper_models.py:tiny_imagenet with the weights tiny-imagenet.safetensors

The third fine-tunes an accurate CIFAR-10 classifier under the paper's adversarial learning, in
which half of each batch is attacked with FGSM. Name it as MODEL, with the new file as its weights.
"""

import argparse
from pathlib import Path

import timm
import torch
from photo_models import PhotoModel
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression
from torch import nn

from meetsafe.auditing.metrics import accuracy_on
from meetsafe.data.published import Labelled, published
from meetsafe.data.sources import ArraySource
from meetsafe.models.classifier import wrap
from meetsafe.models.classifier.tuning import has_bfloat16
from meetsafe.models.names import chosen_device, resolve_model
from meetsafe.ops.rates import describe
from meetsafe.training.examples import Examples
from meetsafe.training.loop import train_network
from meetsafe.training.recipe import Recipe

RESNET = "resnet50.a1_in1k"


def _with_new_head(classes: int, enlarged: int) -> PhotoModel:
    resnet = timm.create_model(RESNET, pretrained=True, num_classes=0)
    resize = [nn.Upsample(scale_factor=enlarged, mode="bilinear")] if enlarged > 1 else []
    head = nn.Linear(resnet.num_features, classes)
    return PhotoModel(nn.Sequential(*resize, resnet), head).eval()


def stl10() -> PhotoModel:
    return _with_new_head(10, 1)


def tiny_imagenet() -> PhotoModel:
    """It doubles the images' sides, since 64 pixels are too few for the pretrained features."""
    return _with_new_head(200, 2)


def sample(data: Labelled, count: int | None) -> Examples:
    examples = Examples.read(data)
    return examples[torch.randperm(len(examples), generator=torch.manual_seed(0))[:count]]


@torch.no_grad()
def fit_head(model: PhotoModel, examples: Examples, device: torch.device) -> None:
    model.to(device, memory_format=torch.channels_last)
    batches = (batch.to(device).permute(0, 3, 1, 2) / 255 for batch in examples.pixels.split(32))
    with torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device)):
        features = torch.cat([model.features(batch).float().cpu() for batch in batches])
    regression = LogisticRegression(max_iter=300).fit(features.numpy(), examples.labels.numpy())
    if len(regression.classes_) < model.head.out_features:
        raise SystemExit("some classes have no training image; raise --images")
    model.head.weight.copy_(torch.from_numpy(regression.coef_))
    model.head.bias.copy_(torch.from_numpy(regression.intercept_))


def main(
    data: str,
    data_dir: Path,
    output: Path,
    base: str | None,
    weights: Path | None,
    images: int,
    epochs: int,
    tested: int,
) -> None:
    if (data == "cifar10") != (base is not None):
        raise SystemExit("cifar10 needs --base, and the other data sets take none")
    if base is None and output.exists():
        raise SystemExit(f"{output} exists; choose another name, or remove it")
    training, device = published(data, "train", data_dir), chosen_device(None)
    examples = sample(training, images)
    if base is None:
        fit_head(
            model := {"stl10": stl10, "tiny-imagenet": tiny_imagenet}[data](), examples, device
        )
        save_file({name: each.contiguous() for name, each in model.state_dict().items()}, output)
    else:
        settings = {"regime": "al", "epochs": epochs, "batch_size": 128, "learning_rate": 2e-3}
        start = wrap(base, training.source, weights=weights, device=device)[0]
        train_network(
            examples, Recipe.usual(fine_tuning=True, **settings), output, device, base=start
        )
        model = resolve_model(base, output, device)
    test = sample(published(data, "test", data_dir), tested)
    source = ArraySource(test.pixels.permute(0, 3, 1, 2), 3)
    print(f"Test accuracy: {describe(accuracy_on(model, Labelled(source, test.labels.numpy())))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=["stl10", "tiny-imagenet", "cifar10"])
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--base", help="For cifar10: the name of the model to fine-tune.")
    parser.add_argument("--weights", type=Path, help="For cifar10: that model's weights.")
    parser.add_argument("--epochs", type=int, default=3, help="For cifar10.")
    parser.add_argument("--images", type=int, help="The most training images to use.")
    parser.add_argument("--tested", type=int, default=1000, help="The most test images to use.")
    main(**vars(parser.parse_args()))
