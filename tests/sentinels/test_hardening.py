import itertools
import re
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    ONE_THREAD,
    TORCHRUN,
    archive,
    colour_net,
    fit,
    linear_net,
    scorer_of,
    smooth_images,
)
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import meetsafe
from meetsafe import MeetSafeWarning
from meetsafe.attacks.budget import Budget
from meetsafe.models.checkpoints import Checkpoint
from meetsafe.models.names import resolve_model
from meetsafe.sentinels.hardening import trainer
from meetsafe.sentinels.hardening.adversary import Adversary
from meetsafe.sentinels.hardening.job import parse_duration
from meetsafe.sentinels.hardening.muon import orthogonalised
from meetsafe.training import loop

BRIEF = {"eps": "16/255", "width": 0.125, "epochs": 6}


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("1h30m", 5400), (" 20 MIN ", 1200), (".5 hours", 1800), (7, 7)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["20", "", "0s", "-5m", "1h30", "500ms", "2 months", float("nan")])
def test_an_unclear_duration_is_refused(text):
    with pytest.raises(ValueError, match="with its unit"):
        parse_duration(text)


@given(st.integers(0, 999), st.integers(2, 12))
def test_orthogonalising_keeps_singular_vectors_and_evens_their_values(seed, rows):
    matrix = torch.randn(rows, 9 * rows, generator=torch.Generator().manual_seed(seed))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ orthogonalised(matrix) @ right.T
    assert torch.allclose(values, values.diag().diag(), atol=1e-3)
    assert ((values.diag() > 0.3) & (values.diag() < 2)).all()


def test_orthogonalising_evens_the_whole_range_of_singular_values():
    values = torch.logspace(-2.5, 0, 2000)
    pairs = torch.stack([values, (1 - values.square()).sqrt()], 1)
    evened = torch.stack([orthogonalised(pair.diag())[0, 0] for pair in pairs])
    assert 0.3 < evened.min() < evened.max() < 2


def test_it_learns_from_the_model_alone_and_fit_avoids_its_images(model, fresh, correct, tmp_path):
    before = [weight.clone() for weight in model.state_dict().values()]
    hardened = meetsafe.harden(model, fresh[300:], tmp_path / "sentinel", **BRIEF | {"epochs": 14})
    assert all(map(torch.equal, before, model.state_dict().values()))
    assert hardened.clean["value"] > 0.7
    attacks = [
        meetsafe.attack(each, *correct, eps="16/255", steps=10) for each in (model, hardened)
    ]
    assert attacks[1].success.float().mean() < 0.5 < 0.9 < attacks[0].success.float().mean()
    with pytest.warns(MeetSafeWarning, match="1,760 images that the sentinel trained on"):
        calibration = scorer_of(fit(model, fresh[300:], sentinel=hardened)).calibration
    assert len(calibration.learned) + len(calibration.held_out) == hardened.spared == 440


def test_it_resumes_to_the_same_weights(model, fresh, tmp_path, monkeypatch):
    job, save = {"images": fresh[:400], **BRIEF, "epochs": 8}, Checkpoint.save

    def killed(state, path):
        save(state, path)
        if state.step == 13:
            raise KeyboardInterrupt

    meetsafe.harden(model, path=tmp_path / "whole", **job)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "SAVE_EVERY_SECONDS", 0)
        patch.setattr(Checkpoint, "save", killed)
        meetsafe.harden(model, path=tmp_path / "resumed", **job)
    with pytest.warns(MeetSafeWarning, match="stopped at step 13 of 24"):
        resolve_model(tmp_path / "resumed")
    meetsafe.harden(model, path=tmp_path / "resumed", **job)
    whole, resumed = (Checkpoint.load(tmp_path / name) for name in ("whole", "resumed"))
    assert all(torch.equal(whole.weights[name], resumed.weights[name]) for name in whole.weights)
    assert not resumed.optimiser
    with pytest.raises(ValueError, match="other settings or data"):
        meetsafe.harden(model, path=tmp_path / "whole", **job | {"eps": "8/255"})


def test_the_clock_ends_it(model, fresh, tmp_path, monkeypatch):
    """Each look at the clock takes a second, and a step looks twice."""
    ticks = itertools.count(time.monotonic())
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    meetsafe.harden(model, fresh[:200], tmp_path / "sentinel", eps=0.1, width=0.125, time="100s")
    finished = Checkpoint.load(tmp_path / "sentinel")
    assert 40 < finished.step == finished.steps < 60


