"""The guard's faster copy of the model changes no answer."""

import copy

import pytest
import torch
from helpers import colour_net, fit, scorer_of, smooth_images
from torch import nn

import meetsafe
from meetsafe.models.classifier import packed, tuning


@pytest.fixture
def bfloat16(monkeypatch):
    monkeypatch.setattr(tuning, "has_bfloat16", lambda device: True)
    monkeypatch.setattr(tuning, "BFLOAT16_GUARD_WEIGHTS", 0)


def calls_of(model):
    sizes = []
    model.register_forward_pre_hook(lambda module, inputs: sizes.append(len(inputs[0])))
    return sizes


@pytest.mark.parametrize("name", ["default", "meetsafe"])
@pytest.mark.parametrize("count", [1, 300])
def test_it_scores_as_the_exact_guard_does(guards, model, fresh, tmp_path, name, count):
    guards[name].save(tmp_path / "guard")
    exact, fast = meetsafe.load(tmp_path / "guard", model, exact=True), guards[name]
    expected, found = exact(fresh[:count]), fast(fresh[:count])
    assert torch.equal(found.flagged, expected.flagged)
    assert torch.allclose(found.logits, model(fresh[:count]), atol=1e-4)
    assert torch.allclose(found.score, expected.score, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("exact", [False, True])
def test_only_an_exact_guard_runs_the_users_own_module(model, clean, fresh, exact):
    guard = fit(model, clean[:200], exact=exact)
    sizes = calls_of(model)
    guard(fresh[:8])
    assert sizes == [8, 8] * exact


def test_in_bfloat16_labels_and_flags_are_the_exact_ones(bfloat16, guard, model, correct, tmp_path):
    guard.save(tmp_path / "guard")
    coarse = meetsafe.load(tmp_path / "guard", model)
    exact = meetsafe.load(tmp_path / "guard", model, exact=True)
    few = correct[0][:16], correct[1][:16]
    on_the_boundary = meetsafe.attack(
        model, *few, "deepfool", quantise=False, overshoot=0.0, exact=True
    ).images
    at_the_threshold = meetsafe.attack(
        exact, *few, "adaptive", eps=0.2, exact=True, steps=20, queries=0, targets=1
    ).images
    images = torch.cat([correct[0][:100], on_the_boundary, at_the_threshold])
    found, expected = coarse(images), exact(images)
    assert 1e-3 < (found.logits - expected.logits).abs().max() < 0.5
    assert torch.equal(found.label, expected.label)
    assert torch.equal(found.flagged, expected.flagged)


def test_a_guard_of_format_1_stays_in_float32(bfloat16, model, fresh, request):
    guard = meetsafe.load(request.path.parents[1] / "fixtures/format-1-default.safetensors", model)
    assert torch.allclose(guard(fresh[:20]).logits, model(fresh[:20]), atol=1e-4)


def test_a_guard_that_has_run_can_be_copied(guard, fresh):
    scores = guard(fresh[:5]).score
    assert torch.equal(copy.deepcopy(guard)(fresh[:5]).score, scores)


def test_a_model_still_works_if_packing_fails(model, clean, fresh, monkeypatch):
    monkeypatch.setattr(packed.PackedConv, "__call__", lambda self, maps: maps.missing)
    assert torch.allclose(fit(model, clean[:100])(fresh[:5]).logits, model(fresh[:5]), atol=1e-4)


def test_a_model_that_cannot_be_copied_still_works(model, clean, fresh):
    model.stream = (n for n in range(3))
    assert torch.equal(fit(model, clean[:100])(fresh[:5]).logits, model(fresh[:5]))


@pytest.mark.parametrize("any_size", [False, True])
def test_large_images_get_a_smaller_view_if_the_model_takes_one(any_size):
    fixed = nn.Sequential(nn.AvgPool2d(40), nn.Flatten(), nn.Linear(48, 4))
    net = colour_net() if any_size else fixed
    net[-1].bias.data[0] = 50
    guard = fit(net, smooth_images(40, size=(160, 160)))
    view = scorer_of(guard).detector.describe()["signals"][2]["chosen_view"]
    assert view == ("mirror-shrink" if any_size else "mirror-shift")


@pytest.mark.parametrize("count", [1, 300])
def test_verdicts_are_ordinary_tensors(guard, fresh, count):
    verdict = guard(fresh[:count])
    assert not any(
        t.is_inference() for t in (verdict.score, verdict.label, *verdict.signals.values())
    )
