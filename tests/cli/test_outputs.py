"""No command loses a user's file or its own work, whatever becomes of its output streams."""

import io
import json
import os
import sys
from contextlib import ExitStack

import pytest
import torch
from helpers import write_folder
from safetensors.torch import save

import meetsafe
from meetsafe.auditing import trials
from meetsafe.auditing.runs import Run
from meetsafe.cli import main
from meetsafe.papers.report import Table, write_report
from meetsafe.support.storage import SIGNATURES, check_replaceable
from meetsafe.team import ALONE

USERS_FILES = {
    "net.pt": b"PK\x03\x04weights",
    "net.py": b"def build(): ...",
    "net.safetensors": save({"weight": torch.ones(1)}),
    "model.onnx": b"\x08\x0a\x12\x07pytorch",
    "labels.json": b'{"format_version": 1, "evasion": 0}',
    "index.html": b"<!doctype html><title>MeetSafe</title>",
    "tables.md": b"### Mine",
}


@pytest.fixture
def run(monkeypatch):
    """Run a command with real streams. It returns the exit status and the standard output."""

    def run(*words, closed=(), encoding="utf-8"):
        streams = {name: io.TextIOWrapper(io.BytesIO(), encoding) for name in ("stdout", "stderr")}
        with ExitStack() as stack, monkeypatch.context() as patch:
            for name in closed:
                reading, writing = os.pipe()
                os.close(reading)
                streams[name] = stack.enter_context(os.fdopen(writing, "w"))
            for name, stream in streams.items():
                patch.setattr(sys, name, stream)
            with pytest.raises(SystemExit) as ended:
                main(list(map(str, words)))
        return ended.value.code, "" if closed else streams["stdout"].buffer.getvalue().decode(
            encoding
        )

    return run


@pytest.fixture
def audit(guard_file, model_name, correct, tmp_path, monkeypatch):
    monkeypatch.setitem(trials.EFFORTS, "quick", trials.Effort(2, 0.01))
    monkeypatch.chdir(tmp_path)
    write_folder(tmp_path / "in", correct[0][:2])
    return "audit", guard_file, "in", "--model", model_name, "--effort=quick", "--eps=40/255"


@pytest.mark.parametrize("name", USERS_FILES)
def test_a_users_file_is_never_replaced(command, guard, name, tmp_path):
    (path := tmp_path / name).write_bytes(USERS_FILES[name])
    for kind in [*SIGNATURES, "guard", "checkpoint"]:
        with pytest.raises(ValueError, match="will not be replaced"):
            check_replaceable(path, kind)
    with pytest.raises(ValueError, match="will not be replaced"):
        guard.save(path)
    # The model does not exist, so these messages show that the output is checked first.
    for words in [
        ("fit", "absent", tmp_path),
        ("recalibrate", "absent", tmp_path),
        ("harden", "absent", tmp_path, "--eps=1"),
        ("export", "absent"),
        ("train", "absent"),
        *[("audit", "absent", tmp_path, "--eps=1")] * name.endswith(("html", "json")),
    ]:
        result = command(*words, "-o", path)
        assert (result.exit_code, "will not be replaced" in result.stderr) == (2, True)
    assert path.read_bytes() == USERS_FILES[name]


def test_each_output_is_recognised_as_its_own_kind_only(command, audit, guard, tmp_path):
    report = meetsafe.audit(guard, "in", eps="40/255", effort="quick")
    for name in 2 * ["r.html", "r.json"]:
        report.save(name)
    meetsafe.export(guard, "g.onnx")
    about = {"paper": "P", "introduction": "", "scale": "smoke", "seed": 0, "departures": []}
    write_report(tmp_path, about, [Table("Misses by grey-box attack", "", ["a"], [["b"]])], [], {})
    kinds = {
        "r.html": "HTML report",
        "r.json": "JSON report",
        "g.onnx": "ONNX export",
        "report.html": "HTML reproduction",
        "results.json": "JSON reproduction",
        "tables.md": "Markdown reproduction",
    }
    for name, kind in kinds.items():
        check_replaceable(name, kind)
        for other in SIGNATURES.keys() - {kind}:
            with pytest.raises(ValueError, match="will not be replaced"):
                check_replaceable(name, other)
    (tmp_path / "index.html").write_bytes(USERS_FILES["index.html"])
    with pytest.raises(ValueError, match="will not be replaced"):
        report.save("index.html")


def test_an_empty_file_is_replaced_and_impossible_places_are_refused(guard, model, tmp_path):
    (empty := tmp_path / "empty").touch()
    guard.save(empty)
    assert meetsafe.load(empty, model).alarm_rate == guard.alarm_rate
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    for name in ["pipe", "loop", ".", "empty/g", "x" * 300, "new/" + "x" * 300 + "/g"]:
        with pytest.raises(ValueError, match=r"cannot|will not"):
            check_replaceable(tmp_path / name, "guard")
    assert {path.name for path in tmp_path.iterdir()} == {"empty", "pipe", "loop"}


def test_a_damaged_part_is_computed_again(tmp_path):
    run = Run(tmp_path, {}, 0, ALONE)
    run.path_for({}).write_bytes(b"cut short")
    assert run.cell({}, lambda seed: {"x": torch.ones(1)})["x"] == 1
    assert run.cell({}, lambda seed: {"x": torch.zeros(1)})["x"] == 1


@pytest.mark.parametrize(
    ("closed", "status"), [(["stdout"], 2), (["stderr"], 0), (["stdout", "stderr"], 2)]
)
def test_an_audit_into_a_closed_pipe_saves_its_report(run, audit, tmp_path, closed, status):
    assert run(*audit, "-o", "r.json", closed=closed)[0] == status
    assert "evasion" in json.loads((tmp_path / "r.json").read_text())
    assert not (tmp_path / ".meetsafe-audit").exists()


def test_finished_parts_stay_until_the_report_is_delivered(run, audit, tmp_path, monkeypatch):
    monkeypatch.setattr(meetsafe.Report, "to_html", lambda report: 1 / 0)
    for words, closed in [(["-o", "r.html"], []), ([], ["stdout"])]:
        assert run(*audit, *words, closed=closed)[0] == 2
        assert any((tmp_path / ".meetsafe-audit").iterdir())
    status, table = run(*audit, encoding="ascii")
    assert (status, "Wrong and accepted" in table) == (0, True)
    assert not (tmp_path / ".meetsafe-audit").exists()


def test_no_closed_pipe_gives_status_1(run, guard_file, model_name, tmp_path):
    write_folder(tmp_path, torch.rand(2, 1, 28, 28, generator=torch.Generator().manual_seed(0)))
    for words in [
        ["--help"],
        ["fit", "--help"],
        ["scan", guard_file, tmp_path, "--model", model_name],
    ]:
        assert run(*words, closed=["stdout"])[0] == 2
    assert run("fit", closed=["stderr"])[0] == 2


@pytest.mark.parametrize("encoding", ["cp1252", "ascii", "cp437"])
@pytest.mark.parametrize("form", ["table", "csv", "jsonl"])
def test_a_name_that_cannot_be_encoded_is_escaped(
    run, guard_file, model_name, fresh, tmp_path, encoding, form
):
    write_folder(tmp_path, fresh[:3], ["a.png", "b-写真.png", "c.png"])
    words = "scan", guard_file, tmp_path, "--model", model_name, "--format", form
    status, text = run(*words, encoding=encoding)
    assert status in {0, 1}
    assert "b-\\u5199\\u771f.png" in text
    assert "c.png" in text
