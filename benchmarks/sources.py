"""False alarms at a 5% rate after ordinary changes of source, without recalibration and with it."""

import copy
import io
from dataclasses import replace

import torch
from detection import false_alarms
from PIL import Image
from settings import parser, print_header, print_row, setting
from torch import Tensor

import meetsafe
from meetsafe.data.geometry import to_picture, to_pixels
from meetsafe.data.hashes import image_hashes
from meetsafe.data.sources import single_source
from meetsafe.guard.core import judge_of
from meetsafe.ops.conformal import p_values

RATE = 0.05


def compressed(images: Tensor, quality: int) -> Tensor:
    changed = []
    for image in images:
        to_picture(image).save(file := io.BytesIO(), "JPEG", quality=quality)
        changed.append(to_pixels(Image.open(file)))
    return torch.stack(changed)


def mean_over_splits(before: Tensor, after: Tensor, held_out: int) -> float:
    """The rate without recalibration, averaged over which of the images are held out."""
    generator, rates = torch.Generator().manual_seed(0), []
    for _ in range(1000):
        order = torch.randperm(len(before), generator=generator)
        calibration = before[order[:held_out]].sort().values
        rates.append((p_values(after[order[held_out:]], calibration) <= RATE).double().mean())
    return float(torch.stack(rates).mean())


if __name__ == "__main__":
    command = parser(__doc__)
    command.add_argument("--only", default="", help="the changes whose names hold this")
    arguments = command.parse_args()
    chosen = setting(arguments)
    guard = meetsafe.fit(chosen.classifier.model, chosen.fitting, RATE, verbose=False)
    # At the model's input, where no resizing softens them.
    clean = torch.cat([chosen.fitting, chosen.images])
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(1))
    sources = {
        "None": clean,
        "JPEG quality 60": compressed(clean, 60),
        "JPEG quality 95": compressed(clean, 95),
        "Noise of 1/255": (255 * clean + noise).round().clamp(0, 255).byte(),
    }
    files = chosen.classifier.images(single_source(arguments.images, None))
    if not arguments.shuffle and files.source.pixels(0).shape != files.geometry.shape:
        for resample in (Image.Resampling.BILINEAR, Image.Resampling.NEAREST):
            resized = replace(files, geometry=replace(files.geometry, resample=resample.value))
            sources[f"{resample.name.capitalize()} resizing"] = torch.cat(list(resized))
    print_header("Change", "As fitted (and sampling error)", "Recalibrated", "Mean over splits")
    unlearned = ~torch.isin(image_hashes(clean), judge_of(guard).scorer.calibration.learned)
    before = guard(clean[unlearned]).score
    for title, images in sources.items():
        if arguments.only not in title:
            continue
        after, moved = guard(images[unlearned]), copy.deepcopy(guard)
        moved.recalibrate(images[: arguments.fit])
        found = after.p_value[-len(chosen.images) :], moved(images[arguments.fit :]).p_value
        held_out = [len(judge_of(each).scorer.calibration.scores) for each in (guard, moved)]
        rates = (false_alarms(p, RATE, count) for p, count in zip(found, held_out, strict=True))
        print_row(title, *rates, f"{mean_over_splits(before, after.score, held_out[0]):.1%}")
