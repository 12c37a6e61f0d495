"""What `meetsafe demo` does, told line by line."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from meetsafe.api.attacking import attack
from meetsafe.api.auditing import audit
from meetsafe.api.guarding import fit
from meetsafe.cli.demo.picture import save_picture
from meetsafe.models.assets import CLASS_NAMES, SENTINEL, fashion_mnist, model
from meetsafe.models.model import Model
from meetsafe.support.storage import check_replaceable

FITTED, ATTACKED, PICTURED = 3000, 120, 8
PURSUED, PURSUIT_STEPS = 40, 40
ALARM_RATE = 0.05
ATTACKS = {"FGSM": ("fgsm", "16/255"), "PGD": ("pgd", "8/255"), "DDN": ("ddn", None)}
AUDITED_EPS = "16/255"


def _share(hits: Tensor) -> str:
    return f"{int(hits.sum())} of {len(hits)} ({hits.double().mean():.1%})"


def run(folder: Path) -> Iterator[str]:
    check_replaceable(folder / "report.html", "HTML report")
    check_replaceable(folder / "verdicts.png", "demo picture")
    images, labels = fashion_mnist()
    classifier = Model(model(), class_names=CLASS_NAMES)
    yield f"1. Fitting a guard on {FITTED:,} clean Fashion-MNIST images (Zalando SE, MIT licence)."
    guard = fit(classifier, clean := images[:FITTED], ALARM_RATE, verbose=False)
    yield from (f"   {line}" for line in guard.summary().splitlines()[:2])

    images, labels = images[FITTED:], labels[FITTED:]
    yield f"2. Scanning {len(images):,} other clean images."
    verdict = guard(images)
    right = verdict.label == labels
    yield f"   Classified correctly: {_share(right)}. False alarms: {_share(verdict.flagged)}."

    victims = images[right][:ATTACKED], labels[right][:ATTACKED]
    yield f"3. Attacking {ATTACKED} of them, as someone who does not know of the guard."
    pictured, always_fooled = {"Clean": victims[0]}, torch.ones(ATTACKED, dtype=torch.bool)
    for title, (method, eps) in ATTACKS.items():
        result = attack(classifier, *victims, method, eps=eps)
        caught = guard(result.images[result.success]).flagged
        name = f"{title}, {result.budget}:"
        yield f"   {name:<25} fooled the model on {_share(result.success)}; caught {_share(caught)}"
        pictured[title], always_fooled = result.images, always_fooled & result.success
    folder.mkdir(parents=True, exist_ok=True)
    rows = {title: row[always_fooled][:PICTURED] for title, row in pictured.items()}
    save_picture(guard, rows, folder / "verdicts.png")

    yield f"4. Attacking {PURSUED} at l-infinity {AUDITED_EPS}, as someone who knows the guard."
    hardened = fit(classifier, clean, ALARM_RATE, sentinel=SENTINEL, verbose=False)
    few, few_labels = (part[:PURSUED] for part in victims)
    for title, each in {"This guard:": guard, "With a sentinel from `harden`:": hardened}.items():
        result = attack(
            each, few, few_labels, "adaptive", eps=AUDITED_EPS, steps=PURSUIT_STEPS, queries=0
        )
        yield f"   {title:<31} wrong and accepted on {_share(result.success)}"

    yield "5. Auditing the guard with the sentinel, with quick effort."
    report = audit(hardened, images, labels, eps=AUDITED_EPS, effort="quick")
    report.save(folder / "report.html")
    yield from (f"   {line}" for line in repr(report).splitlines())
    yield f"Open {folder / 'report.html'} and {folder / 'verdicts.png'}"
