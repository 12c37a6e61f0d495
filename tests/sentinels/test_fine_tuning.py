"""Hardening from a pretrained backbone, for harmless classes, and what `harden` says it made."""

import shutil
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
import torch
from helpers import classifier_of, colour_net, fit, linear_net, smooth_images
from timm.models._hub import save_for_hf
from torch import nn

import meetsafe
from meetsafe.api import hardening
from meetsafe.attacks.budget import Budget
from meetsafe.data.sources import single_source
from meetsafe.models.checkpoints import Checkpoint
from meetsafe.ops.rates import rate
from meetsafe.ops.resampling import resampled
from meetsafe.sentinels.hardening import from_backbone
from meetsafe.sentinels.hardening.adversary import Adversary
from meetsafe.sentinels.hardening.assessment import Trial, trial
from meetsafe.sentinels.hardening.hardened import Hardened
from meetsafe.sentinels.hardening.job import Hardening
from meetsafe.sentinels.robust import USUAL_SHARE
from meetsafe.training import loop

BRIEF = {"eps": "2/255", "sentinel_size": 32, "time": "30s", "epochs": 3}


class Hue(nn.Module):
    """Names the brightest channel, which no small change can alter on these images."""

    def forward(self, images):
        return 30 * images.mean((2, 3))


def tinted(count, side, seed=0):
    tint = nn.functional.one_hot(torch.arange(count) % 3)[..., None, None]
    return (
        (0.6 * smooth_images(count, size=(side, side), seed=seed) + 0.3 * tint) * 255
    ).round() / 255


def saved(path, name, **model_args):
    torch.manual_seed(0)
    network = timm.create_model(name, **model_args)
    save_for_hf(network, path, model_args=model_args, safe_serialization=True)
    return path


@pytest.fixture(scope="module")
def transformer(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("vit"), "test_vit")


@pytest.mark.parametrize(("name", "side"), [("test_vit", 96), ("test_efficientnet", 24)])
def test_a_fine_tuned_backbone_guards_without_its_download(tmp_path, name, side):
    folder, images = saved(tmp_path / "backbone", name), tinted(250, side)
    hardened = meetsafe.harden(Hue(), images, tmp_path / "s", backbone=folder, **BRIEF)
    assert f"timm:{name} at 32x32" in repr(hardened)
    assert hardened.is_useful and hardened.clean["value"] > 0.9
    shutil.rmtree(folder)
    with pytest.warns(meetsafe.MeetSafeWarning, match="200 images that the sentinel trained on"):
        guard = fit(Hue(), images, sentinel=hardened)
    guard.save(tmp_path / "guard")
    verdict = meetsafe.load(tmp_path / "guard", Hue())(tinted(30, side, seed=1))
    assert (verdict.sentinel_label == verdict.label).float().mean() > 0.9


def test_fine_tuning_resumes_to_the_same_weights(transformer, tmp_path, monkeypatch):
    job = {"images": tinted(80, 96), "backbone": transformer, "harmless": 0, **BRIEF, "epochs": 6}
    save = Checkpoint.save

    def killed(state, path):
        save(state, path)
        if state.step == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(from_backbone.Plan, "attack_steps", lambda plan, images: 2)
    meetsafe.harden(Hue(), path=tmp_path / "whole", **job)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "SAVE_EVERY_SECONDS", 0)
        patch.setattr(Checkpoint, "save", killed)
        meetsafe.harden(Hue(), path=tmp_path / "resumed", **job)
    halfway = Checkpoint.load(tmp_path / "resumed").weights
    meetsafe.harden(Hue(), path=tmp_path / "resumed", **job)
    whole, resumed = (Checkpoint.load(tmp_path / name).weights for name in ("whole", "resumed"))
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)
    assert not torch.equal(whole["body.pos_embed"], halfway["body.pos_embed"])
    with pytest.raises(ValueError, match="other settings or data"):
        meetsafe.harden(Hue(), path=tmp_path / "whole", **job | {"harmless": 1})


