"""The field attacks beside torchattacks' and ART's, in CPU seconds, with as many steps or tries.

Install the peers with `pip install --no-deps torchattacks adversarial-robustness-toolbox`.
IMAGES is an .npz file, as for field_detection.py. Success is measured on 8-bit images.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
import torchattacks
from art.attacks import evasion
from art.estimators.classification import PyTorchClassifier
from field_detection import read
from settings import Bare, print_header, print_row

import meetsafe
from meetsafe.attacks.field.patch import UniversalPatch
from meetsafe.models.classifier import wrap

STEPS, PATCH_STEPS, BATCH, AREA = 20, 100, 8, 0.05
UNWARPED = {"degrees": 0.0, "scale": 0.0, "shift": 0.0, "mirror": False}


def contests(model, shape, classes, eps):
    """For each attack: our options, and the peer as a function of images and labels."""
    estimator = PyTorchClassifier(
        model, torch.nn.CrossEntropyLoss(), shape, classes, clip_values=(0, 1), device_type="cpu"
    )
    # Both sides get the same steps, and the warps that DIFGSM has: a tenth of the size.
    steps = {"eps": eps, "alpha": eps / 4, "steps": STEPS, "decay": 0.9}
    plain = UNWARPED | {"method": "augmented", "eps": eps, "steps": STEPS, "step_size": 0.25}
    diverse = plain | {"scale": 0.1, "shift": 0.05}

    def patch(images, labels):
        side = int((AREA * shape[1] * shape[2]) ** 0.5)
        scale = side / shape[1]
        attack = evasion.AdversarialPatchPyTorch(
            estimator,
            scale_min=(1 - UniversalPatch.shrink) * scale,
            scale_max=scale,
            learning_rate=0.05,
            max_iter=PATCH_STEPS * BATCH // len(images),
            batch_size=BATCH,
            patch_shape=(shape[0], side, side),
            patch_type="square",
            targeted=False,
            verbose=False,
        )
        attack.generate(images.numpy(), labels.numpy())
        return attack.apply_patch(images.numpy(), scale)

    def universal(images, labels):
        attack = evasion.UniversalPerturbation(
            estimator, "fgsm", {"eps": eps}, delta=0.01, max_iter=10, eps=4 * eps, verbose=False
        )
        return attack.generate(images.numpy())

    def spatial(images, labels):
        # ART's grid has 2 x 2 shifts and 3 angles.
        attack = evasion.SpatialTransformation(estimator, 10.0, 2, 30.0, 3, verbose=False)
        return attack.generate(images.numpy())

    return {
        "MIFGSM": (plain, torchattacks.MIFGSM(model, **steps)),
        "DIFGSM": (diverse, torchattacks.DIFGSM(model, **steps, diversity_prob=1.0)),
        # Its kernel has 15 taps over 6 deviations.
        "TIFGSM": (
            diverse | {"blur": 14 / 6},
            torchattacks.TIFGSM(model, **steps, diversity_prob=1.0),
        ),
        "AdversarialPatch": ({"method": "universal-patch", "steps": PATCH_STEPS}, patch),
        "UniversalPerturbation": (
            {"method": "universal", "eps": 4 * eps, "steps": STEPS},
            universal,
        ),
        "SpatialTransformation": ({"method": "spatial"}, spatial),
    }


def measured(model, labels, attack, *arguments, **options):
    start = time.process_time()
    found = attack(*arguments, **options)
    seconds = time.process_time() - start
    images = torch.as_tensor(getattr(found, "images", found)).float().clamp(0, 1)
    with torch.no_grad():
        return seconds, (model((images * 255).round() / 255).argmax(1) != labels).double().mean()


if __name__ == "__main__":
    command = argparse.ArgumentParser(description=__doc__)
    command.add_argument("model")
    command.add_argument("images", type=Path)
    command.add_argument("--weights", type=Path)
    command.add_argument("--levels", type=int, default=2, help="the budget; universal gets 4 times")
    command.add_argument("--count", type=int, default=64)
    command.add_argument("--attacks", nargs="+")
    arguments = command.parse_args()
    torch.manual_seed(0)
    np.random.seed(0)
    images, labels = (part[: 2 * arguments.count] for part in read(arguments.images))
    classifier, source = wrap(arguments.model, images, weights=arguments.weights)
    rows = (classifier.predict(classifier.images(source)) == labels).nonzero()[: arguments.count, 0]
    images, labels, bare = images[rows].contiguous() / 255, labels[rows], Bare(classifier).eval()
    meetsafe.attack(classifier.model, images[:2], labels[:2], "fgsm", eps="1/255")
    print_header("Peer's attack", "Its seconds", "Ours", "Speed", "Its success", "Ours")
    shape, classes = images.shape[1:], classifier.classes.count
    for title, (options, peer) in contests(bare, shape, classes, arguments.levels / 255).items():
        if title in (arguments.attacks or [title]):
            theirs = measured(bare, labels, peer, images, labels)
            ours = measured(
                bare, labels, meetsafe.attack, classifier.model, images, labels, **options
            )
            times = f"{theirs[0]:.1f}", f"{ours[0]:.1f}", f"{theirs[0] / ours[0]:.1f}x"
            print_row(title, *times, f"{theirs[1]:.0%}", f"{ours[1]:.0%}")
