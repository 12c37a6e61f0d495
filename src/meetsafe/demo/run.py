"""What `meetsafe demo` does, told line by line."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from meetsafe.api import attack, fit
from meetsafe.demo import IMAGES, model
from meetsafe.demo.picture import save_picture

FITTED, ATTACKED, PICTURED = 3000, 300, 8
ALARM_RATE = 0.05
ATTACKS = {"FGSM": ("fgsm", "16/255"), "PGD": ("pgd", "8/255"), "DDN": ("ddn", None)}


def _share(hits: Tensor) -> str:
    return f"{int(hits.sum())} of {len(hits)} ({hits.double().mean():.1%})"


def run(folder: Path) -> Iterator[str]:
    with np.load(IMAGES) as data:
        images, labels = torch.tensor(data["images"])[:, None] / 255, torch.tensor(data["labels"])
    classifier = model()
    yield f"1. Fitting a guard on {FITTED:,} clean Fashion-MNIST images (Zalando SE, MIT licence)."
    guard = fit(classifier, images[:FITTED], ALARM_RATE, verbose=False)
    guard.save(folder / "guard.safetensors")
    yield from (f"   {line}" for line in guard.summary().splitlines()[:2])

    images, labels = images[FITTED:], labels[FITTED:]
    yield f"2. Scanning {len(images):,} other clean images."
    verdict = guard(images)
    right = verdict.label == labels
    yield f"   Classified correctly: {_share(right)}. False alarms: {_share(verdict.flagged)}."

    images, labels = images[right][:ATTACKED], labels[right][:ATTACKED]
    yield f"3. Attacking {len(images)} of them, as someone who does not know of the guard."
    pictured = {"Clean": images[:PICTURED]}
    for title, (method, eps) in ATTACKS.items():
        result = attack(classifier, images, labels, method, eps=eps)
        caught = guard(result.images[result.success]).flagged
        name = f"{title}, {result.budget}:"
        yield f"   {name:<25} fooled the model on {_share(result.success)}; caught {_share(caught)}"
        pictured[title] = result.images[:PICTURED]
    save_picture(guard, pictured, folder / "verdicts.png")
    yield f"See the images and their verdicts in {folder / 'verdicts.png'}"