@pytest.mark.parametrize(("epochs", "steps"), [(1, 1), (11, 1), (12, 2), (17, 3), (500, 4)])
def test_time_beyond_eight_epochs_buys_a_longer_attack(epochs, steps):
    """With one step an image costs 5 passes, and each further step costs 2 more."""
    assert from_backbone.Plan(None, (96, 96), 100 * epochs).attack_steps(100) == steps


@pytest.mark.parametrize(("speed", "side"), [(0.1, 96), (19, 112), (1e6, 128)])
def test_photos_get_a_backbone_at_the_size_that_the_time_allows(
    transformer, tmp_path, monkeypatch, speed, side
):
    """27 seconds allow 380 images at 112 pixels and 290 at 128, where 260 and 340 are wanted."""
    monkeypatch.setattr(from_backbone, "TO_HARDEN", [transformer])
    monkeypatch.setattr(from_backbone.Plan, "_speed", lambda *_: speed)
    now = time.monotonic()
    monkeypatch.setattr(hardening, "monotonic", lambda: now)
    monkeypatch.setattr(from_backbone, "time", SimpleNamespace(monotonic=hardening.monotonic))
    meetsafe.harden(Hue(), tinted(60, 130), tmp_path / "s", eps="2/255", time="30s", epochs=1)
    assert Checkpoint.load(tmp_path / "s").blueprint.size == [side, side]


@pytest.mark.parametrize(
    ("side", "change", "has_backbone"),
    [
        (32, {}, True),
        (24, {}, False),
        (32, {"time": "29m"}, False),
        (32, {"norm": "linf", "eps": "2/255"}, False),
        (32, {"smoothing": 0.1}, False),
        (32, {"width": 0.1}, False),
        (32, {"sentinel_size": 16}, False),
    ],
)
def test_small_images_get_a_backbone_in_a_long_l2_job(
    tmp_path, monkeypatch, side, change, has_backbone
):
    monkeypatch.setattr(hardening, "run_hardening", lambda teacher, images, job, *_: job)
    options = {"norm": "l2", "eps": 0.5} | change
    job = meetsafe.harden(Hue(), tinted(60, side), tmp_path / "s", **options)
    assert job.backbone == ("auto" if has_backbone else None)


def test_a_job_that_began_without_a_backbone_goes_on_without_one(tmp_path):
    job = {"eps": "2/255", "epochs": 1, "time": 1}
    meetsafe.harden(Hue(), tinted(60, 96), tmp_path / "s", backbone=None, **job)
    assert "a new network" in repr(meetsafe.harden(Hue(), tinted(60, 96), tmp_path / "s", **job))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": colour_net()}, "not a module"),
        ({"backbone": "timm:test_vit", "width": 1}, "only one of the two"),
        ({"harmless": 2, "width": 0.1}, "calls none of the images harmless"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, options, message):
    images = tinted(120, 16)[torch.arange(120) % 3 < 2]
    with pytest.raises(ValueError, match=message):
        meetsafe.harden(Hue(), images, tmp_path / "s", eps="2/255", **options)


def test_a_backbone_that_its_name_does_not_rebuild_is_refused(tmp_path):
    folder = saved(tmp_path / "odd", "test_vit", depth=1)
    with pytest.raises(ValueError, match="cannot be built as timm's test_vit"):
        meetsafe.harden(Hue(), tinted(60, 32), tmp_path / "s", backbone=folder, **BRIEF)


def test_training_attacks_only_what_survives_shrinking():
    """For a linear network, the best change follows the signs of the weights at the full size."""
    net, images = linear_net((3, 8, 8), 2), torch.full((2, 3, 8, 8), 0.5)
    adversary = Adversary(Budget("linf", 0.1), steps=3, size=(16, 16))
    large = torch.zeros(1, 3, 16, 16, requires_grad=True)
    logits = net(resampled(large, (3, 8, 8)))
    (gradient,) = torch.autograd.grad(logits[0, 1] - logits[0, 0], large)
    expected = images + resampled(0.1 * gradient.sign(), (3, 8, 8))
    torch.testing.assert_close(adversary.attacked(net, images, torch.zeros(2).long()), expected)


