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
from meetsafe.data.sources import single_source

RATE = 0.05


def compressed(images: Tensor, quality: int) -> Tensor:
    changed = []
    for image in images:
        to_picture(image).save(file := io.BytesIO(), "JPEG", quality=quality)
        changed.append(to_pixels(Image.open(file)))
    return torch.stack(changed)


if __name__ == "__main__":
    arguments = parser(__doc__).parse_args()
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
    print_header("Change", "As fitted (and sampling error)", "Recalibrated")
    for title, images in sources.items():
        guards = [guard]
        if images is not clean:
            guards.append(copy.deepcopy(guard).recalibrate(images[: arguments.fit]))
        p_values = [(each(images[arguments.fit :]).p_value, each.calibration) for each in guards]
        print_row(title, *(false_alarms(p, RATE, len(held.scores)) for p, held in p_values))
