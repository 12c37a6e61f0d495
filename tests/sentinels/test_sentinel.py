import shutil

import pytest
import torch
from helpers import (
    Wrapped,
    colour_net,
    fit,
    fit_as_own_sentinel,
    linear_net,
    scorer_of,
    smooth_images,
    task_on,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import nnls
from torch import nn

import meetsafe
from meetsafe import MeetSafeWarning
from meetsafe.attacks.adaptive import Adaptive
from meetsafe.attacks.budget import Budget
from meetsafe.models import assets
from meetsafe.models.names import resolve_model
from meetsafe.ops.margins import margin, supports
from meetsafe.ops.margins import margins as margins_of


@pytest.fixture
def sentinel():
    return resolve_model(assets.SENTINEL, device="cpu").module


@given(st.integers(0, 999), st.integers(2, 30))
def test_support_is_the_margin_less_a_share_of_the_height(seed, classes):
    logits = torch.randn(5, classes, generator=torch.Generator().manual_seed(seed)).round()
    margins = torch.stack([margin(logits, torch.full((5,), c)) for c in range(classes)], 1)
    field = logits.sort(descending=True).values[:, :10].mean(1, keepdim=True)
    assert torch.equal(margins_of(logits), margins)
    assert torch.allclose(supports(logits + 7), margins - 0.3 * (logits - field), atol=1e-5)


def test_the_sentinel_gets_most_of_the_alarm_rate(hardened, fresh, model):
    verdict = hardened(fresh)
    assert float(verdict.flagged.float().mean()) == pytest.approx(0.1, abs=0.03)
    assert verdict.fired.count("sentinel") > 0.6 * verdict.flagged.sum()
    assert torch.equal(verdict.label, model(fresh).argmax(1))


def test_it_resists_an_attacker_who_knows_the_guard(guard, hardened, correct):
    few, search = (
        (correct[0][:30], correct[1][:30]),
        {"eps": "16/255", "steps": 20, "queries": 20, "targets": 3},
    )
    before, after = (meetsafe.attack(g, *few, "adaptive", **search) for g in (guard, hardened))
    assert 0 < after.success.sum() < 0.7 * before.success.sum()
    verdict = hardened(after.images[after.success])
    assert not verdict.flagged.any()
    assert (verdict.label != few[1][after.success]).all()


@pytest.fixture(scope="module")
def linear():
    """A linear model that is its own sentinel, its guard, and labelled images to attack."""
    net, images = linear_net((3, 16, 16), 2), smooth_images(460) * 0.6 + 0.2
    guard = fit_as_own_sentinel(net, images[:400])
    return net, guard, images[400:], net(images[400:]).argmax(1)


def evaded(guard, images, labels, eps):
    search = {"norm": "l2", "eps": eps, "quantise": False, "queries": 0}
    return meetsafe.attack(guard, images, labels, "adaptive", **search).success


def room_and_reach(linear, eps):
    """With two classes, support is 0.85 of the margin, and that is linear in the image."""
    net, guard, images, labels = linear
    reach = eps * (net[1].weight[0] - net[1].weight[1]).norm()
    needed = scorer_of(guard).sentinels[0].needed_support(guard.threshold)
    return 0.85 * (margin(net(images), 1 - labels) + reach) - needed, reach


@pytest.mark.parametrize("eps", [0.25, 0.5])
def test_the_joint_attack_finds_what_a_linear_sentinel_allows(linear, eps):
    room, reach = room_and_reach(linear, eps)
    assert (room > 0.3 * reach).sum() > 50
    assert evaded(*linear[1:], eps)[room > 0.3 * reach].all()


def test_the_sentinel_alone_falls_exactly_where_it_can(linear):
    (_, guard, images, labels), (room, reach) = linear, room_and_reach(linear, 0.15)
    sentinel, budget = scorer_of(guard).sentinels[0], Budget("l2", 0.15, quantised=False)
    task = task_on(
        sentinel.objective(sentinel.needed_support(guard.threshold)), images, labels, budget
    )
    alone = task.confirmed(Adaptive(30, 0).attempt(task).images)
    assert 5 < (room > 0).sum() < 55
    assert alone[room > 0.01 * reach].all()
    assert not (alone | evaded(guard, images, labels, 0.15))[room < 0].any()


@pytest.mark.parametrize("eps", [0.1, 0.15])
def test_the_joint_attack_finds_every_evasion_that_a_quadratic_program_does(linear, eps):
    """The margin and the alarms on it are linear here, so the least change is a projection."""
    _, guard, images, labels = linear
    leaf = images.clone().requires_grad_()
    logits, alarms, _ = task_on(guard, images, labels, Budget("l2")).respond(leaf)
    excess = torch.stack([margin(logits, labels), *alarms[:, [1, 2, 4]].T], 1) + 0.01
    slopes = [torch.autograd.grad(e.sum(), leaf, retain_graph=True)[0].flatten(1) for e in excess.T]
    changes = []
    for rows, over in zip(torch.stack(slopes, 1).double(), excess.detach().double(), strict=True):
        # Lawson and Hanson's least-distance program.
        system, last = torch.cat([-rows.T, over[None]]), torch.eye(rows.shape[1] + 1).double()[-1]
        residual = system @ torch.tensor(nnls(system, last)[0]) - last
        changes.append(-residual[:-1] / residual[-1])
    least = torch.stack(changes).float()
    verdict = guard((images + least.view(images.shape)).clamp(0, 1))
    possible = (least.norm(dim=1) < 0.98 * eps) & ~verdict.flagged & (verdict.label != labels)
    assert 5 < possible.sum() < 55
    assert evaded(guard, images, labels, eps)[possible].all()


def test_a_target_is_honoured(hardened, correct):
    images, labels = (part[correct[1] != 6][:10] for part in correct)
    result = meetsafe.attack(
        hardened, images, labels, "adaptive", eps=0.3, target=6, steps=30, queries=0
    )
    assert result.success.any()
    assert (hardened(result.images[result.success]).label == 6).all()


@pytest.mark.parametrize("detector", ["meetsafe", "lid", "bayes"])
def test_any_detector_takes_one(model, clean, fresh, tmp_path, detector):
    guard = fit(model, clean[:600], detector=detector, sentinel=assets.SENTINEL)
    guard.save(tmp_path / "guard")
    verdict = guard(fresh[:400])
    assert verdict.fired.count("sentinel") > 0.4 * verdict.flagged.sum()
    loaded = meetsafe.load(tmp_path / "guard", model)
    assert torch.allclose(loaded(fresh[:9]).score, guard(fresh[:9]).score)


def test_it_is_bound_to_the_guard_file(model, sentinel, clean, fresh, tmp_path, guard_file):
    guard = fit(model, clean[:200], sentinel=sentinel)
    guard.save(path := tmp_path / "guard")
    assert torch.equal(
        meetsafe.load(path, model, sentinel=sentinel)(fresh).score, guard(fresh).score
    )
    with pytest.raises(ValueError, match=r"give its sentinel again \(--sentinel"):
        meetsafe.load(path, model)
    with pytest.raises(ValueError, match=r"another sentinel.*fingerprint"):
        meetsafe.load(path, model, sentinel=model)
    with pytest.raises(ValueError, match=r"another sentinel.*other answers"):
        meetsafe.load(path, model, sentinel=Wrapped(sentinel, torch.neg))
    with pytest.raises(ValueError, match="no sentinel"):
        meetsafe.load(guard_file, model, sentinel=sentinel)
    with torch.no_grad():
        sentinel.head.bias += 1
    with pytest.raises(ValueError, match="sentinel's weights changed"):
        guard(fresh[:1])


def test_a_checkpoint_is_remembered_until_it_is_gone(model, clean, tmp_path):
    moved = shutil.copy(assets.SENTINEL, tmp_path / "sentinel.safetensors")
    fit(model, clean[:100], sentinel=moved).save(tmp_path / "guard")
    assert scorer_of(meetsafe.load(tmp_path / "guard", model)).names[-1] == "sentinel"
    moved.unlink()
    with pytest.raises(ValueError, match=r"sentinel\.safetensors is gone"):
        meetsafe.load(tmp_path / "guard", model)


@pytest.mark.filterwarnings("ignore:the sentinel gives")
def test_it_works_at_its_own_size_channels_and_normalisation(tmp_path):
    images, sentinel = smooth_images(100), linear_net((1, 8, 8), 4)
    with pytest.raises(ValueError, match=r"the sentinel: .*--sentinel-size"):
        fit(colour_net(), images, sentinel=sentinel)
    guard = fit(colour_net(), images, sentinel=sentinel, sentinel_size=8, sentinel_std=0.5)
    guard.save(tmp_path / "guard")
    verdict = meetsafe.load(tmp_path / "guard", colour_net(), sentinel=sentinel)(images)
    grey = torch.einsum("nchw,c->nhw", images, torch.tensor([0.299, 0.587, 0.114]))[:, None]
    small = nn.functional.interpolate(grey, 8, mode="bilinear", antialias=True)
    expected = -supports(sentinel(2 * small)).gather(1, verdict.label[:, None])[:, 0]
    assert torch.allclose(verdict.signals["sentinel"].float(), expected, atol=1e-3)


def test_a_sentinel_that_does_not_belong_is_noticed(model, sentinel, clean):
    with pytest.raises(ValueError, match="has 3 classes and the model 10"):
        fit(model, clean[:100], sentinel=linear_net((1, 28, 28), 3))
    with pytest.warns(MeetSafeWarning, match="check its class order"):
        fit(model, clean[:100], sentinel=Wrapped(sentinel, lambda logits: logits.roll(1, 1)))
    with pytest.raises(ValueError, match="smoothing goes with a sentinel"):
        fit(model, clean[:100], smoothing=0.1)


def test_recalibration_shares_a_new_rate(model, clean, fresh):
    guard = fit(model, clean[:400], sentinel=assets.SENTINEL).recalibrate(fresh[:1500], "3%")
    verdict = guard(fresh[1500:])
    assert float(verdict.flagged.float().mean()) == pytest.approx(0.03, abs=0.02)
    assert verdict.fired.count("sentinel") > 0.4 * verdict.flagged.sum()


def test_the_summary_names_the_attacker(guard, hardened):
    assert "meetsafe harden" in guard.summary()
    assert "or who knows the guard, is resisted" in hardened.summary()
