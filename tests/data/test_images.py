import os
import struct
import zlib

import numpy as np
import pytest
import torch
from helpers import picture, smooth_images, write_folder
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchvision import transforms

from meetsafe import MeetSafeWarning
from meetsafe.data.decode import decoded
from meetsafe.data.folders import find_images
from meetsafe.data.geometry import Geometry
from meetsafe.data.hashes import image_hashes
from meetsafe.data.images import ImageSet
from meetsafe.data.sources import FileSource, single_source
from meetsafe.ops.squeezers import reduce_bits

IMAGES = smooth_images(7, size=(12, 10))
BYTES = (IMAGES * 255).round().byte()
LAST = BYTES.permute(0, 2, 3, 1).numpy()


def read(images, channels=3, size=(12, 10)):
    source = single_source(images, channels)
    return torch.cat(list(ImageSet.of(source, Geometry(channels, *size), 4)))


class Stream(IterableDataset):
    def __iter__(self):
        return ({"image": image, "label": 1} for image in IMAGES)


FORMS = {
    "uint8": lambda: BYTES,
    "float64": lambda: IMAGES.double().numpy(),
    "big-endian": lambda: IMAGES.numpy().astype(">f4"),
    "channels-last": lambda: LAST,
    "channels-last tensor": lambda: IMAGES.permute(0, 2, 3, 1),
    "reversed view": lambda: LAST[::-1, :, :, ::-1].copy()[::-1, :, :, ::-1],
    "alpha": lambda: np.concatenate([LAST, LAST[..., :1]], 3),
    "needs gradients": lambda: IMAGES.clone().requires_grad_(),
    "list of tensors": lambda: list(IMAGES),
    "list of batches": lambda: list(IMAGES.split(3)),
    "pictures": lambda: [picture(image) for image in IMAGES],
    "dataset": lambda: TensorDataset(IMAGES, torch.arange(7)),
    "loader": lambda: DataLoader(TensorDataset(IMAGES, torch.arange(7)), batch_size=3),
    "iterable dataset": Stream,
    "generator": lambda: (picture(image) for image in IMAGES),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pixels(form):
    assert torch.equal(read(FORMS[form]()), IMAGES)


def test_files_give_the_same_pixels_and_hashes(tmp_path):
    paths = write_folder(tmp_path / "folder", IMAGES)
    np.savez_compressed(tmp_path / "a.npz", images=LAST)
    np.save(tmp_path / "b.npy", LAST)
    for form in (paths, str(paths[0].parent), tmp_path / "a.npz", tmp_path / "b.npy"):
        assert torch.equal(read(form), IMAGES)
    assert len(image_hashes(read(paths)).unique()) == 7


def test_a_spooled_stream_keeps_floats_and_labels():
    floats = torch.rand(5, 3, 12, 10)
    loader = DataLoader(TensorDataset(floats, torch.arange(5)), batch_size=2)
    assert torch.equal(read(loader), floats)
    assert single_source(loader, 3).labels() == [0, 1, 2, 3, 4]


def test_arrays_without_a_batch_or_channel_axis():
    assert torch.equal(read(IMAGES[0]), IMAGES[:1])
    assert torch.equal(read(LAST[0]), IMAGES[:1])
    assert torch.equal(read(IMAGES[0, 0], channels=1), IMAGES[:1, :1])
    assert torch.equal(read(IMAGES[:3, 0], channels=1), IMAGES[:3, :1])


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (IMAGES * 255, r"range from .* to \d{3}.*mean= and std="),
        (IMAGES - 0.5, r"range from -0\.\d+ .*mean= and std="),
        (IMAGES.index_fill(0, torch.tensor(5), torch.nan), "image 5: it has NaN or infinite"),
        (IMAGES.index_fill(0, torch.tensor(2), torch.inf), "image 2: it has NaN or infinite"),
        (BYTES.long(), "uint8 .* not torch.int64"),
        (torch.zeros(2, 5, 12, 10), r"\(N, 3, H, W\).*got \(2, 5, 12, 10\)"),
        (torch.zeros(2, 360, 1, 1, 1), r"got \(2, 360, 1, 1, 1\)"),
        (IMAGES[:0], "no images"),
        ([], "no images"),
        (None, "not NoneType"),
        ([1, 2], "expected an image, got int"),
    ],
)
def test_bad_input_is_refused_with_the_reason(images, message):
    with pytest.raises(ValueError, match=message):
        read(images)


