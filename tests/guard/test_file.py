import json
import os
from pathlib import Path

import pytest
import torch
from helpers import Wrapped, colour_net, fit, smooth_images
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import meetsafe
from meetsafe.guard.file import VERSION
from meetsafe.models.names import resolve_model
from meetsafe.support.storage import read_file, write_file

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def saved(guard, tmp_path):
    guard.save(path := tmp_path / "guard.safetensors")
    return path


@pytest.mark.parametrize("name", ["default", "meetsafe", "bayes"])
def test_files_of_format_1_score_as_they_did(model, fresh, name):
    verdict = meetsafe.load(FIXTURES / f"format-1-{name}.safetensors", model)(fresh[:10])
    expected = json.loads((FIXTURES / "format-1-scores.json").read_text())[name]
    assert verdict.score.tolist() == pytest.approx(expected, abs=1e-3, rel=1e-3)


def test_a_file_of_format_2_scores_as_it_did(model, fresh):
    path, expected = FIXTURES / "format-2-sentinel.safetensors", FIXTURES / "format-2-scores.json"
    sentinel = FIXTURES / "format-1-checkpoint.safetensors"
    scores = meetsafe.load(path, model, sentinel=sentinel)(fresh[:10]).score.tolist()
    assert scores == pytest.approx(json.loads(expected.read_text()), abs=1e-3, rel=1e-3)


def test_a_checkpoint_of_format_1_answers_as_it_did(fresh):
    network = resolve_model(FIXTURES / "format-1-checkpoint.safetensors", device="cpu").module
    expected = json.loads((FIXTURES / "format-1-scores.json").read_text())["checkpoint"]
    assert network(fresh[:1])[0].tolist() == pytest.approx(expected, abs=1e-4)


def test_a_newer_format_is_refused(saved, model):
    with safe_open(saved, "pt") as file:
        metadata = file.metadata() | {"format_version": "99"}
    save_file(load_file(saved), newer := saved.with_name("newer"), metadata)
    with pytest.raises(ValueError, match=r"version 99 is newer.*upgrade"):
        meetsafe.load(newer, model)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:50], "cut short"),
        (lambda data: data[:-9], "cut short"),
        (lambda data: b"file,label\n" * 9, "not a guard"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "damaged"),
        (lambda data: data.replace(b": 0.1,", b": 0.9,"), "damaged"),
    ],
)
def test_a_damaged_file_is_named(saved, model, damage, message):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(ValueError, match=f"guard.safetensors: .*{message}"):
        meetsafe.load(saved, model)


def test_weights_are_neither_read_as_a_guard_nor_overwritten_by_one(guard, model, tmp_path):
    save_file(model.state_dict(), path := tmp_path / "weights.safetensors")
    with pytest.raises(ValueError, match="not a MeetSafe guard"):
        meetsafe.load(path, model)
    with pytest.raises(ValueError, match="choose another name"):
        guard.save(path)
    assert load_file(path).keys() == model.state_dict().keys()


def test_another_model_is_refused(saved, model):
    assert meetsafe.load(saved, torch.nn.DataParallel(model)).alarm_rate == 0.1
    with pytest.raises(ValueError, match="same weights but gives other answers"):
        meetsafe.load(saved, Wrapped(model, torch.neg))
    model.head.bias.data[0] += 1e-4
    with pytest.raises(ValueError, match=r"another model.*fingerprint"):
        meetsafe.load(saved, model)


def test_a_guard_file_cannot_make_us_run_code(saved, tmp_path):
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    header, tensors = read_file(saved, "guard", VERSION)
    header["networks"][0]["name"] = f"{tmp_path}/code.py:f"
    write_file(saved, "guard", VERSION, header, tensors)
    with pytest.raises(ValueError, match="--model"):
        meetsafe.load(saved)
    assert not (tmp_path / "ran").exists()


def test_an_interrupted_save_keeps_the_old_file(saved, guards, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        guards["lrd"].save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_preprocessing_is_stored(tmp_path):
    images = smooth_images(60, size=(30, 20))
    guard = fit(colour_net(), images, mean=0.4, std=[0.1, 0.2, 0.3], size=(12, 14))
    guard.save(tmp_path / "guard")
    loaded = meetsafe.load(tmp_path / "guard", colour_net())
    assert torch.equal(loaded(images).score, guard(images).score)
