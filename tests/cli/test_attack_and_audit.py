import json
import shutil

import pytest
from helpers import write_folder

from meetsafe.auditing import trials
from meetsafe.data.folders import find_images
from meetsafe.data.label_file import read_label_file
from meetsafe.support.storage import write_atomically

NAMES = ["a.png", "a.JPG", "b.jpeg", "deep/er/c.png", "=d.png", "e.png"]


@pytest.fixture
def folder(correct, tmp_path):
    write_folder(tmp_path / "in", correct[0][:6], NAMES)
    rows = [f"{name};{label}" for name, label in zip(NAMES, correct[1].tolist(), strict=False)]
    (tmp_path / "in" / "labels.csv").write_text("\r\n".join(["\ufeffFile;Label", *rows]))
    return tmp_path / "in"


def entries_in(output):
    return json.loads((output / "manifest.json").read_text())["images"]


def test_only_the_other_images_are_attacked_toward_a_harmless_class(
    command, model_name, folder, correct
):
    output, labels = folder.parent / "out", correct[1][:6].tolist()
    options = "--eps", "60/255", "--harmless", labels[0]
    result = command("attack", model_name, folder, "-o", output, *options)
    others = 6 - labels.count(labels[0])
    assert f"{others} of {others} saved images get a harmless label" in result.output
    for entry in entries_in(output):
        assert entry["label"] == labels[0]
        assert entry["success"] == (entry["true_label"] != labels[0]) == (entry["distance"] > 0)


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


@pytest.mark.parametrize(
    ("words", "budget", "channel"),
    [
        ("patch --steps 20 --set area=0.1", "a patch on 10% of the image", None),
        ("sparse --set pixels=3 --channel resize:1", "3 pixels", "resize:1"),
        ("universal --steps 20 --eps 2/255 --channel size:40", "l-infinity 2/255", "size:40"),
        ("transfer --eps 2/255 --channel JPEG:30 --set source=", "l-infinity 2/255", "jpeg:30"),
    ],
)
def test_field_attacks_state_their_budget_and_channel(
    command, model_name, folder, words, budget, channel
):
    words = [word + model_name * word.endswith("=") for word in words.split()]
    result = command("attack", model_name, folder, "-o", folder / "out", "--attack", *words)
    manifest = json.loads((folder / "out/manifest.json").read_text())
    assert result.stdout.startswith(f"{words[0]}, {budget}")
    assert (manifest["budget"], manifest["channel"]) == (budget, channel)
    assert manifest["settings"]["steps"] == 20
    assert manifest["settings"].get("source", model_name) == model_name
    if "--eps" in words:
        distances = [entry["distance"] for entry in manifest["images"]]
        assert distances == pytest.approx([2 / 255] * 6, abs=1e-6)
    else:
        assert manifest["eps"] is None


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
    assert "is over the limit of 10.0%" in failed.stderr
    assert f"meetsafe harden {model_name} " in failed.stdout
    # Nothing evades at this budget, but six images cannot show that few would.
    unsure = command(*words, "--eps=1/255", "--effort=0.02", "--time=1h", "--max-evasion=30%")
    assert unsure.exit_code == 1
    assert "attacked images would settle it" in unsure.stderr
    transfer = "--transfer-from", model_name
    passed = command(*words, "--max-evasion", "100%", "-o", folder / "r.html", *transfer)
    assert passed.exit_code == 0
    assert "Wrong and accepted" in passed.stdout
    assert "\n transfer " in passed.stdout
    assert "Budget of sparse: 13 pixels" in passed.stdout
    assert not (folder / ".meetsafe-audit").exists()
    assert command(*words, "-o", folder / "r.pdf").exit_code == 2


def contents_of(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def interrupted(command, model_name, folder, monkeypatch):
    """Interrupt an attack as it writes its fourth image. This returns the command, up to -o."""
    words = ["attack", model_name, folder, "--attack=fgsm", "--eps=8/255", "--batch-size=2", "-o"]

    def start(output):
        def write(path, content):
            if len(list(output.rglob("*.png"))) == 3:
                raise KeyboardInterrupt
            write_atomically(path, content)

        with monkeypatch.context() as patch:
            patch.setattr("meetsafe.attacks.folder.write_atomically", write)
            assert command(*words, output).exit_code == 2
        return words

    return start


@pytest.mark.parametrize("place", ["out", "in/out"])
def test_an_interrupted_attack_is_accounted_for_and_can_be_rerun(
    command, interrupted, tmp_path, place
):
    words = interrupted(output := tmp_path / place)
    manifest = json.loads((output / "manifest.json").read_text())
    images = sorted(output.rglob("*.png"))
    assert not manifest["complete"]
    assert {output / entry["file"] for entry in manifest["images"]} >= set(images)
    assert len(read_label_file(output / "labels.csv", images)) == 3
    # What a full disk and a kill leave behind, and a file of the user's.
    (output / "manifest.json").write_bytes((output / "manifest.json").read_bytes()[:-20])
    (output / ".0123456789abcdef.partial").touch()
    (output / "notes.txt").write_text("mine")
    assert command(*words, output).exit_code == 0
    assert "not empty" in command(*words, output).stderr
    rerun = contents_of(output)
    shutil.rmtree(output)
    command(*words, output)
    assert rerun == contents_of(output) | {"notes.txt": b"mine"}


def test_a_rerun_keeps_changed_files_and_its_own_inputs(command, interrupted, tmp_path):
    words = interrupted(output := tmp_path / "out")
    before = contents_of(output)
    assert command(*words[:2], output, *words[3:], output).exit_code == 2
    assert contents_of(output) == before
    (output / "a.png").write_text("mine")
    assert "would replace a.png" in command(*words, output).stderr
    assert (output / "a.png").read_text() == "mine"


def test_awkward_names_give_labels_that_can_be_read_back(command, model_name, correct, tmp_path):
    names = ["x" * 251 + ".jpg", "x" * 251 + ".png", "写" * 83 + "x.jpeg", "a\nb.png", "a%0Ab.png"]
    names += ["caf\udce9.png", "d\r/\u2028.png", "a\\b.png", "a/b.png", "f.png/g.png", "f.jpg"]
    names += ["\u00e9.png", "e\u0301.png", ' "q",.png']
    paths = write_folder(tmp_path / "in", correct[0][: len(names) + 1], [*names, "bare.png"])
    paths[-1].rename(paths[-1].with_name("y" * 253))
    output = tmp_path / "out"
    result = command("attack", model_name, tmp_path / "in", "-o", output, "--eps=1/255")
    entries = entries_in(output)
    files = [output / entry["file"] for entry in entries]
    assert result.exit_code == 0
    assert len(set(files)) == len(names) + 1
    assert set(files) == set(find_images(output)) >= {output / "a%0Ab.png", output / names[1]}
    assert {entry["source"] for entry in entries} > set(map(str, paths[:-1]))
    labels = read_label_file(output / "labels.csv", files)
    assert labels == [str(entry["true_label"]) for entry in entries]
