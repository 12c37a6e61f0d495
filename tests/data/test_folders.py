import json
import os
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import fit, picture, scorer_of, write_folder

import meetsafe
from meetsafe import MeetSafeWarning

CLUTTER = {
    ".DS_Store": b"\0\0\0\1Bud1" + bytes(99),
    "._0000.png": b"\0\5\x16\7\0\2\0\0Mac OS X" + bytes(99),
    "__MACOSX/._a.jpg": b"\0\5\x16\7\0\2\0\0Mac OS X" + bytes(99),
    "Thumbs.db": b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(999),
    "desktop.ini": "[.ShellClassInfo]\r\n".encode("utf-16"),
    ".gitkeep": b"",
    "notes": "BMW photos, café\r\n".encode("cp1252"),
    "rooms.txt": b"P1 is the first car park\n",
    "boxes.xml": b'<?xml version="1.0"?><annotation/>',
    "report.html": b"<!doctype html><html><svg/></html>",
}
UNREADABLE = {
    "drawing": b'<?xml version="1.0"?>\n<!-- <a> -->\n<svg xmlns="http://www.w3.org/2000/svg"/>',
    "padded": b"<!--" + b" " * 70_000 + b"--><svg/>",
    "icon.txt": b'/* XPM */\nstatic char *a[] = {\n"1 1 1 1",\n"a c #000000",\n"a"};',
    "bitmap.txt": b"#define a_width 8\n#define a_height 1\nstatic char a_bits[] = { 0x01 };",
    "unknown.bin": bytes(range(256)),
    "empty.png": b"",
    "text.jpg": b"404 Not Found",
}


def add(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def add_clutter(folder):
    add(folder, CLUTTER)
    os.mkfifo(folder / "pipe.png")
    with zipfile.ZipFile(folder / "labels.xlsx", "w") as sheet:
        sheet.writestr("[Content_Types].xml", "<Types/>")
    git = ["git", "-C", folder, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for step in ("init -q", "add notes", "commit -qm a", "gc -q", "add rooms.txt"):
        subprocess.run([*git, *step.split()], check=True)


def test_images_get_a_verdict_whatever_their_names(guard, fresh, tmp_path):
    names = [".adv.png", ".cache/adv.png", "._adv.png", "__MACOSX/a", ".git/objects/a", ".DS_Store"]
    names += ["Thumbs.db", "labels.csv", "manifest.json", "notes.txt"]
    paths = write_folder(tmp_path, fresh[: len(names)], names)
    (plain := tmp_path / "plain.txt").write_bytes(b"P2 2 2 255\n0 9\n99 255\n")
    found = {row["file"]: row["score"] for row in guard.scan(tmp_path)}
    expected = {row["file"]: row["score"] for row in guard.scan([*paths, plain])}
    assert found == pytest.approx(expected, abs=1e-3)


def test_what_may_be_an_image_gets_an_error_row(guard, fresh, tmp_path):
    add(tmp_path, UNREADABLE)
    for form in ("pcx", "tga", "sgi", "im", "pdf"):
        picture(fresh[0]).save(tmp_path / f"adv.{form}")
    (tmp_path / "dangling").symlink_to("absent")
    failed = {Path(row["file"]) for row in guard.scan(tmp_path) if "error" in row}
    assert failed == set(tmp_path.iterdir())


def test_scan_passes_over_clutter_but_not_over_a_hidden_attack(
    command, guard, guard_file, model_name, fresh, tmp_path
):
    write_folder(tmp_path, fresh[:9][~guard(fresh[:9]).flagged])
    add_clutter(tmp_path)
    scan = ("scan", guard_file, tmp_path, "--model", model_name, "--format", "jsonl")
    assert command(*scan).exit_code == 0
    noise = torch.rand(1, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    (hidden,) = write_folder(tmp_path, noise, [".cache/.adv.png"])
    result = command(*scan)
    assert result.exit_code == 1
    rows = map(json.loads, result.stdout.splitlines())
    assert [row["file"] for row in rows if row["flagged"]] == [str(hidden)]


def test_a_data_set_leaves_out_copies_thumbnails_and_clutter(model, correct, fresh, tmp_path):
    images, labels = (part[:60] for part in correct)
    write_folder(tmp_path, images, [f"{label}/{i}.png" for i, label in enumerate(labels.tolist())])
    copies = [".ipynb_checkpoints/a.png", "1/.thumbnails/a.png", "1/@eaDir/a.png/THUMB.jpg"]
    write_folder(tmp_path, fresh[-3:], copies)
    add_clutter(tmp_path)
    add(tmp_path, {"weights.bin": bytes(range(256))})
    with pytest.warns(MeetSafeWarning) as notes:
        calibration = scorer_of(fit(model, tmp_path)).calibration
        result = meetsafe.attack(model, tmp_path, method="fgsm", eps="8/255")
    assert len(calibration.scores) + len(calibration.learned) == len(result.images) == 60
    assert all("skipped" in str(note.message) for note in notes)
