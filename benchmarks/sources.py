"""False alarms of a saved guard on clean photos that come from another source than its own."""

import argparse
import io
import random
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image
from settings import print_header, print_row

import meetsafe
from meetsafe.data.geometry import to_picture, to_pixels
from meetsafe.data.hashes import image_hashes
from meetsafe.guard.core import judge_of
from meetsafe.ops.rates import describe, rate

Change = Callable[[Image.Image], Image.Image]


def as_jpeg(picture: Image.Image, quality: int) -> Image.Image:
    picture.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file).convert("RGB")


def with_noise(picture: Image.Image) -> Image.Image:
    noise = np.random.default_rng(0).standard_normal((picture.height, picture.width, 3))
    return Image.fromarray((np.array(picture) + noise).round().clip(0, 255).astype(np.uint8))


def changes(at_input: Change) -> dict[str, Change]:
    """JPEG and noise are applied at the model's input, where no resizing softens them."""
    return {
        "None": lambda picture: picture,
        "JPEG quality 60": lambda picture: as_jpeg(at_input(picture), 60),
        "Noise of 1/255": lambda picture: with_noise(at_input(picture)),
        "Halved": lambda picture: picture.reduce(2),
        "Resized by nearest neighbour": lambda picture: picture.resize(
            (picture.width * 4 // 5, picture.height * 4 // 5), Image.Resampling.NEAREST
        ),
        "Dithered to the web palette": lambda picture: picture.convert("P"),
        "Dithered to its own palette": lambda picture: picture.quantize(palette=picture.quantize()),
    }


def pictures(folder: Path, count: int, is_new: Callable[[Image.Image], bool]) -> list[Image.Image]:
    files = sorted(f for f in folder.rglob("*") if f.suffix.lower() in {".jpg", ".jpeg", ".png"})
    random.Random(0).shuffle(files)
    return list(islice(filter(is_new, (Image.open(file).convert("RGB") for file in files)), count))


if __name__ == "__main__":
    command = argparse.ArgumentParser(description=__doc__)
    command.add_argument("guard")
    command.add_argument("photos", type=Path, help="those that the guard has seen are left out")
    command.add_argument("other", type=Path, help="photos from another collection")
    command.add_argument("--model")
    command.add_argument("--count", type=int, default=300)
    arguments = command.parse_args()
    guard = meetsafe.load(arguments.guard, arguments.model)
    scorer = judge_of(guard).scorer
    geometry, seen = scorer.classifier.geometry, scorer.calibration

    def at_input(picture: Image.Image) -> Image.Image:
        return to_picture(geometry.conform(to_pixels(picture)))

    def is_new(picture: Image.Image) -> bool:
        (digest,) = image_hashes(geometry.conform(to_pixels(picture))[None])
        return digest not in seen.learned and digest not in seen.held_out

    print_header("Change", f"False alarms at a rate of {guard.alarm_rate:.0%}")
    own = pictures(arguments.photos, arguments.count, is_new)
    for title, change in changes(at_input).items():
        print_row(title, describe(rate(guard(list(map(change, own))).flagged)))
    other = pictures(arguments.other, arguments.count, is_new)
    print_row("Another collection", describe(rate(guard(other).flagged)))
