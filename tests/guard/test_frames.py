import csv
import io

import pytest
import torch
from helpers import fit, picture, scorer_of
from PIL import Image

from meetsafe.guard.core import judge_of

NOISE = torch.randint(256, (1, 28, 28), generator=torch.Generator().manual_seed(0)) / 255


def animation(frames, form="GIF", **options):
    first, *others = map(picture, frames)
    first.save(file := io.BytesIO(), form, append_images=others, lossless=True, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def passing(guard, fresh):
    return fresh[:30][~guard(fresh[:30]).flagged]


@pytest.mark.parametrize("form", ["GIF", "WEBP", "PNG", "TIFF"])
def test_one_bad_frame_flags_an_animation(guard, passing, form):
    frames = torch.stack([*passing[:3], NOISE, passing[3]])
    each = guard(frames)
    files = [animation(frames[:1], form), animation(frames, form), animation(frames[:3], form)]
    verdict, (still, bad, good) = guard(files), guard.scan(files)
    assert verdict.flagged.tolist() == [False, True, False]
    assert verdict.frames.tolist() == [1, 5, 3]
    assert [row | {"file": f"image {i}"} for i, row in enumerate(verdict)] == [still, bad, good]
    assert "frames" not in still
    assert (bad["frame"], bad["label"], bad["signal"]) == (3, each.label[3], each.fired[3])
    assert bad["frame_labels"] == sorted(set(each.label.tolist()))
    assert good["score"] == pytest.approx(float(each.score[:3].max()), abs=0.05)


def test_padding_does_not_dilute_a_flag_and_too_much_is_an_error(guard, passing):
    frames = [passing[index % 2] for index in range(255)] + [NOISE]
    too_long = animation([*frames, passing[0]])
    last, refused = guard.scan([animation(frames), too_long])
    assert (last["flagged"], last["frame"]) == (True, 255)
    assert set(refused) == {"file", "error"}
    with pytest.raises(ValueError, match="image 0: past the limit of 256 frames"):
        guard(too_long)


def test_the_cover_of_an_apng_is_checked_as_well_as_its_frames(guard, passing):
    for frames in ([NOISE, passing[0]], [passing[0], NOISE]):
        assert guard(animation(frames, "PNG", default_image=True)).flagged


def test_a_damaged_or_unscored_frame_fails_the_whole_file(guard, passing, monkeypatch):
    content = animation(passing[:4])
    assert "error" in next(guard.scan(content[:-200]))
    judge, verdict = judge_of(guard), judge_of(guard).verdict

    def last_is_nan(pixels):
        found = verdict(pixels)
        found.score[3:] = torch.nan
        return found

    monkeypatch.setattr(type(judge), "verdict", staticmethod(last_is_nan))
    assert "error" in next(guard.scan(content))


@pytest.mark.parametrize("form", ["GIF", "TIFF", "PNG"])
def test_an_open_picture_is_checked_whole_and_left_at_its_frame(guard, passing, form):
    opened = Image.open(io.BytesIO(animation([NOISE, *passing[:2]], form)))
    opened.seek(1)
    assert guard(opened).frame.tolist() == [0]
    assert opened.convert("L").tobytes() == picture(passing[0]).tobytes()


def test_a_label_that_is_not_harmless_is_never_hidden(model, clean, fresh):
    labels = model(torch.cat([NOISE[None], fresh[:60]])).argmax(1)
    harmful = int(labels[labels != labels[0]][0])
    guard = fit(model, clean[:400], harmless=[each for each in range(10) if each != harmful])
    each = guard(fresh[:60])
    bad = fresh[:60][each.label == harmful][0]
    good = fresh[:60][(each.label != harmful) & ~each.flagged][0]
    verdict = guard([animation([good, bad, good]), animation([good, NOISE, bad])])
    assert verdict.label.tolist() == verdict.logits.argmax(1).tolist() == [harmful, harmful]
    assert verdict.flagged.tolist() == [False, True]


def test_a_row_says_how_much_of_a_cropped_picture_was_seen(guard, passing):
    wide = picture(torch.cat(list(passing[:5]), 2))
    assert scorer_of(guard).classifier.geometry.resize is None
    images = [wide, wide.transpose(Image.Transpose.ROTATE_90), picture(passing[0]).resize((56, 56))]
    assert [row.get("seen") for row in guard.scan(images)] == [0.2, 0.2, None]
    assert guard(images).seen.tolist() == [0.2, 0.2, 1]


def test_scan_shows_frames_and_crops(command, guard_file, model_name, passing, tmp_path):
    (tmp_path / "a.gif").write_bytes(animation([passing[0], NOISE]))
    picture(torch.cat(list(passing[:5]), 2)).save(tmp_path / "b.png")
    scan = ("scan", guard_file, tmp_path, "--model", model_name)
    table = command(*scan)
    assert table.exit_code == 1
    assert "a.gif (2 frames, worst 1" in table.stdout and "b.png (only 20% seen)" in table.stdout
    first, second = csv.DictReader(io.StringIO(command(*scan, "--format", "csv").stdout))
    assert (first["frames"], first["frame"], second["seen"]) == ("2", "1", "0.2")
