"""Two CPU processes against one."""

import json
import re
import subprocess
import sys

import pytest
from helpers import ONE_THREAD, TORCHRUN, archive, write_folder


def one_and_two(words, folder):
    """Standard output without and with the launcher."""
    outputs = []
    for name, launcher in [("one", []), ("two", TORCHRUN)]:
        (folder / name).mkdir()
        done = subprocess.run(
            [sys.executable, *launcher, "-m", "meetsafe", *map(str, words)],
            cwd=folder / name,
            env=ONE_THREAD,
            capture_output=True,
            text=True,
        )
        assert done.stdout, done.stderr
        outputs.append(done.stdout)
    return outputs


def test_a_sharded_scan_gives_the_same_rows(guard_file, model_name, fresh, tmp_path):
    write_folder(tmp_path / "images", fresh[:50])[20].write_bytes(b"")
    words = ["scan", guard_file, tmp_path / "images", "--model", model_name, "--batch-size", 8]
    one, two = one_and_two([*words, "--format", "jsonl"], tmp_path)
    assert one == two
    assert len(one.splitlines()) == 50


def test_a_sharded_audit_gives_the_same_report(guard_file, model_name, fashion, tmp_path):
    words = ["audit", guard_file, archive(tmp_path / "x.npz", fashion, slice(-60, None))]
    words += ["--model", model_name, "--eps", "40/255", "--effort", "quick", "--count", 8]
    one, two = one_and_two([*words, "--batch-size", 5, "--format", "json"], tmp_path)
    assert json.loads(one) == json.loads(two)
    assert not any((tmp_path / "two").iterdir())


def test_data_parallel_training_matches_in_accuracy(fashion, tmp_path):
    words = ["train", archive(tmp_path / "train.npz", fashion, slice(3000)), "-o", "net"]
    words += ["--test", archive(tmp_path / "test.npz", fashion, slice(3000, None)), "--arch=vgg13"]
    words += ["--width=0.125", "--epochs=4", "--batch-size=64", "--lr=0.04", "--warmup=0.2"]
    one, two = (
        float(re.search(r"accuracy: (.*?)%", out)[1]) for out in one_and_two(words, tmp_path)
    )
    assert one > 65
    assert two == pytest.approx(one, abs=4)