@pytest.mark.parametrize(
    ("mode", "suffix", "tolerance"),
    [
        *[("RGBA", "png", 0), ("CMYK", "tiff", 0), ("CMYK", "jpg", 0.03), ("P", "png", 0.08)],
        *[("P", "gif", 0.08), ("YCbCr", "tiff", 0.01), ("LAB", "tiff", 0.02), ("RGB", "bmp", 0)],
    ],
)
def test_colour_formats_keep_their_colours(tmp_path, mode, suffix, tolerance):
    picture(IMAGES[0]).convert(mode).save(path := tmp_path / f"image.{suffix}")
    assert (read(path) - IMAGES[:1]).abs().mean() <= tolerance


def test_grey_formats_keep_their_values(tmp_path):
    grey = picture(IMAGES[0, :1])
    deep = Image.fromarray(np.array(grey).astype(np.uint16) * 257)
    floats = Image.fromarray(IMAGES[0, 0].numpy())
    forms = {"a.png": grey, "b.png": grey.convert("LA"), "c.png": deep, "d.pgm": deep}
    for name, form in (forms | {"e.tiff": floats, "f.png": grey.convert("RGB")}).items():
        form.save(tmp_path / name)
        assert torch.allclose(read(tmp_path / name, channels=1), IMAGES[:1, :1])
        assert torch.allclose(read(tmp_path / name), IMAGES[:1, :1].expand(1, 3, 12, 10))


def test_colour_becomes_grey_by_luma():
    luma = (IMAGES * torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(1, keepdim=True)
    assert (read(IMAGES, channels=1) - luma).abs().max() < 0.51 / 255


def test_transparency_cannot_hide_pixels_from_the_guard():
    hidden = picture(IMAGES[0]).convert("RGBA")
    hidden.putalpha(0)
    assert torch.equal(read(hidden), IMAGES[:1])


def test_exif_rotation_is_applied_to_files_and_pictures(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn clockwise to view.
    picture(IMAGES[0].rot90(1, (1, 2))).save(path := tmp_path / "turned.png", exif=exif)
    assert torch.equal(read(path), IMAGES[:1])
    with Image.open(path) as opened:
        assert torch.equal(read(opened), IMAGES[:1])


@given(st.integers(9, 60), st.integers(9, 60))
def test_resize_and_crop_match_torchvision(height, width):
    image = smooth_images(1, size=(height, width))[0]
    steps = [transforms.Resize(11, Image.BICUBIC), transforms.CenterCrop(8), transforms.ToTensor()]
    geometry = Geometry(3, 8, 8, 11, Image.Resampling.BICUBIC.value)
    assert torch.equal(geometry.conform(image), transforms.Compose(steps)(picture(image)))


def test_an_image_of_the_models_size_is_not_touched():
    image = torch.rand(3, 8, 8)
    assert torch.equal(Geometry(3, 8, 8, 11).conform(image), image)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 11_000, 60_000])
def test_a_huge_image_is_refused_from_its_header_alone(tmp_path, side):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    (path := tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))
    with pytest.raises(ValueError, match="limit of 80,000,000 pixels"):
        decoded(path)


@pytest.mark.parametrize("size", [(1, 78_000), (78_000, 1), (3, 3_000_000)])
def test_a_sliver_is_cropped_before_it_is_enlarged(size, monkeypatch):
    resize, made = Image.Image.resize, []
    monkeypatch.setattr(Image.Image, "resize", lambda *a: made.append(a[1]) or resize(*a))
    assert (Geometry(3, 32, 32).conform(torch.full((3, *size), 51).byte()) == 0.2).all()
    assert made == [(32, 32)]


