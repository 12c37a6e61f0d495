"""Reading image files with more than 8 bits for each sample, without losing any bits."""

import sys
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, PLANAR_CONFIGURATION
from torch import Tensor

from meetsafe.data.depth import TOP, DeepImage

# Pillow keeps the high byte of 16-bit colour. Decoding in the other byte order gives the low one.
OTHER_ORDER = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}
CODESTREAM_START, PRECISION_OFFSET = b"\xff\x4f\xff\x51", 42


def deep_pixels(picture: Any) -> Tensor | DeepImage | None:
    """Return the picture's samples if they have more than 8 bits, or else None.

    A picture that is not loaded yet stays so, because loading discards what is needed here.
    """
    tags = getattr(picture, "tag_v2", {})
    inverted = tags.get(PHOTOMETRIC_INTERPRETATION) == 0
    if picture.mode == "F":
        floats = torch.from_numpy(_array(picture).copy())
        return 1 - floats if inverted else floats
    white = _declared_white(picture)
    if picture.mode.startswith("I"):
        samples = _array(_reopened(picture) if white and picture.format != "TIFF" else picture)
        if samples.min() < 0 or samples.max() > TOP:
            raise ValueError(
                f"its samples range from {samples.min()} to {samples.max()}; scale them to lie "
                f"from 0 to {TOP}"
            )
        return DeepImage(samples.astype(np.uint16), white, inverted)
    if white is None and _has_16_bit_colour(picture):
        return DeepImage(_colour_samples(picture))
    return None


def _declared_white(picture: Any) -> int | None:
    """Return Pillow's value for white, if the file declares a depth other than 16 bits."""
    if picture.format == "TIFF":
        return 4095 if picture.tag_v2.get(BITSPERSAMPLE) == (12,) else None
    if not getattr(picture, "tile", None):
        return None
    if picture.format == "PPM":
        # Pillow stretches the samples to its own range.
        return TOP if _arguments(picture)[1:] not in {(), (TOP,)} else None
    if picture.format == "JPEG2000":
        picture.fp.seek(0)
        content = picture.fp.read()
        bits = (content[content.index(CODESTREAM_START) + PRECISION_OFFSET] & 0x7F) + 1
        # Pillow shifts the samples up to 16 bits.
        return (2**bits - 1) << (16 - bits) if bits < 16 else None
    return None


def _has_16_bit_colour(picture: Any) -> bool:
    if not getattr(picture, "tile", None):
        return False
    if picture.format == "TIFF":
        return 16 in picture.tag_v2.get(BITSPERSAMPLE, ())
    if picture.format == "PPM":
        return _arguments(picture)[1:] == (TOP,)
    if picture.format == "PNG":
        return str(_arguments(picture)[0]).endswith(";16B")
    return bool(picture.format == "JPEG2000")


def _colour_samples(picture: Any) -> NDArray[np.uint16]:
    decoder = picture.tile[0].codec_name
    layout = "RGB;16B" if decoder == "ppm" else _arguments(picture)[0]
    bands, _, order = layout.partition(";")
    if getattr(picture, "tag_v2", {}).get(PLANAR_CONFIGURATION) == 2:
        raise ValueError("16-bit colour in separate planes cannot be read; save it interleaved")
    if picture.format == "PNG" and picture.is_animated:
        raise ValueError("an animation in 16-bit colour cannot be read; save it with 8 bits")
    if layout == "LA;16B":
        high, low = _decoded_as(picture, "RGBA")[:2, None].repeat(3, 1)
    elif bands in {"RGB", "RGBA", "RGBX"} and order:
        high, low = (_decoded_as(picture, f"{bands};{o}")[:3] for o in (order, OTHER_ORDER[order]))
    else:
        # Pillow cannot give the low bytes here, so the high bytes alone must hold the picture.
        high = low = _array(_reopened(picture).convert("RGB"))
        if np.quantile(_array(_reopened(picture))[:3], 0.99) < 64:
            raise ValueError(
                "its depth is ambiguous: only 8 of its 16 bits can be read, and they are nearly "
                "zero; save it as PNG"
            )
    samples: NDArray[np.uint16] = high.astype(np.uint16) << 8 | low
    return samples


def _arguments(picture: Any) -> tuple[Any, ...]:
    """Return what Pillow will give its decoder, starting with the layout of the bytes."""
    arguments = picture.tile[0].args
    return arguments if isinstance(arguments, tuple) else (arguments,)


def _reopened(picture: Any) -> Any:
    again = Image.open(picture.fp, formats=[picture.format])
    again.seek(picture.tell())
    return again


def _decoded_as(picture: Any, layout: str) -> NDArray[Any]:
    again = _reopened(picture)
    if again.format == "TIFF":
        again.tile = [tile._replace(args=(layout, *tile.args[1:])) for tile in again.tile]
    else:
        decoder = "raw" if again.format == "PPM" else again.tile[0].codec_name
        again.tile = [again.tile[0]._replace(codec_name=decoder, args=layout)]
    return _array(again)


def _array(picture: Image.Image) -> NDArray[Any]:
    return np.atleast_3d(np.asarray(ImageOps.exif_transpose(picture))).transpose(2, 0, 1)
