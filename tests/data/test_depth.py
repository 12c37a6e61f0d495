import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
import torch
from helpers import classifier_of, colour_net, fit, scorer_of, smooth_images
from PIL import Image

import meetsafe
from meetsafe import MeetSafeWarning
from meetsafe.data.sources import single_source

pytestmark = pytest.mark.filterwarnings("ignore::meetsafe.MeetSafeWarning")


def png(samples):
    height, width, bands = np.atleast_3d(samples).shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
        for body in chunks
    )


def tiff(samples, dtype="u2", **options):
    tifffile.imwrite(file := io.BytesIO(), samples.astype(dtype), **options)
    return file.getvalue()


def tiff_12(samples):
    bits = np.unpackbits(samples.astype(">u2").view("u1")).reshape(-1, 16)[:, 4:]
    data, (height, width) = np.packbits(bits).tobytes(), samples.shape
    tags = {256: width, 257: height, 258: 12, 259: 1, 262: 1, 273: 8, 278: height, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + b"\x08\0" + entries + bytes(4)


def netpbm(samples, top=65535):
    header = f"P{3 + samples.ndim} {samples.shape[1]} {samples.shape[0]} {top} "
    return header.encode() + samples.astype(">u2" if top > 255 else "u1").tobytes()


def jpeg_2000(samples):
    Image.fromarray(samples.astype("u2")).save(file := io.BytesIO(), "JPEG2000")
    return file.getvalue()


def jpeg_2000_12(samples):
    """Samples are coded relative to mid-grey, so only that and the declared precision differ."""
    picture = Image.fromarray((samples + 2**15 - 2**11).astype("u2"))
    picture.save(file := io.BytesIO(), "JPEG2000", no_jp2=True)
    return file.getvalue()[:42] + bytes([11]) + file.getvalue()[43:]


def rgb(samples):
    return np.dstack([samples] * 3)


# Each takes grey samples and stores them in 16 bits or more.
CONTAINERS = {
    "png": png,
    "png with alpha": lambda s: png(np.dstack([s, s * 0])),
    "png rgb": lambda s: png(rgb(s)),
    "png rgba": lambda s: png(np.dstack([rgb(s), s * 0])),
    "tiff": tiff,
    "tiff big-endian": lambda s: tiff(s, byteorder=">"),
    "tiff int32": lambda s: tiff(s, "i4"),
    "tiff rgb": lambda s: tiff(rgb(s), photometric="rgb", rowsperstrip=5),
    "tiff rgb deflated": lambda s: tiff(rgb(s), photometric="rgb", compression="zlib"),
    "pgm": netpbm,
    "ppm": lambda s: netpbm(rgb(s)),
    "jpeg 2000": jpeg_2000,
}


def levels(images, top):
    return (images[:, 0].double() * top).round().long().numpy()


def written(folder, contents):
    folder.mkdir(exist_ok=True)
    for index, content in enumerate(contents):
        (folder / f"{index:03}").write_bytes(content)
    return sorted(folder.iterdir())


def read(classifier, images):
    return torch.cat(list(classifier.images(single_source(images, 3))))


def ramps(count, top, size=(24, 20)):
    return levels(smooth_images(count, 1, size) * 0.9 + 0.097, top)


@pytest.fixture(scope="module")
def attacked(guard, correct):
    images, labels = (part[:8] for part in correct)
    images = meetsafe.attack(
        scorer_of(guard).classifier.module, images, labels, eps="16/255"
    ).images
    assert guard(images).flagged.all()
    return levels(images, 255)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("bright", [0, 1, 22])
def test_an_8_bit_attack_in_a_deep_file_is_an_error(guard, attacked, tmp_path, container, bright):
    samples = attacked.copy()
    samples[:, :bright, :bright] = 65535
    rows = list(guard.scan(written(tmp_path, map(CONTAINERS[container], samples))))
    assert ["depth is ambiguous" in row.get("error", "") for row in rows] == [True] * 8


def test_other_disguises_are_errors_too(guard, attacked, tmp_path):
    bordered = np.pad(attacked[0], [(0, 0), (3000, 3000)], constant_values=65535)
    twelve_bits = attacked[0] * 16
    twelve_bits[:9, :9] = 65535
    files = [png(bordered), png(twelve_bits), tiff_12(attacked[0])]
    files += [tiff(attacked[0], photometric="miniswhite")]
    files += [tiff(np.dstack([attacked[0]] * 4), photometric="separated")]
    for row in guard.scan(written(tmp_path, files)):
        assert "depth is ambiguous" in row["error"]
    with pytest.raises(ValueError, match="depth is ambiguous"):
        guard(Image.fromarray(attacked[0].astype("u2")))


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("zoom", [1, 2])
def test_a_full_range_copy_keeps_its_verdict(guard, attacked, fresh, tmp_path, container, zoom):
    samples = np.concatenate([attacked[:2], levels(fresh[:2], 255), levels(fresh[:1], 9)])
    samples = samples.repeat(zoom, 1).repeat(zoom, 2)
    files = written(tmp_path, map(CONTAINERS[container], samples * 257))
    assert torch.equal(guard(files).score, guard(samples[:, None].astype("u1")).score)


@pytest.mark.parametrize(
    "file",
    [
        lambda s: tiff_12(s(4095)),
        lambda s: jpeg_2000_12(s(4095)),
        lambda s: netpbm(s(4095), 4095),
        lambda s: netpbm(s(1000), 1000),
        lambda s: netpbm(rgb(s(1000)), 1000),
        lambda s: netpbm(s(200), 200),
        lambda s: png(s(65535)),
        lambda s: tiff(65535 - s(65535), photometric="miniswhite"),
        lambda s: tiff(255 - s(255), "u1", photometric="miniswhite"),
        lambda s: tiff(s(4095) / 4095, "f4"),
        lambda s: tiff(1 - s(4095) / 4095, "f4", photometric="miniswhite"),
    ],
)
def test_a_declared_range_is_followed(tmp_path, file):
    classifier = classifier_of(colour_net(), smooth_images(4, size=(24, 20)))
    (path,) = written(tmp_path, [file(lambda top: ramps(1, top)[0])])
    expected = torch.from_numpy(ramps(1, 65535) / 65535)
    with Image.open(path) as opened:
        for form in (path, opened, opened, iter([opened, opened])):
            assert (read(classifier, form) - expected).abs().max() < 1.2 / 255


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("bits", [8, 12, 16])
def test_clean_images_set_the_depth_and_resizing_keeps_it(tmp_path, container, bits):
    top = 2**bits - 1
    samples = ramps(3, top)
    files = written(tmp_path, map(CONTAINERS[container], samples))
    expected = torch.from_numpy(samples / top).float()[:, None]
    classifier = classifier_of(colour_net(), files)
    assert classifier.geometry.depth == bits
    assert torch.equal(read(classifier, files)[:, :1], expected)
    with Image.open(files[0]) as opened:
        assert all(torch.equal(read(classifier, opened)[:, :1], expected[:1]) for _ in range(2))
    halved = torch.nn.functional.interpolate(expected, (12, 10), mode="bilinear", antialias=True)
    found = read(classifier_of(colour_net(), files, size=(12, 10)), files)
    assert (found - halved).abs().max() < (1.1 / 255 if bits == 8 else 1e-6)


def test_a_guard_file_keeps_the_depth(model, clean, attacked, tmp_path):
    written(tmp_path / "clean", map(png, levels(clean[:80] * 0.9 + 0.1, 4095)))
    with pytest.warns(MeetSafeWarning, match="12-bit data"):
        fit(model, tmp_path / "clean").save(tmp_path / "guard")
    guard, samples = (
        meetsafe.load(tmp_path / "guard", model),
        levels(clean[80:81] * 0.9 + 0.1, 4095),
    )
    hot = samples[0].copy()
    hot[0, 0] = 65535
    files = written(tmp_path / "new", map(png, [samples[0], attacked[0] * 257, hot, attacked[0]]))
    expected = torch.from_numpy(np.stack([samples[0] / 4095, attacked[0] / 255])).float()
    assert torch.equal(guard(files[:2]).score, guard(expected[:, None]).score)
    too_bright, too_dark = guard.scan(files[2:])
    assert "clean images use 12 bits" in too_bright["error"]
    assert "ambiguous" in too_dark["error"]


def test_dark_clean_images_are_no_errors_and_depth_can_be_given(tmp_path):
    samples = ramps(4, 200)
    samples[:, :2, :2] = 3000
    files = written(tmp_path, map(png, samples))
    for depth, top in [(None, 4095), (16, 65535)]:
        found = read(classifier_of(colour_net(), files, depth=depth), files)
        assert torch.equal(found[:, 0], torch.from_numpy(samples / top).float())
    with pytest.raises(ValueError, match="depth must be one of"):
        classifier_of(colour_net(), files, depth=4095)


def test_float_clean_images_keep_their_levels_through_resizing():
    images = smooth_images(4, size=(32, 32)) / 16
    classifier = classifier_of(colour_net(), images, size=16)
    halved = torch.nn.functional.interpolate(images, 16, mode="bilinear", antialias=True)
    assert (read(classifier, images) - halved).abs().max() < 1e-6


def test_a_few_deep_files_do_not_change_how_uploads_are_read(tmp_path):
    files = [png(ramps(1, 255)[0]), *(netpbm(samples, 255) for samples in ramps(4, 255))]
    assert classifier_of(colour_net(), written(tmp_path, files)).geometry.depth is None


def test_samples_that_no_rule_covers_are_errors(guard, tmp_path):
    samples = ramps(1, 65535)[0]
    planes = tiff(np.stack([samples] * 3), photometric="rgb", planarconfig="separate")
    files = [tiff(samples - 30000, "i4"), tiff(samples * 9, "i4"), tiff(samples, "f4"), planes]
    reasons = ["range from -", "scale them", "must lie in [0, 1]", "separate planes"]
    for row, reason in zip(guard.scan(written(tmp_path, files)), reasons, strict=True):
        assert reason in row["error"]
