"""The share of the field attacks that a guard catches, at its own alarm rate and at 1%.

Each row attacks correctly classified images until it has enough successes or has tried enough.
Its successful images are cached, and a later run carries on from where the cache ends.
FIT_IMAGES and EVAL_IMAGES are .npz files of uint8 `images` at the model's size, and `labels`.
"""

import argparse
import ast
import gzip
import io
import math
import pickle
import re
import time
from collections import OrderedDict
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from settings import print_header, print_row

import meetsafe
from meetsafe.api.attacking import campaign
from meetsafe.attacks.base import Attack
from meetsafe.attacks.channels import through
from meetsafe.attacks.field.common import Prepared
from meetsafe.attacks.field.patch import placed_at_random
from meetsafe.models.classifier import wrap
from meetsafe.models.names import resolve_model
from meetsafe.ops.squeezers import to_bytes
from meetsafe.support.storage import write_atomically

LOW_RATE = 0.01
TEXTBOOK, GRADIENT, OTHER = "textbook", "gradient", "other"


@dataclass(frozen=True)
class Row:
    """`levels` is an l-infinity budget in grey levels. `attack` stands in for the method's own."""

    kind: str
    method: str
    levels: int | None = None
    options: dict = field(default_factory=dict)
    channel: str | None = None
    attack: Attack | None = None


def rows_for(side: int, source: str | None, patches: Path | None) -> dict[str, Row]:
    pgd = Row(GRADIENT, "pgd", 4, {"steps": 20})
    rows = {
        "augmented-2": Row(GRADIENT, "augmented", 2),
        "coarse-8": Row(GRADIENT, "coarse", 8),
        "smooth-8": Row(GRADIENT, "smooth", 8),
        "diverse-2": Row(GRADIENT, "diverse", 2),
        "augmented-4": Row(GRADIENT, "augmented", 4),
        "coarse-16": Row(GRADIENT, "coarse", 16),
        "pgd-4-jpeg": replace(pgd, channel="jpeg:75"),
        "pgd-4-resized": replace(pgd, channel="resize:1"),
        "pgd-4-other-size": replace(pgd, channel=f"size:{round(side * 4 / 3)}"),
        "augmented-4-jpeg": Row(GRADIENT, "augmented", 4, channel="jpeg:75"),
        "transfer-8": Row(GRADIENT, "transfer", 8, {"source": source}),
        "universal-10": Row(GRADIENT, "universal", 10),
        "pgd-4": replace(pgd, kind=TEXTBOOK),
        "pgd-1": replace(pgd, kind=TEXTBOOK, levels=1),
        "fgsm-4": Row(TEXTBOOK, "fgsm", 4),
        "ddn": Row(TEXTBOOK, "ddn"),
        "patch-2": Row(OTHER, "patch", options={"area": 0.02, "steps": 20}),
        "patch-5": Row(OTHER, "patch", options={"area": 0.05, "steps": 20}),
        "universal-patch-5": Row(OTHER, "universal-patch"),
        "sparse": Row(OTHER, "sparse", options={"pixels": round(100 * side / 224)}),
        "spatial": Row(OTHER, "spatial"),
        "colour": Row(OTHER, "colour"),
        "corruption": Row(OTHER, "corruption"),
    }
    if source is None:
        del rows["transfer-8"]
    if patches is not None:
        rows["published-patch"] = Row(OTHER, "patch", attack=published_patches(patches))
    return rows


class TensorsOnly(pickle.Unpickler):
    """Opens a pickle of tensors and plain values, and runs none of the code that it may name."""

    def find_class(self, module, name):
        allowed = {
            "collections.OrderedDict": OrderedDict,
            "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
            "torch.storage._load_from_bytes": lambda data: torch.load(
                io.BytesIO(data), "cpu", weights_only=True
            ),
        }
        if f"{module}.{name}" not in allowed:
            raise pickle.UnpicklingError(f"refusing to load {module}.{name}")
        return allowed[f"{module}.{name}"]


def published_patches(path: Path) -> Attack:
    """Gives each image one of ImageNet-Patch's stickers, at a random place and angle."""
    with gzip.open(path) as file:
        canvases, _, about = TensorsOnly(file).load()
    start, side = (canvases.shape[3] - about["patch_size"]) // 2, about["patch_size"]
    patches = canvases.detach()[:, None, :, start : start + side, start : start + side]

    def apply(task):
        chosen = patches[torch.randint(len(patches), (len(task),), generator=task.generator)]
        return torch.cat(
            [
                placed_at_random(task[row : row + 1], patch.to(task.clean), 22.5, 0)
                for row, patch in enumerate(chosen)
            ]
        )

    return Prepared(apply)