@pytest.mark.parametrize("size", [(2, 301), (400, 3), (1, 90)])
@pytest.mark.parametrize("resample", [Image.BILINEAR, Image.BICUBIC, Image.LANCZOS])
def test_cropping_a_sliver_first_gives_the_same_picture(size, resample):
    image = torch.randint(256, (3, *size), generator=torch.Generator().manual_seed(0)) / 255
    steps = [transforms.Resize(19, resample), transforms.CenterCrop(16), transforms.ToTensor()]
    expected = transforms.Compose(steps)(picture(image))
    assert (Geometry(3, 16, 16, 19, resample).conform(image) - expected).abs().max() < 1.1 / 255


def test_levels_are_divided_by_a_tensor_as_every_device_divides_alike():
    class LikeCuda(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if "div" in func.__name__ and isinstance(args[1], int | float):
                return args[0] * (1 / args[1])
            return func(*args, **(kwargs or {}))

    levels = torch.arange(256).byte().view(1, 1, 16, 16)
    expected = torch.from_numpy(levels.numpy().astype("f4") / np.float32(255))
    with LikeCuda():
        assert not torch.equal(levels / 255, expected)
        forms = levels, list(levels), iter([levels, levels])
        found = [reduce_bits(expected), *(read(form, 1, (16, 16))[:1] for form in forms)]
    assert all(torch.equal(each, expected) for each in found)


def test_an_animation_is_not_judged_by_one_frame(tmp_path):
    picture(IMAGES[0]).save(tmp_path / "a.gif", save_all=True, append_images=[picture(IMAGES[1])])
    with pytest.raises(ValueError, match="several frames"):
        decoded(tmp_path / "a.gif")


def test_folders_yield_images_and_count_clutter(tmp_path):
    found = write_folder(tmp_path, IMAGES[:3], ["A.PNG", "no-suffix", "deep/er/b.JpEg"])
    write_folder(tmp_path, IMAGES[:2], ["._A.PNG", ".git/c.png"])
    (tmp_path / "Thumbs.db").write_text("clutter")
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.png")
    with pytest.warns(MeetSafeWarning, match="skipped 5"):
        assert list(find_images(tmp_path)) == found


def test_a_folder_with_no_images_is_an_error(tmp_path):
    (tmp_path / "notes.txt").write_text("none")
    with pytest.raises(ValueError, match=r"no images found; skipped 1.*notes\.txt"):
        find_images(tmp_path)


def test_an_archive_without_images_names_what_it_has(tmp_path):
    np.savez(tmp_path / "a.npz", x=LAST)
    with pytest.raises(ValueError, match=r"a\.npz.*'images'.*'x'"):
        read(tmp_path / "a.npz")


def test_a_picture_opened_from_a_damaged_file_is_bad_input(tmp_path):
    (path,) = write_folder(tmp_path, IMAGES[:1])
    path.write_bytes(path.read_bytes()[:100])
    with Image.open(path) as opened, pytest.raises(ValueError, match="image 0: cannot be read"):
        read([opened])


def test_files_decoded_in_threads_keep_their_order_and_errors(tmp_path):
    images = (torch.rand(21, 3, 64, 64) * 255).round() / 255
    paths = write_folder(tmp_path, images)
    paths[9].write_bytes(b"")
    batches = list(ImageSet.of(FileSource(paths), Geometry(3, 64, 64), 4).batches())
    images[9] = 0
    assert torch.equal(torch.cat([batch.pixels for batch in batches]), images)
    assert [batch.errors for batch in batches] == [{}, {}, {1: "the file is empty"}, {}, {}, {}]


@pytest.mark.parametrize("form", ["tensors", "pictures", "paths"])
def test_a_loader_of_lists_loses_no_image(form, tmp_path):
    items = list(IMAGES) if form == "tensors" else [Image.fromarray(each) for each in LAST]
    if form == "paths":
        paths = [str(tmp_path / f"{index}.png") for index in range(len(items))]
        for item, path in zip(items, paths, strict=True):
            item.save(path)
        items = paths
    loader = DataLoader(items, batch_size=3, collate_fn=list)
    torch.testing.assert_close(read(loader), IMAGES if form == "tensors" else BYTES / 255)
