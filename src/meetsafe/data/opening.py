"""Opening an image file, and what its header tells before any pixel is decoded."""

import io
import math
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import IO, Any

from PIL import Image, ImageSequence, JpegImagePlugin, UnidentifiedImageError

from meetsafe.support.feedback import needing_extra

# Pillow reads more, but some of the rest (EPS) hand the file to another program.
FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000")
JPEG_START = b"\xff\xd8\xff"
HEIC_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs"}
HEAD_BYTES = 256
MAX_FRAMES = 256
# Baseline, extended and progressive JPEGs state their size under these markers.
FRAME_MARKERS, MOST_SEGMENTS = {0xC0, 0xC1, 0xC2}, 1000
_LIMIT_LOCK = threading.Lock()


def binary_stream(file: Path | bytes) -> IO[bytes]:
    return io.BytesIO(file) if isinstance(file, bytes) else file.open("rb")


@contextmanager
def opened(file: Path | bytes) -> Iterator[Image.Image]:
    """Open a file by its content, whatever its name."""
    with binary_stream(file) as stream:
        head = stream.read(HEAD_BYTES)
        stream.seek(0)
        if head.startswith(JPEG_START):
            yield _jpeg(stream)
        elif (brands := _brands(head)) & HEIC_BRANDS and not brands & {b"avif", b"avis"}:
            yield _heic(stream, brands)
        else:
            yield Image.open(stream, formats=FORMATS)


def _jpeg(stream: IO[bytes]) -> Image.Image:
    """Open a JPEG without Pillow's limit on pixels, which is below that of a phone's camera."""
    with _LIMIT_LOCK:
        limit = Image.MAX_IMAGE_PIXELS or math.inf
    # Other threads lose the limit too while it is lifted, so that is done only for large files.
    is_large = _stated_pixels(stream) > limit
    stream.seek(0)
    try:
        with _without_pixel_limit() if is_large else nullcontext():
            return JpegImagePlugin.jpeg_factory(stream)
    except (SyntaxError, IndexError, TypeError, struct.error) as error:
        raise UnidentifiedImageError from error


def _stated_pixels(jpeg: IO[bytes]) -> int:
    """Return the pixels that a JPEG's frame header states, or 0 if it is not found early."""
    jpeg.seek(2)
    for _ in range(MOST_SEGMENTS):
        start, marker, length, _, height, width = struct.unpack(">BBHBHH", jpeg.read(9).ljust(9))
        if start != 0xFF:
            break
        if marker in FRAME_MARKERS:
            return int(height * width)
        jpeg.seek(length - 7, io.SEEK_CUR)
    return 0


@contextmanager
def _without_pixel_limit() -> Iterator[None]:
    """Lift the limit, which all threads share. Use this only to read one header."""
    with _LIMIT_LOCK:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _brands(head: bytes) -> set[bytes]:
    """Return the brands in the first box of an ISO media file, such as HEIC or AVIF."""
    box = head[: int.from_bytes(head[:4])] if head[4:8] == b"ftyp" else b""
    return {box[start : start + 4] for start in range(8, len(box), 4)}


def _heic(stream: IO[bytes], brands: set[bytes]) -> Image.Image:
    if b"msf1" in brands:
        raise ValueError("the frames of a HEIC video cannot be read; save it as WebP")
    # A plug-in that the user has registered is left in place.
    if "HEIF" not in Image.OPEN:
        with needing_extra("heic"):
            from pi_heif import register_heif_opener

        register_heif_opener()
    return Image.open(stream, formats=["HEIF"])


def is_animated(picture: Image.Image) -> bool:
    # A phone's JPEG (MPO) carries previews and depth maps as extra frames; nothing shows them.
    return getattr(picture, "is_animated", False) and picture.format != "MPO"


def frame_count(picture: Any) -> int:
    """Return the number of frames without decoding them. Counting stops once past the limit."""
    if not is_animated(picture):
        return 1
    if picture.format not in {"GIF", "TIFF"}:
        return int(picture.n_frames)
    # These do not state their count, and `n_frames` would walk through millions of frames.
    start, last = picture.tell(), picture.tell()
    try:
        while last < MAX_FRAMES:
            if picture.format == "GIF":
                picture._seek(last + 1, update_image=False)  # `seek` would decode the frame.
            else:
                picture.seek(last + 1)
            last += 1
    except EOFError:
        pass
    picture.seek(0)  # A GIF's frames are composed from the first one on.
    picture.seek(start)
    return int(last + 1)


def claimed_size(file: Path | bytes) -> tuple[float, int]:
    """Return the pixels of the largest frame and the number of frames; (0, 1) if unreadable."""
    try:
        with opened(file) as picture:
            count = frame_count(picture)  # This also grows a GIF to hold all its frames.
            if count > 1 and picture.format in {"TIFF", "HEIF"}:
                pages = islice(ImageSequence.Iterator(picture), MAX_FRAMES)
                return max(math.prod(page.size) for page in pages), count
            return math.prod(picture.size), count
    except Image.DecompressionBombError:
        return math.inf, 1
    except Exception:  # Decoding will fail too, and say why.
        return 0, 1


def looks_like_image(file: Path | bytes, *, if_damaged: bool = True) -> bool:
    """Whether the file starts as an image does, whatever its name."""
    try:
        with opened(file):
            return True
    except UnidentifiedImageError:
        return False
    except Exception:  # It may be one, so the scan should list it with its error.
        return if_damaged