def read(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
    with np.load(path) as stored:
        images, labels = torch.from_numpy(stored["images"]), torch.from_numpy(stored["labels"])
    return images.permute(0, 3, 1, 2) if images.shape[3] == 3 else images, labels.long()


def attacked(model, images, labels, correct, row: Row, path: Path, limits) -> dict:
    """The row's cache, extended until a limit is met. Its `rows` are places in `images`."""
    found = {"images": images[:0].numpy(), "rows": correct[:0].numpy(), "tried": 0}
    if path.exists():
        found = dict(np.load(path))
    tried = int(found["tried"])
    if len(found["rows"]) >= limits.successes or tried >= len(correct):
        return found
    eps, left = row.levels and row.levels / 255, correct[tried:]
    plan = campaign(model, images[left], labels[left], row.method, eps=eps, **row.options)
    attack = row.attack or plan.attack
    plan = replace(plan, attack=through(attack, row.channel) if row.channel else attack, seed=tried)
    deadline = None
    for batch, result in plan.batches():
        # The clock starts late, so that learning a universal attack does not use it up.
        deadline = deadline or time.process_time() + limits.seconds
        won = result.success.cpu()
        found["images"] = np.concatenate([found["images"], to_bytes(result.images).cpu()[won]])
        found["rows"] = np.concatenate([found["rows"], left[batch.rows][won]])
        tried += len(won)
        if len(found["rows"]) >= limits.successes or time.process_time() > deadline:
            break
    found |= {"labels": labels.numpy()[found["rows"]], "tried": tried}
    np.savez(data := io.BytesIO(), **found)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, data.getvalue())
    return found


def option(text: str) -> tuple[str, object]:
    name, _, value = text.partition("=")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def caught(guard, images, rates) -> list[str]:
    if len(images) == 0:
        return ["" for _ in rates]
    p_values = guard(torch.as_tensor(images)).p_value
    return [f"{(p_values <= rate).double().mean():.0%}" for rate in rates]


def main(arguments) -> None:
    model = resolve_model(arguments.model, arguments.weights)
    images, labels = read(arguments.eval_images)
    # Twice the tries leaves room for the images that the model gets wrong.
    classifier, source = wrap(model, images[: 2 * arguments.tries])
    predicted = classifier.predict(classifier.images(source))
    correct = (predicted == labels[: len(predicted)]).nonzero()[: arguments.tries, 0]
    folder = arguments.cache / re.sub(r"[^\w.-]", "-", arguments.model.rpartition(":")[2])
    rows, sets = rows_for(min(images.shape[2:]), arguments.source, arguments.patches), {}
    for name in arguments.rows or rows:
        path = folder / f"{name}.npz"
        if arguments.cached_only:
            sets |= {name: dict(np.load(path))} if path.exists() else {}
            continue
        sets[name] = found = attacked(model, images, labels, correct, rows[name], path, arguments)
        print(f"{folder.name}, {name}: {len(found['rows'])} of {found['tried']}", flush=True)
    if arguments.attack_only:
        return
    rates = arguments.rate, LOW_RATE
    guard = meetsafe.fit(model, read(arguments.fit_images)[0], rates[0], **dict(arguments.set))
    if arguments.save:
        guard.save(arguments.save)
    print_header("Attack", "Kind", "Successes", *(f"Caught at {rate:.0%}" for rate in rates))
    print_row(
        f"None ({len(predicted)} images)", "", "", *caught(guard, images[: len(predicted)], rates)
    )
    for name, found in sets.items():
        successes = f"{len(found['rows'])} of {found['tried']}"
        print_row(name, rows[name].kind, successes, *caught(guard, found["images"], rates))


if __name__ == "__main__":
    command = argparse.ArgumentParser(description=__doc__)
    command.add_argument("model")
    command.add_argument("fit_images", type=Path)
    command.add_argument("eval_images", type=Path)
    command.add_argument("--weights", type=Path)
    command.add_argument("--source", help="another model, on which to make the transferred attack")
    command.add_argument("--patches", type=Path, help="imagenet_patch.gz of pralab/ImageNet-Patch")
    command.add_argument("--rows", nargs="+", help="only these rows")
    command.add_argument("--successes", type=int, default=100)
    command.add_argument("--tries", type=int, default=500)
    command.add_argument("--seconds", type=float, default=math.inf, help="CPU time for each row")
    command.add_argument("--cache", type=Path, default=Path(".benchmark-cache"))
    command.add_argument("--save", type=Path, help="keep the guard in this file")
    command.add_argument("--rate", type=float, default=0.05, help="the first alarm rate")
    command.add_argument("--attack-only", action="store_true", help="fill the cache, and stop")
    command.add_argument("--cached-only", action="store_true", help="attack no further images")
    command.add_argument(
        "--set", type=option, action="append", default=[], help="NAME=VALUE, an option for fit"
    )
    main(command.parse_args())
