import csv
import io
import json
import re
import subprocess
import sys

import pytest
import torch
from helpers import scorer_of, write_folder
from PIL import Image

import meetsafe
from meetsafe.cli import main
from meetsafe.models import assets
from meetsafe.models.names import resolve_model


@pytest.fixture
def scan(command, guard_file, model_name):
    return lambda *words: command("scan", guard_file, *words, "--model", model_name)


@pytest.fixture(scope="module")
def passing(guard, fresh):
    return fresh[:40][guard(fresh[:40]).p_value > 0.2]


def rows_of(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_fit_then_scan_gives_the_librarys_verdicts(
    command, model, model_name, clean, fresh, tmp_path
):
    write_folder(tmp_path / "clean", clean[:150])
    paths, output = write_folder(tmp_path / "new", fresh[:60]), tmp_path / "out" / "guard"
    options = ["--alarm-rate=20%", "--detector=meetsafe", "--layer=blocks.2", "--set=components=2"]
    fitted = command("fit", model_name, tmp_path / "clean", "-o", output, *options)
    assert fitted.exit_code == 0
    assert "95% interval" in fitted.stdout
    assert "Calibrating" in fitted.stderr
    scanned = command("scan", output, tmp_path / "new", "--model", model_name, "--format", "jsonl")
    guard = meetsafe.fit(
        model, clean[:150], 0.2, detector="meetsafe", layer="blocks.2", components=2
    )
    verdict, rows = guard(fresh[:60]), rows_of(scanned)
    assert scanned.exit_code == 1
    assert [row["file"] for row in rows] == list(map(str, paths))
    assert [row["label"] for row in rows] == verdict.label.tolist()
    assert [row["p_value"] for row in rows] == verdict.p_value.tolist()
    assert [row["signal"] is not None for row in rows] == verdict.flagged.tolist()


def test_the_exit_status_and_the_signal_that_fired(scan, passing, tmp_path):
    write_folder(tmp_path, passing)
    assert scan(tmp_path).exit_code == 0
    noise = torch.rand(passing[:1].shape, generator=torch.Generator().manual_seed(0))
    write_folder(tmp_path, 0.9 * passing[:1] + 0.1 * noise, ["noisy.png"])
    result = scan(tmp_path)
    assert result.exit_code == 1
    assert re.search(r"FLAGGED +0\.\d+ +noise .*noisy\.png", result.stdout)


def test_a_scan_goes_on_past_failures_and_lists_each(scan, passing, tmp_path):
    paths = write_folder(tmp_path / "a", passing[:5])
    paths[0].write_bytes(b"")
    paths[1].write_bytes(paths[1].read_bytes()[:100])
    paths[2].write_text("text")
    (tmp_path / "a" / "phone.heic").write_text("cannot be decoded")
    (tmp_path / "empty").mkdir()
    result = scan(tmp_path / "empty", tmp_path / "absent.png", tmp_path / "a", "--format", "jsonl")
    reasons = [
        "no images",
        "No such file",
        "empty",
        "truncated",
        "not a readable",
        None,
        None,
        "not a readable",
    ]
    assert result.exit_code == 2
    for row, reason in zip(rows_of(result), reasons, strict=True):
        assert reason in row["error"] and "flagged" not in row if reason else not row["flagged"]


def test_file_names_stay_text(scan, passing, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["=1+1.png", "\x1b[2Jline\nbreak[red].png", "caf\udce9.png"]
    write_folder(tmp_path, passing[:3], names)
    assert [row["file"] for row in rows_of(scan(*names, "--format", "jsonl"))] == names
    table = scan(*names).stdout
    assert len(table.splitlines()) == 4
    assert "\\x1b[2Jline\\nbreak[red].png" in table
    sheet = list(csv.DictReader(io.StringIO(scan(*names, "--format", "csv").stdout)))
    assert (sheet[0]["file"], sheet[0]["flagged"], len(sheet)) == ("'=1+1.png", "false", 3)


def test_a_talkative_model_cannot_corrupt_results(command, guard_file, passing, tmp_path):
    code = "from meetsafe.models.assets import model\ndef f(): print('hello'); return model()\n"
    (tmp_path / "net.py").write_text(code)
    path, name = write_folder(tmp_path, passing[:1])[0], f"{tmp_path}/net.py:f"
    result = command("scan", guard_file, path, "--model", name, "--format", "jsonl")
    assert len(rows_of(result)) == 1
    assert "hello" in result.stderr


def test_errors_are_one_line_with_status_2(command, guard_file, model_name, clean, tmp_path):
    write_folder(tmp_path, clean[:10])
    for words, message in [
        (("scan", guard_file, tmp_path), "--model"),
        (("scan", tmp_path / "absent", tmp_path), "no such file"),
        (("fit", model_name, tmp_path, "-o", tmp_path / "g"), "needs at least 39"),
        (("fit", model_name, tmp_path, "-o", tmp_path / "g", "--alarm-rate", "5"), "5%"),
        (("fit", model_name, tmp_path, "-o", tmp_path / "0000.png" / "g"), "cannot write"),
    ]:
        result = command(*words)
        assert (result.exit_code, result.stdout) == (2, "")
        assert message in result.stderr.splitlines()[-1]


def test_sentinels_may_be_repeated(command, model_name, clean, tmp_path):
    write_folder(images := tmp_path / "clean", clean[:100])
    sentinels = ["--sentinel", assets.SENTINEL, "--sentinel", model_name]
    command("fit", model_name, images, "-o", path := tmp_path / "guard", *sentinels)
    words = ["scan", path, images / "0000.png", "--model", model_name, "--format", "jsonl"]
    guard = meetsafe.load(path, model_name, sentinel=[None, model_name])
    score = json.loads(command(*words, *sentinels).stdout)["score"]
    assert score == pytest.approx(float(guard(clean[:1]).score), abs=1e-3)
    assert command(*words, *sentinels[:2]).exit_code == 2


def test_a_given_depth_is_kept_by_train_and_fit(command, model_name, clean, tmp_path):
    for row, image in enumerate(clean[:100]):
        (folder := tmp_path / "deep" / str(row % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((image[0] * 1023).numpy().astype("uint16")).save(folder / f"{row}.png")
    brief = "--arch=vgg13", "--width=0.125", "--epochs=1"
    command("train", tmp_path / "deep", "-o", tmp_path / "net", "--depth=12", *brief)
    command("fit", model_name, tmp_path / "deep", "-o", tmp_path / "guard", "--depth=12")
    assert resolve_model(tmp_path / "net").geometry.depth == 12
    assert scorer_of(meetsafe.load(tmp_path / "guard", model_name)).classifier.geometry.depth == 12


def test_a_crash_is_not_mistaken_for_a_flag(scan, tmp_path, monkeypatch):
    monkeypatch.setattr(meetsafe.Guard, "scan", lambda *arguments: 1 / 0)
    assert scan(tmp_path).exit_code == 2


@pytest.mark.parametrize("words", [[], *([name] for name in main.commands)])
def test_help_needs_no_pytorch(words):
    code = "import sys; sys.modules['torch'] = None; from meetsafe.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", code, *words, "--help"], capture_output=True)
    assert result.returncode == 0
    assert b"Usage" in result.stdout


def test_the_demo_runs_without_the_extras(tmp_path):
    code = (
        "import sys; sys.modules.update(timm=None, torchvision=None, transformers=None,"
        "fastapi=None, onnx=None);"
        "from meetsafe.cli import main; main()"
    )
    result = subprocess.run(
        [sys.executable, "-c", code, "demo", "-o", tmp_path], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    caught = [float(share) for share in re.findall(r"caught \d+ of \d+ \((.*?)%", result.stdout)]
    assert len(caught) == 3
    assert min(caught) > 70
    assert 3 < float(re.search(r"False alarms: .*?\((.*?)%", result.stdout)[1]) < 7.5
    alone, hardened = map(int, re.findall(r"wrong and accepted on (\d+) of", result.stdout))
    assert hardened < 0.7 * alone
    with Image.open(tmp_path / "verdicts.png") as picture:
        assert picture.width > 800
    assert "Against an attacker who knows it" in (tmp_path / "report.html").read_text()
    assert sum(path.stat().st_size for path in assets.ASSETS.iterdir()) < 4_000_000
