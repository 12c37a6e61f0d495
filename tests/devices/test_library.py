"""Every detector and attack gives the CPU's answers when the model and images are on a GPU."""

import pytest
import torch
from helpers import colour_net, fit, smooth_images, write_folder
from torch.utils.data import DataLoader, TensorDataset

import meetsafe
from meetsafe.attacks.field.common import OwnBudget
from meetsafe.attacks.registry import ATTACKS
from meetsafe.data.labels import classes_in
from meetsafe.data.sources import single_source
from meetsafe.detection.registry import DETECTORS

pytestmark = pytest.mark.filterwarnings("ignore::meetsafe.MeetSafeWarning")

IMAGES = smooth_images(140, size=(12, 12))
CLEAN, FRESH = IMAGES[:100], IMAGES[100:]
FEW = FRESH[:3]
LEAST_EFFORT = {"steps": 2, "queries": 2, "rounds": 1, "tries": 2, "targets": 1}
NORMALISED = {"mean": [0.4, 0.5, 0.6], "std": 0.25}


def net_on(gpu, seed=0):
    return colour_net(seed=seed).to(gpu.device)


@pytest.mark.parametrize("detector", DETECTORS)
def test_every_detector(gpu, detector, tmp_path):
    model, images = net_on(gpu), FRESH.to(gpu.device)
    guard = fit(model, CLEAN.to(gpu.device), detector=detector, **NORMALISED)
    verdict = guard(images)
    assert {verdict.score.device, verdict.flagged.device} == {gpu.device}
    guard.save(path := tmp_path / "guard")
    for other in (colour_net(), model):
        scores = meetsafe.load(path, other)(FRESH).score.tolist()
        assert scores == pytest.approx(verdict.score.tolist(), rel=1e-3, abs=1e-3)
    assert meetsafe.attack(guard, images[:2], eps="8/255", steps=1).images.device == gpu.device


@pytest.mark.parametrize("layers", ["all", "none"])
def test_the_other_bayesian_detectors(gpu, layers):
    guard = fit(net_on(gpu), CLEAN, detector="bayes", bayesian=layers, passes=2, posterior="mnf")
    assert meetsafe.attack(guard, FEW, eps="8/255", steps=1).images.isfinite().all()


@pytest.mark.parametrize("method", ATTACKS)
def test_every_attack(gpu, method):
    options = {name: v for name, v in LEAST_EFFORT.items() if name in ATTACKS.options(method)}
    if not issubclass(kind := ATTACKS[method], OwnBudget):
        options["eps"] = {"linf": "16/255", "l2": 1.0}[kind.norms[0]]
    labels, results = colour_net()(FEW).argmax(1), []
    for device in ("cpu", gpu.device):
        if method == "transfer":
            options["source"] = colour_net(seed=1).to(device)
        given = colour_net().to(device), FEW.to(device), labels.to(device)
        results.append(meetsafe.attack(*given, method, **options))
    expected, found = results
    assert found.images.device == gpu.device
    assert found.success.tolist() == expected.success.tolist()
    assert (found.images.cpu() - expected.images).abs().mean() < 1 / 255


def test_the_adaptive_attack_on_a_sentinel_toward_harmless_classes(gpu):
    guard = fit(net_on(gpu), CLEAN[:60].to(gpu.device), sentinel=net_on(gpu))
    options = {"eps": 0.5, "harmless": [1, 2], "steps": 2, "queries": 2}
    result = meetsafe.attack(guard, FEW.to(gpu.device), [0, 3, 1], "adaptive", **options)
    assert result.images.device == gpu.device
    assert torch.equal(result.images[2].cpu(), FEW[2])


@pytest.mark.parametrize("channel", ["jpeg:75", "resize:1", "size:16"])
def test_channels_and_targets(gpu, channel):
    target = torch.tensor(1).to(gpu.device)
    options = {"eps": "8/255", "steps": 1, "channel": channel, "target": target}
    assert meetsafe.attack(net_on(gpu), FEW.to(gpu.device), **options).images.shape == FEW.shape


def test_an_audit_with_a_certificate_and_a_report(gpu, tmp_path):
    model, images = net_on(gpu), FRESH.to(gpu.device)
    guard = fit(model, CLEAN[:60].to(gpu.device), sentinel=net_on(gpu), smoothing=0.5)
    options = {"norm": "l2", "eps": 0.3, "effort": "quick", "count": 1, "certify": True}
    report = meetsafe.audit(guard, images, model(images).argmax(1), **options)
    report.save(tmp_path / "report.html")
    assert report.to_dict()["certificate"]["bound"]["total"] > 0


def test_hardening(gpu, tmp_path):
    options = {"eps": "8/255", "epochs": 2, "width": 0.25, "sentinel_size": 8}
    hardened = meetsafe.harden(net_on(gpu), CLEAN.to(gpu.device), tmp_path / "sentinel", **options)
    guard = fit(net_on(gpu), IMAGES[100:].to(gpu.device), 0.2, sentinel=hardened)
    assert guard(FEW).signals["sentinel"].isfinite().all()


@pytest.mark.parametrize("batch_size", [None, 40])
def test_a_dataset_or_a_loader_with_labels_on_the_gpu(gpu, batch_size):
    labels = colour_net()(CLEAN).argmax(1)
    data = TensorDataset(CLEAN.to(gpu.device), labels.to(gpu.device))
    data = DataLoader(data, batch_size) if batch_size else data
    assert "100.0%" in fit(net_on(gpu), data).summary()
    numbered = (torch.arange(100) % 3).to(gpu.device)
    assert classes_in(single_source(data, 3), numbered).count == 3


def test_a_guard_follows_its_model_to_the_gpu_and_back(gpu):
    guard = fit(model := colour_net(), CLEAN, detector="meetsafe")
    expected = guard(FRESH).score
    for device in (gpu.device, "cpu"):
        model.to(device)
        assert torch.allclose(guard(FRESH).score, expected, atol=1e-3)
        assert torch.allclose(guard(FRESH.to(gpu.device)).score.cpu().double(), expected, atol=1e-3)


def test_a_smoothed_sentinel_draws_the_same_noise_for_the_same_file(cuda, tmp_path):
    guard = fit(model := colour_net(), CLEAN[:60], sentinel=model, smoothing=0.5, exact=True)
    files, levels = write_folder(tmp_path, FEW), (FEW * 255).round().byte()
    expected = guard(files).signals["sentinel"].tolist()
    model.cuda()
    for images in (files, levels.cuda()):
        assert guard(images).signals["sentinel"].tolist() == pytest.approx(expected, abs=1e-6)
    # A division by a plain number would have given other noise.
    other = guard(levels.cuda() / 255).signals["sentinel"].tolist()
    assert other != pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("against", ["model", "default", "meetsafe", "brisque-svm", "sentinel"])
def test_a_pgd_step_never_waits_for_the_gpu(cuda, against, norm):
    victim, options = net_on(cuda), NORMALISED
    if against != "model":
        parts = {"sentinel": net_on(cuda, 1)} if against == "sentinel" else {"detector": against}
        victim, options = fit(victim, CLEAN, **parts, **options), {}
    waits = []
    for steps in (1, 2, 12):
        cuda.waits.clear()
        # With no room to move, the checks after the last step are the same in every run.
        meetsafe.attack(victim, FEW.cuda(), norm=norm, eps=0, steps=steps, **options)
        waits.append(dict(cuda.waits))
    assert waits[1] == waits[2]
