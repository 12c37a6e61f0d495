import io
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from helpers import picture, smooth_images
from PIL import Image

from meetsafe.data import decode
from meetsafe.data.decode import decoded, decoded_frames
from meetsafe.data.geometry import Geometry, to_pixels
from meetsafe.data.opening import claimed_size, opened

# turned.heic is 96x64, red on the left and blue on the right, with a thumbnail and orientation 6.
# burst.heic holds a red image and then a green one, which is the primary one.
HEIC = Path(__file__).parents[1] / "fixtures" / "heic"
RED, GREEN, BLUE = (200, 30, 30), (30, 200, 30), (30, 30, 200)


def saved(first, form, *others, **options):
    first.save(file := io.BytesIO(), form, append_images=others, **options)
    return file.getvalue()


def has_colour(pixels, colour):
    return (pixels.float().mean((1, 2)) - torch.tensor(colour)).abs().max() < 6


def test_a_heic_with_a_thumbnail_is_one_upright_photo():
    pixels = decoded(HEIC / "turned.heic")
    assert pixels.shape == (3, 96, 64)
    assert has_colour(pixels[:, :40], RED) and has_colour(pixels[:, 56:], BLUE)


def test_every_image_of_a_heic_burst_is_a_frame():
    first, second = decoded_frames(HEIC / "burst.heic")
    assert has_colour(first, RED) and has_colour(second, GREEN)


def test_a_heic_video_does_not_pass_on_its_cover():
    content = (HEIC / "turned.heic").read_bytes().replace(b"mif1", b"msf1", 1)
    with pytest.raises(ValueError, match="HEIC video"):
        decoded(content)


def test_heic_names_its_extra(monkeypatch):
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(ValueError, match=r"\[heic\] extra"):
        decoded(HEIC / "turned.heic")


def test_a_phones_jpeg_with_a_preview_is_one_photo():
    content = saved(Image.new("RGB", (32, 32), RED), "MPO", Image.new("RGB", (8, 8), BLUE))
    assert Image.open(io.BytesIO(content)).n_frames == 2
    (only,) = decoded_frames(content)
    assert has_colour(only, RED) and torch.equal(decoded(content), only)


def test_each_page_of_a_16_bit_colour_tiff_has_its_own_samples():
    pages = np.random.default_rng(0).integers(65536, size=(3, 8, 8, 3), dtype=np.uint16)
    tifffile.imwrite(file := io.BytesIO(), pages, photometric="rgb")
    found = np.stack([page.samples for page in decoded_frames(file.getvalue())])
    assert np.array_equal(found, pages.transpose(0, 3, 1, 2))


@pytest.mark.parametrize("form", ["GIF", "TIFF", "PNG", "WEBP"])
def test_frames_are_counted_and_limited_before_any_is_decoded(form, monkeypatch):
    frames = [Image.new("L", (4, 2), 255 * (index % 2)) for index in range(300)]
    assert claimed_size(saved(frames[0], form, *frames[1:256])) == (8, 256)
    too_long, short = saved(frames[0], form, *frames[1:257]), saved(frames[0], form, *frames[1:3])
    monkeypatch.setattr(decode, "MAX_ANIMATION_PIXELS", 23)
    with pytest.raises(ValueError, match="limit of 23 pixels in all"):
        list(decoded_frames(short))
    with pytest.raises(ValueError, match="limit of 256 frames"):
        next(decoded_frames(too_long))


def test_a_large_jpeg_is_decoded_at_a_quarter_of_its_size(monkeypatch):
    photo = picture(smooth_images(1, size=(480, 640))[0])
    exif = Image.Exif()
    exif[0x0112] = 6
    content = saved(photo, "JPEG", exif=exif, quality=95)
    monkeypatch.setattr(decode, "MAX_PIXELS", 100_000)
    expected = to_pixels(photo.reduce(4)).rot90(-1, (1, 2))
    held = Image.open(io.BytesIO(content))
    for form in (content, held):
        assert (decoded(form).float() - expected).abs().mean() < 2
    assert held.size == (640, 480)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [10_400, 14_400])
def test_a_phones_jpeg_opens_past_pillows_limit_and_leaves_that_in_place(side):
    content, limit = saved(Image.new("RGB", (17, 17)), "JPEG"), Image.MAX_IMAGE_PIXELS
    content = content.replace(b"\x08\0\x11\0\x11", struct.pack(">BHH", 8, side, side), 1)
    with opened(content) as photo:
        assert photo.size == (side, side)
    assert limit == Image.MAX_IMAGE_PIXELS < side * side


@pytest.mark.filterwarnings("error")
def test_a_jpeg_opens_after_the_program_has_lowered_pillows_limit(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with opened(saved(Image.new("RGB", (17, 17)), "JPEG")) as photo:
        assert photo.size == (17, 17)


@pytest.mark.parametrize(
    ("side", "progressive", "limit"), [(15_000, False, "210,000,000"), (9000, True, "80,000,000")]
)
def test_a_jpeg_bomb_is_refused_from_its_header(side, progressive, limit):
    content = saved(Image.new("RGB", (17, 17)), "JPEG", progressive=progressive)
    content = content.replace(b"\x08\0\x11\0\x11", struct.pack(">BHH", 8, side, side), 1)
    with pytest.raises(ValueError, match=f"{side}x{side} is past the limit of {limit} pixels"):
        decoded(content)


@pytest.mark.parametrize("resize", [None, 40, (32, 32), 20])
@pytest.mark.parametrize("size", [(320, 320), (200, 1000), (900, 300)])
def test_the_share_seen_is_the_share_of_pixels_that_reach_the_model(size, resize):
    geometry = Geometry(1, 32, 32, resize, Image.Resampling.NEAREST.value, depth=32)
    extents = []
    for ramp in torch.meshgrid(*(torch.linspace(0.001, 1, side) for side in size), indexing="ij"):
        kept = geometry.conform(ramp[None])
        extents.append(float(kept.max() - kept[kept > 0].min()))
    assert geometry.share_seen(*size) == pytest.approx(extents[0] * extents[1], rel=0.12)
