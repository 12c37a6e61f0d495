"""Image files and PIL images as pixels.

EXIF rotation is applied. Alpha is dropped, as torchvision's and timm's loaders drop it, so that the
guard judges what their models would see.
"""

import io
import math
from pathlib import Path

from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from meetsafe.data.deep_files import deep_pixels
from meetsafe.data.depth import DeepImage
from meetsafe.data.geometry import MAX_PIXELS, check_pixel_count, to_pixels
from meetsafe.support.feedback import first_line

# Pillow reads more, but some of the rest (EPS) hand the file to another program.
FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000")
GREY_MODES = {"1", "L", "LA", "La"}


def _pixels(picture: Image.Image) -> Tensor | DeepImage:
    """Return a picture as (C, H, W), with one channel or three."""
    check_pixel_count(*picture.size)
    # A phone's JPEG (MPO) carries previews and depth maps as extra frames; nothing shows them.
    if getattr(picture, "is_animated", False) and picture.format != "MPO":
        raise ValueError("it has several frames, and only one would be checked; save each apart")
    if (deep := deep_pixels(picture)) is not None:
        return deep
    picture = ImageOps.exif_transpose(picture)
    if picture.mode in {"P", "La"}:
        picture = picture.convert("RGBA" if picture.mode == "P" else "LA")
    mode = "L" if picture.mode in GREY_MODES else "RGB"
    return to_pixels(picture if picture.mode == mode else picture.convert(mode))


def _opened(file: Path | bytes) -> Image.Image:
    return Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=FORMATS)


def claimed_pixels(file: bytes) -> float:
    """Return the number of pixels that the header states, or 0 if it cannot be read."""
    try:
        with _opened(file) as picture:
            return math.prod(picture.size)
    except Image.DecompressionBombError:
        return math.inf
    except Exception:  # Decoding will fail too, and say why.
        return 0


def decoded(image: Path | bytes | Image.Image) -> Tensor | DeepImage:
    """Decode a file or a PIL image. Raise ValueError if it cannot be read, whatever the cause."""
    try:
        if isinstance(image, Image.Image):
            return _pixels(image)
        with _opened(image) as picture:
            return _pixels(picture)
    except UnidentifiedImageError:
        if image == b"" or (isinstance(image, Path) and image.stat().st_size == 0):
            raise ValueError("the file is empty") from None
        raise ValueError(f"not a readable image; the formats are {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise ValueError(f"past the limit of {MAX_PIXELS:,} pixels; shrink it first") from None
    except ValueError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file.
        reason = getattr(error, "strerror", None) or first_line(error)
        raise ValueError(f"cannot be read: {reason}") from error


def looks_like_image(path: Path) -> bool:
    """Whether the file starts as an image does, whatever its name."""
    try:
        _opened(path).close()
    except UnidentifiedImageError:
        return False
    except Exception:  # It may be one, so the scan should list it with its error.
        return True
    return True
