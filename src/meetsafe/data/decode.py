"""Image files and PIL images as pixels.

EXIF rotation is applied. Alpha is dropped, as torchvision's and timm's loaders drop it, so that the
guard judges what their models would see.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from meetsafe.data.deep_files import deep_pixels
from meetsafe.data.depth import DeepImage
from meetsafe.data.geometry import MAX_PIXELS, check_pixel_count, to_pixels
from meetsafe.data.opening import FORMATS, MAX_FRAMES, frame_count, is_animated, opened
from meetsafe.support.feedback import first_line

Encoded = Path | bytes | Image.Image

GREY_MODES = {"1", "L", "LA", "La"}
# The pixels in all the frames of one file together.
MAX_ANIMATION_PIXELS = 400_000_000
# A JPEG with more than MAX_PIXELS is decoded with each side divided by JPEG_REDUCTION.
MAX_JPEG_PIXELS, JPEG_REDUCTION = 210_000_000, 4
SEVERAL_FRAMES = "it has several frames, and only a scan or a guard checks them all; give one frame"


def decoded(image: Encoded) -> Tensor | DeepImage:
    """Decode a still image. Raise ValueError if it cannot be read, whatever the cause."""
    with _picture(image) as picture:
        if is_animated(picture):
            raise ValueError(SEVERAL_FRAMES)
        return _pixels(picture)


def decoded_frames(image: Encoded) -> Iterator[Tensor | DeepImage]:
    """Decode each frame as a viewer composes it. Raise ValueError past a limit, or as `decoded`."""
    with _picture(image) as picture:
        if (count := frame_count(picture)) > MAX_FRAMES:
            raise ValueError(f"past the limit of {MAX_FRAMES} frames; split or shorten it")
        start, total = picture.tell(), 0
        try:
            for frame in range(count):
                # Seeking decodes the frame before, so the size is checked before and after it.
                check_pixel_count(*picture.size)
                picture.seek(frame)
                # Only the pages of a TIFF or a HEIC can be smaller than the one before.
                ahead = 1 if picture.format in {"TIFF", "HEIF"} else count - frame
                if total + ahead * math.prod(picture.size) > MAX_ANIMATION_PIXELS:
                    raise ValueError(
                        f"its frames are past the limit of {MAX_ANIMATION_PIXELS:,} pixels in "
                        "all; shrink or split it"
                    )
                total += math.prod(picture.size)
                yield _pixels(picture)
        finally:
            if picture is image:
                picture.seek(start)


@contextmanager
def _picture(image: Encoded) -> Iterator[Image.Image]:
    """Open the image, and turn whatever goes wrong while it is open into a ValueError."""
    try:
        if isinstance(image, Image.Image):
            if not _is_large_jpeg(image):
                yield image
                return
            image = _content(image)  # Reducing it in place would change the user's picture.
        with opened(image) as picture:
            if _is_large_jpeg(picture):
                _reduce(picture)
            yield picture
    except UnidentifiedImageError:
        if image == b"" or (isinstance(image, Path) and image.stat().st_size == 0):
            raise ValueError("the file is empty") from None
        formats = ", ".join([*FORMATS, "HEIC"])
        raise ValueError(f"not a readable image; the formats are {formats}") from None
    except Image.DecompressionBombError:
        raise ValueError(f"past the limit of {MAX_PIXELS:,} pixels; shrink it first") from None
    except ValueError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file.
        reason = getattr(error, "strerror", None) or first_line(error)
        raise ValueError(f"cannot be read: {reason}") from error


def _is_large_jpeg(picture: Any) -> bool:
    """Whether this is a JPEG that is too large to decode whole, and is not decoded yet."""
    is_jpeg = picture.format in {"JPEG", "MPO"}
    return is_jpeg and math.prod(picture.size) > MAX_PIXELS and bool(picture.tile and picture.fp)


def _content(picture: Any) -> bytes:
    picture.fp.seek(0)
    return bytes(picture.fp.read())


def _reduce(jpeg: Any) -> None:
    """Make a JPEG that was just opened decode at a smaller size, which takes little memory."""
    # Pillow has read up to the end of the first scan's header. Unless that scan has every
    # channel and every frequency, libjpeg holds the whole picture at its full size.
    length = 8 + 2 * jpeg.layers
    jpeg.fp.seek(-length, 1)
    scan = jpeg.fp.read(length)
    is_baseline = scan.startswith(b"\xff\xda") and scan.endswith(b"\x00\x3f\x00")
    is_baseline = is_baseline and not jpeg.info.get("progressive")
    check_pixel_count(jpeg.width, jpeg.height, MAX_JPEG_PIXELS if is_baseline else MAX_PIXELS)
    jpeg.draft(None, tuple(side // JPEG_REDUCTION for side in jpeg.size))


def _pixels(picture: Image.Image) -> Tensor | DeepImage:
    """Return a picture's current frame as (C, H, W), with one channel or three."""
    check_pixel_count(*picture.size)
    if (deep := deep_pixels(picture)) is not None:
        return deep
    picture = ImageOps.exif_transpose(picture)
    if picture.mode in {"P", "La"}:
        picture = picture.convert("RGBA" if picture.mode == "P" else "LA")
    mode = "L" if picture.mode in GREY_MODES else "RGB"
    return to_pixels(picture if picture.mode == mode else picture.convert(mode))