@pytest.mark.filterwarnings("ignore:the sentinel gives")
def test_large_images_are_shrunk_and_smoothing_is_remembered(tmp_path):
    images, job = smooth_images(160, size=(100, 128)), {"norm": "l2", "eps": 1, "epochs": 1}
    hardened = meetsafe.harden(
        colour_net(), images[:100], tmp_path / "s", smoothing=0.5, width=0.06, **job
    )
    assert resolve_model(hardened).geometry.shape == (3, 57, 72)
    for options in ({"smoothing": 0}, {"size": 40}):
        with pytest.warns(MeetSafeWarning, match="80 images that the sentinel trained on"):
            guard = fit(colour_net(), images, sentinel=hardened, **options)
    assert scorer_of(guard).sentinels[0].smoothing == 0.5


class Mismargining(nn.Module):
    """Right far from the clean image and wrong near it, as after catastrophic overfitting."""

    def forward(self, images):
        margin = ((images - 0.5).mean((1, 2, 3)) - 0.035).abs() - 0.03
        return torch.stack([margin, 0 * margin], 1)


@pytest.mark.parametrize(("steps", "least", "most"), [(1, 0, 2), (3, 1, 1)])
def test_only_a_single_step_may_leave_the_budget(steps, least, most):
    """A linear model's best change is eps along its weights' signs, after the random start."""
    net, images = linear_net((3, 16, 16), 2), torch.full((8, 3, 16, 16), 0.5)
    attacked = Adversary(Budget("linf", 0.1), steps=steps).attacked(
        net, images, torch.zeros(8).long()
    )
    signs = (net[1].weight[1] - net[1].weight[0]).sign()
    along = (attacked - images).flatten(1) * signs / 0.1
    assert (along.min().item(), along.max().item()) == pytest.approx((least, most), abs=0.01)


def test_catastrophic_overfitting_is_noticed():
    images, labels = torch.full((20, 1, 8, 8), 0.5), torch.zeros(20, dtype=torch.long)
    adversary = Adversary(Budget("l2", 0.8))
    assert adversary.finds_overfitting(Mismargining(), images, labels)
    net, images = linear_net((3, 16, 16), 2), smooth_images(50)
    assert not Adversary(Budget("l2", 0.1)).finds_overfitting(net, images, net(images).argmax(1))


@pytest.mark.parametrize(("seconds", "width"), [(1e-3, 0.25), (1e9, 1.5)])
def test_the_time_decides_the_width(tmp_path, seconds, width):
    images = smooth_images(60, size=(8, 8))
    meetsafe.harden(colour_net(), images, tmp_path / "s", eps="8/255", time=seconds, epochs=1)
    assert Checkpoint.load(tmp_path / "s").blueprint.width == width


def test_then_the_attack_takes_more_steps(model, fresh, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "STEPS_BETWEEN_CHECKS", 1)
    monkeypatch.setattr(Adversary, "finds_overfitting", lambda self, *batch: self.steps < 3)
    with pytest.warns(MeetSafeWarning, match="overfit its attack, so that now takes 3 steps"):
        meetsafe.harden(model, fresh[:100], tmp_path / "sentinel", **BRIEF)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [({"eps": None}, "needs a budget"), ({"smoothing": 0.1}, "l2"), ({"width": 0}, "above 0")],
)
def test_bad_settings_are_refused(model, fresh, tmp_path, wrong, message):
    with pytest.raises(ValueError, match=message):
        meetsafe.harden(model, fresh, tmp_path / "sentinel", **BRIEF | wrong)


def test_two_processes_harden_through_the_command(command, model_name, fashion, tmp_path):
    images, sentinel = archive(tmp_path / "x.npz", fashion, slice(1500)), tmp_path / "sentinel"
    words = [
        "harden",
        model_name,
        images,
        "--eps=8/255",
        "--epochs=5",
        "--width=0.25",
        "-o",
        sentinel,
    ]
    launch = [sys.executable, *TORCHRUN, "-m", "meetsafe", *words]
    done = subprocess.run(launch, env=ONE_THREAD, capture_output=True, text=True)
    assert done.stdout.count("Wrote") == 1, done.stderr
    assert float(re.search(r"answer on (.*?)%", done.stdout)[1]) > 55
    fitted = command("fit", model_name, images, "--sentinel", sentinel, "-o", tmp_path / "guard")
    assert "sentinel" in fitted.stdout
    assert command("scan", tmp_path / "guard", images, "--model", model_name).exit_code == 1
