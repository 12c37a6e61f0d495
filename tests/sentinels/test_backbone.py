"""The sentinel that `fit` builds from a pretrained network."""

import shutil

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from helpers import Wrapped, colour_net, fit, scorer_of, smooth_images, write_folder
from hypothesis import given
from hypothesis import strategies as st
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from timm.models._hub import save_for_hf
from torch import nn

import meetsafe
from meetsafe.models import assets, backbones
from meetsafe.ops.kernel_ridge import fit_ridge, kernel

PHOTOS = smooth_images(50, size=(96, 96))
GROUPS = [[0, 2, 4, 6], [1, 3], [5, 7, 9], [8]]


def pooled(logits):
    return torch.stack([logits[:, group].logsumexp(1) for group in GROUPS], 1)


@pytest.fixture(scope="module")
def few_classes():
    return Wrapped(assets.model(), pooled)


@pytest.fixture(scope="module")
def backed(few_classes, clean):
    """The bundled sentinel has other classes than this model, so a head must be learned."""
    return fit(few_classes, clean[:800], backbone=assets.SENTINEL)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny transformer, saved as timm saves a model for the hub."""
    torch.manual_seed(0)
    shape = {"depth": 1, "embed_dim": 12}
    network, path = timm.create_model("vit_tiny_patch16_224", **shape), tmp_path_factory.mktemp("v")
    save_for_hf(network, path, model_args=shape, safe_serialization=True)
    return path


@given(st.integers(0, 999), st.sampled_from([0.01, 0.3]))
def test_ridge_and_its_left_out_predictions_match_scikit_learn(seed, penalty):
    generator = torch.Generator().manual_seed(seed)
    points = nn.functional.normalize(torch.randn(12, 5, generator=generator).double())
    targets = torch.randn(8, 3, generator=generator).double()
    weights, left_out = fit_ridge(points[:8], targets, [penalty])
    oracle = KernelRidge(penalty, kernel="rbf", gamma=0.5)
    expected = oracle.fit(points[:8], targets).predict(points[8:])
    assert np.allclose(kernel(points[8:], points[:8]) @ weights, expected)
    arrays = points[:8].numpy(), targets.numpy()
    assert np.allclose(left_out, cross_val_predict(oracle, *arrays, cv=LeaveOneOut()))


def test_it_catches_field_attacks_that_the_signals_miss(backed, few_classes, clean, fresh):
    with pytest.warns(meetsafe.MeetSafeWarning, match="no labels"):
        result = meetsafe.attack(few_classes, fresh[:400], None, "smooth", eps="24/255")
    without, with_it = (
        guard(result.images[result.success]).flagged.double().mean()
        for guard in (fit(few_classes, clean[:800]), backed)
    )
    assert with_it > max(0.8, without + 0.1)
    assert float(backed(fresh).flagged.double().mean()) == pytest.approx(0.1, abs=0.04)


def test_the_summary_reports_agreement_on_images_that_the_head_has_not_seen(
    backed, few_classes, fresh
):
    sentinel = scorer_of(backed).sentinels[0]
    believed = -backed(fresh).signals["backbone"]
    assert sentinel.agreement == pytest.approx(float((believed > 0.5).double().mean()), abs=0.04)
    assert f"answer on {sentinel.agreement:.0%} of clean images" in backed.summary()
    assert "Caught in a quick trial: FGSM" in backed.summary()


def test_a_backbone_over_the_same_classes_needs_no_head(model, clean):
    twin = Wrapped(assets.model(), lambda logits: logits / 2)
    (sentinel,) = scorer_of(fit(model, clean[:40], backbone=twin)).sentinels
    assert (sentinel.agreement, len(sentinel.references)) == (1, 0)


def test_a_useless_backbone_is_dropped_and_the_summary_says_so(model, clean):
    torch.manual_seed(0)
    blind = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, 8))
    guard = fit(model, clean[:800], backbone=blind)
    assert not scorer_of(guard).sentinels
    assert "others miss: " in guard.summary()
    assert "backbone, backbone-drop." in guard.summary()


def test_it_is_saved_recalibrated_exported_and_attacked(backed, few_classes, fresh, tmp_path):
    backed.save(tmp_path / "guard")
    guard = meetsafe.load(tmp_path / "guard", few_classes)
    assert torch.equal(guard(fresh[:50]).score, backed(fresh[:50]).score)
    assert guard.summary() == backed.summary()
    flagged = guard.recalibrate(fresh[:1000], "3%")(fresh[1000:]).flagged
    assert float(flagged.double().mean()) == pytest.approx(0.03, abs=0.02)
    meetsafe.export(guard, tmp_path / "guard.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "guard.onnx")
    (score,) = session.run(["score"], {"images": fresh[:200].numpy()})
    assert np.allclose(score, guard(fresh[:200]).score, atol=5e-3, rtol=5e-3)
    labels, search = guard(fresh[:8]).label, {"eps": "100/255", "steps": 20, "queries": 0}
    assert meetsafe.attack(guard, fresh[:8], labels, "adaptive", **search).success.sum() >= 6


def test_it_stands_beside_robust_sentinels(model, clean, fresh, tmp_path):
    twin, other = assets.model(), assets.model()
    guard = fit(model, clean[:40], backbone=twin, sentinel=[assets.SENTINEL, other])
    assert list(guard(fresh[:2]).signals)[-4:] == [
        *("sentinel", "sentinel-2", "backbone", "backbone-drop")
    ]
    guard.save(path := tmp_path / "guard")
    with pytest.raises(ValueError, match=r"give its backbone again \(--backbone\)"):
        meetsafe.load(path, model, sentinel=[None, other])
    loaded = meetsafe.load(path, model, sentinel=[None, other], backbone=twin)
    assert torch.equal(loaded(fresh[:9]).score, guard(fresh[:9]).score)


def test_only_the_default_detector_on_photos_asks_for_one(monkeypatch):
    monkeypatch.setattr(backbones, "TRANSFORMER", "timm:no_such_network")
    with pytest.raises(ValueError, match=r"backbone is not available.*folder.*--backbone none"):
        fit(colour_net(), PHOTOS, backbone="auto")
    for images, detector in [(PHOTOS[..., :95], "default"), (PHOTOS, "squeezing")]:
        assert not scorer_of(
            fit(colour_net(), images, backbone="auto", detector=detector)
        ).sentinels


def test_the_backbone_is_of_another_family_than_the_model():
    vit = timm.models.VisionTransformer(16, 4, embed_dim=12, depth=1, num_heads=2)
    assert backbones.unlike(vit) == backbones.CONVOLUTIONAL
    assert backbones.unlike(timm.create_model("test_convnext")) == backbones.TRANSFORMER


def test_a_local_folder_works_through_the_commands(command, folder, tmp_path):
    write_folder(tmp_path / "photos", PHOTOS)
    (tmp_path / "net.py").write_text("from helpers import colour_net")
    name, path, copy = f"{tmp_path}/net.py:colour_net", tmp_path / "guard", tmp_path / "copy"
    shutil.copytree(folder, copy)
    fitted = command("fit", name, tmp_path / "photos", "-o", path, "--backbone", copy)
    assert "backbone-drop" in fitted.stdout.splitlines()[0]
    scan = "scan", path, tmp_path / "photos", "--model", name, "--format", "jsonl"
    before = command(*scan)
    shutil.rmtree(copy)
    assert "backbone is not available" in command(*scan).stderr
    assert command(*scan, "--backbone", folder).stdout == before.stdout != ""
    bare = command("fit", name, tmp_path / "photos", "-o", path, "--backbone", "none")
    assert "backbone" not in bare.stdout.splitlines()[0]


def test_a_transformer_with_fewer_patches_answers_as_timm_does(folder):
    ours = backbones.load_backbone(folder, "cpu")
    theirs = timm.create_model(f"local-dir:{folder}", pretrained=True, img_size=160).eval()
    images = smooth_images(2, size=(160, 160))
    assert ours.takes == (3, 160, 160)
    assert torch.allclose(ours.module.eval()(images), theirs(images), atol=1e-3)
