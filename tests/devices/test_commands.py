"""Every command runs on a GPU."""

import json
from dataclasses import replace

import pytest
import torch
from fastapi.testclient import TestClient
from helpers import archive, write_folder

from meetsafe.auditing.trials import EFFORTS, Effort
from meetsafe.cli import main
from meetsafe.cli.demo import run as demo
from meetsafe.models import assets
from meetsafe.papers.avila import scales as avila
from meetsafe.papers.stenhuis import scales as stenhuis

COVERED = {"train", "harden", "fit", "scan", "recalibrate", "attack", "audit", "serve", "export"}
COVERED |= {"compare", "demo", "reproduce"}


@pytest.fixture
def run(command):
    def checked(*words, statuses=(0,)):
        result = command(*words)
        assert result.exit_code in statuses, result.stderr
        return result

    return checked


def test_no_command_is_left_out():
    assert set(main.commands) == COVERED


def test_from_training_to_an_audit(gpu, run, fashion, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = fashion[0][:, :, ::3, ::3], fashion[1]
    for place, name in enumerate(["a.npz", "b.npz", "c.npz", "d.npz"]):
        archive(name, small, slice(60 * place, 60 * place + 60))
    on = f"--device={gpu.device}"
    sizes = "--epochs=1", "--batch-size=30", "--test=b.npz"
    run(
        "train", "a.npz", "-o", "base", "--arch=resnet18", "--width=0.06", "--regime=al", *sizes, on
    )
    run("train", "a.npz", "-o", "tuned", "--from=base", "--bayesian=last", *sizes, on)
    run("harden", "base", "a.npz", "-o", "robust", "--eps=8/255", "--epochs=1", "--width=0.1", on)
    run("fit", "tuned", "b.npz", "-o", "random", "--detector=bayes", "--alarm-rate=20%", on)
    run("fit", "base", "b.npz", "-o", "guard", "--sentinel=robust", "--alarm-rate=20%", on)
    run("recalibrate", "guard", "c.npz", "-o", "guard", "--force", on)
    run("attack", "base", "d.npz", "-o", "attacked", "--eps=8/255", "--set=steps=1", on)
    rows = run("scan", "guard", "attacked", "--format=jsonl", on, statuses=(0, 1)).stdout
    assert [0 < json.loads(row)["p_value"] <= 1 for row in rows.splitlines()] == [True] * 60
    run("audit", "guard", "d.npz", "--eps=8/255", "--effort=quick", "--count=1", "-o", "r.html", on)
    assert "Against an attacker" in (tmp_path / "r.html").read_text()
    assert gpu.convolved == {torch.float32}


def test_compare(gpu, run, fashion, model_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(EFFORTS, "quick", Effort(2, 0.02))
    archive("a.npz", fashion, slice(80))
    archive("b.npz", fashion, slice(80, 90))
    options = "--detectors=default,squeezing", "--eps=8/255", "--effort=quick", "--format=json"
    found = run("compare", model_name, "a.npz", "b.npz", *options, f"--device={gpu.device}").stdout
    assert [row["evaded"]["informed"]["total"] for row in json.loads(found)["ranking"]] == [2, 2]
    assert gpu.convolved


def test_serve(gpu, run, guard, guard_file, model_name, fresh, tmp_path, monkeypatch):
    image, replies = write_folder(tmp_path, fresh[:1])[0].read_bytes(), []

    def answer_once(server, sockets):
        with TestClient(server.config.app, base_url="http://localhost") as client:
            replies.extend(client.post("/v1/scan", files={"image": image}).json()["results"])

    monkeypatch.setattr("uvicorn.Server.run", answer_once)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    run("serve", guard_file, "--port=0", "--model", model_name, f"--device={gpu.device}")
    assert replies[0]["score"] == pytest.approx(float(guard(fresh[:1]).score), abs=1e-3)


def test_the_demo(cuda, run, fashion, tmp_path, monkeypatch):
    sizes = {"FITTED": 100, "ATTACKED": 8, "PURSUED": 1, "PURSUIT_STEPS": 1}
    monkeypatch.setitem(EFFORTS, "quick", Effort(1, 0.05))
    for name, size in sizes.items():
        monkeypatch.setattr(demo, name, size)
    monkeypatch.setattr(demo, "fashion_mnist", lambda: [part[:130] for part in fashion])
    monkeypatch.setattr(demo, "model", lambda: assets.model().cuda())
    run("demo", "-o", tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"report.html", "verdicts.png"}


@pytest.mark.parametrize("paper", ["meetsafe", "bayesian-layers"])
def test_reproduce(cuda, run, paper, tmp_path, monkeypatch):
    # Even the smoke scales are too slow here. Whole Bayesian networks have a test of their own.
    monkeypatch.setattr(stenhuis, "REGIMES", ["rce"])
    # The figures need every regime, and are drawn from stored results.
    monkeypatch.setattr("meetsafe.papers.stenhuis.run.figures", lambda *_: [])
    for name, (layers, *rest) in avila.VARIANTS.items():
        monkeypatch.setitem(avila.VARIANTS, name, (layers and "last", *rest))
    fewer = {"tuned": 16, "fitted": 40, "clean": 10, "attacked": 2}
    monkeypatch.setitem(avila.SCALES, "smoke", replace(avila.SMOKE, **fewer))
    run("reproduce", paper, "--scale=smoke", "-o", tmp_path)
    assert json.loads((tmp_path / "results.json").read_text())
    assert cuda.convolved


def test_export(gpu, run, guard_file, model_name, tmp_path):
    path = tmp_path / "guard.onnx"
    run("export", guard_file, "-o", path, "--model", model_name, f"--device={gpu.device}")
    assert path.stat().st_size > 0
    # ONNX Runtime has no convolution in float64.
    assert gpu.convolved == {torch.float32}
