import json

import pytest
from helpers import write_folder

from meetsafe.auditing import trials

NAMES = ["a.png", "a.JPG", "b.jpeg", "deep/er/c.png", "=d.png", "e.png"]


@pytest.fixture
def folder(correct, tmp_path):
    write_folder(tmp_path / "in", correct[0][:6], NAMES)
    rows = [f"{name};{label}" for name, label in zip(NAMES, correct[1].tolist(), strict=False)]
    (tmp_path / "in" / "labels.csv").write_text("\r\n".join(["\ufeffFile;Label", *rows]))
    return tmp_path / "in"


def entries_in(output):
    return json.loads((output / "manifest.json").read_text())["images"]


@pytest.mark.parametrize("method", ["fgsm", "adaptive"])
def test_scan_reads_attacked_files_back_to_the_same_verdicts(
    command, model_name, guard_file, folder, method
):
    output, words = (
        folder.with_name("out"),
        ["--attack", method, "--eps", "40/255", "--norm", "linf"],
    )
    result = command("attack", guard_file, folder, "-o", output, "--model", model_name, *words)
    entries = {entry["file"]: entry for entry in entries_in(output)}
    scanned = command("scan", guard_file, output, "--model", model_name, "--format", "jsonl")
    assert result.exit_code == 0
    assert set(entries) == {"a.png", "a.JPG.png", "b.png", "deep/er/c.png", "=d.png", "e.png"}
    for row in map(json.loads, scanned.stdout.splitlines()):
        entry = entries.pop(row["file"].removeprefix(f"{output}/"))
        assert (row["label"], row["flagged"]) == (entry["label"], entry["flagged"])
        assert entry["success"] == (row["label"] != entry["true_label"] and not row["flagged"])
    assert not entries
    assert "\n./=d.png," in (output / "labels.csv").read_text()


def test_a_lossy_format_draws_a_warning_and_is_judged_as_saved(command, model_name, folder):
    output = folder.with_name("out")
    result = command(
        "attack", model_name, folder, "-o", output, "--attack", "ddn", "--format", "jpeg"
    )
    assert "lossy" in result.stderr
    assert not all(entry["success"] for entry in entries_in(output))


def test_a_broken_file_is_listed_and_nothing_is_overwritten(command, model_name, folder):
    (folder / "e.png").write_bytes(b"")
    words = ["attack", model_name, folder, "--eps", "0.031", "--target", "8", "-o"]
    result = command(*words, output := folder.with_name("out"))
    assert result.exit_code == 2
    assert "l-infinity 8/255" in result.stdout
    assert [entry["error"] for entry in entries_in(output) if "error" in entry] == [
        "the file is empty"
    ]
    assert "not empty" in command(*words, folder).stderr


def test_max_evasion_gates_a_release(command, model_name, guard_file, folder, monkeypatch):
    monkeypatch.setitem(trials.EFFORTS, "quick", trials.Effort(6, 0.1))
    words = [
        "audit",
        guard_file,
        folder,
        "--model",
        model_name,
        "--effort",
        "quick",
        "--eps",
        "40/255",
    ]
    failed = command(*words, "--max-evasion", "10%", "--format", "json", "-o", folder / "r.json")
    assert failed.exit_code == 1
    assert json.loads(failed.stdout) == json.loads((folder / "r.json").read_text())
    passed = command(*words, "--max-evasion", "100%", "-o", folder / "r.html")
    assert passed.exit_code == 0
    assert "Wrong and accepted" in passed.stdout
    assert not (folder / ".meetsafe-audit").exists()
    assert command(*words, "-o", folder / "r.pdf").exit_code == 2