def test_only_attacks_toward_harmless_classes_are_trained_against():
    net, images = linear_net((3, 8, 8), 2), torch.full((3, 3, 8, 8), 0.5)
    adversary = Adversary(Budget("linf", 0.1), steps=3, harmless=(1,))
    changes = adversary.attacked(net, images, torch.tensor([1, 0, 1])) - images
    toward = 0.1 * (net[1].weight[1] - net[1].weight[0]).sign()
    torch.testing.assert_close(changes.flatten(1), toward.expand(3, -1))


@pytest.mark.parametrize("harmless", [(), (1,)])
def test_the_closing_test_finds_a_linear_networks_worst_case(harmless):
    """With two classes, the support is a share of the margin, and eps moves that by eps * |w|."""
    net, images = linear_net((3, 16, 16), 2), 0.25 + smooth_images(200) / 2
    classifier, margins = classifier_of(net, images), net(images).diff(dim=1)[:, 0].detach()
    job, labels = Hardening(Budget("linf", 1 / 255), 1, harmless=harmless), (margins > 0).long()
    found = trial(classifier, classifier.images(single_source(images, 3)), labels, job, 200)
    reach = net[1].weight.detach().diff(dim=0).abs().sum() / 255
    clean, attacked = (margins[labels == 1], margins[labels == 0]) if harmless else (margins,) * 2
    share = 1.0 if harmless else 0.85
    torch.testing.assert_close(found.wrong, share * (reach - attacked.abs()), atol=1e-3, rtol=0)
    passed = reach - attacked.abs() >= clean.abs().quantile(0.093)
    assert 0 < found.evasion()[0.1]["count"] == passed.sum() < len(attacked)


@pytest.mark.parametrize("count", [50, 100, 500])
def test_the_expected_evasion_has_an_interval_that_covers_the_threshold_too(count):
    """Clean supports are uniform on (0, 1) and attacked ones on (0, 0.08)."""
    generator, covered, truth = torch.Generator().manual_seed(0), 0, 1 - 0.05 * USUAL_SHARE / 0.08
    for _ in range(200):
        clean, wrong = torch.rand(count + 90, generator=generator).split([count, 90])
        found = Trial(clean, clean > 0, 0.08 * wrong, wrong > 0).evasion()[0.05]
        covered += found["low"] <= truth <= found["high"]
    assert covered >= 190
    assert count < 500 or found["high"] - found["low"] < 0.8


def test_it_recommends_only_a_useful_sentinel_and_says_what_would_help():
    def share(percent):
        return rate(torch.arange(100) < percent)

    evasion, baseline = {0.05: share(30), 0.2: share(10)}, {0.05: share(100), 0.2: share(99)}
    good = Hardened(
        Path("s"),
        Budget("l2", 1),
        100,
        share(95),
        share(60),
        "x",
        0.5,
        evasion,
        baseline,
        share(65),
        100,
    )
    assert good.is_useful and "More time would help most" in repr(good)
    assert "at a 5% alarm rate, 30.0%" in repr(good) and "model alone, 100%" in repr(good)
    assert replace(good, attacked_in_training=share(90)).needs == "images"
    vague = replace(good, evasion=evasion | {0.05: share(0) | {"high": 1.0}})
    assert "at a 5% alarm rate, unknown" in repr(vague) and vague.needs == "images"
    assert "More images would help most, here and in `fit`" in repr(vague)
    for change in ({"commonest": 0.96}, {"evasion": evasion | {0.05: share(96)}}, {"evasion": {}}):
        assert "Do not use this sentinel" in repr(replace(good, **change))
