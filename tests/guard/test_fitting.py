import pytest
import torch
from helpers import Wrapped, colour_net, fit, scorer_of, smooth_images, write_folder
from torch.utils.data import DataLoader, Dataset

import meetsafe
from meetsafe import MeetSafeWarning
from meetsafe.data.hashes import image_hashes
from meetsafe.data.images import ImageSet
from meetsafe.detection import base
from meetsafe.guard.split import parse_rate
from meetsafe.models import assets


def noisy(images, deviation=0.02):
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    return (images + deviation * noise).clamp(0, 1)


@pytest.mark.parametrize("options", [{}, {"detector": "meetsafe"}, {"backbone": assets.SENTINEL}])
def test_held_out_images_influence_nothing_but_their_scores(model, clean, options, monkeypatch):
    first = fit(model, clean[:200], **options)
    held_out = torch.isin(image_hashes(clean[:200]), scorer_of(first).calibration.held_out)
    read = ImageSet.__iter__

    def spoiled(images):
        """Batches in which each held-out image is replaced, once the split is made."""
        for rows, pixels in zip(images.batches(), read(images), strict=True):
            yield torch.where(held_out[rows.rows].view(-1, 1, 1, 1), noisy(pixels), pixels)

    monkeypatch.setattr(ImageSet, "__iter__", spoiled)
    second = fit(model, clean[:200], **options)
    assert scorer_of(first).detector.describe() == scorer_of(second).detector.describe()
    torch.testing.assert_close(
        scorer_of(first).state_dict(),
        scorer_of(second).state_dict(),
        rtol=0,
        atol=0,
    )
    assert not torch.equal(
        scorer_of(first).calibration.scores, scorer_of(second).calibration.scores
    )


def test_duplicates_and_order_change_nothing(model, clean):
    plain = fit(model, clean[:200])
    repeated = DataLoader(torch.cat([clean[:200], clean[:150]]), batch_size=64, shuffle=True)
    with pytest.warns(MeetSafeWarning, match="150 duplicate"):
        calibration = scorer_of(fit(model, repeated)).calibration
    assert torch.allclose(calibration.scores, scorer_of(plain).calibration.scores, atol=1e-4)
    both = torch.cat([calibration.learned, calibration.held_out])
    assert sorted(both.tolist()) == sorted(image_hashes(clean[:200]).tolist())


def test_fit_prints_the_interval_and_asks_for_unseen_images(model, clean, capsys):
    low, high = meetsafe.fit(model, clean[:200], "5%").alarm_interval
    printed = capsys.readouterr().err
    assert low < 0.05 < high
    assert f"95% interval {low:.2%} to {high:.2%}" in printed
    assert "never trained on" in printed


def test_too_few_images_for_the_rate(model, clean):
    with pytest.raises(ValueError, match=r"0\.1% needs at least 1019 .* there are 500"):
        fit(model, clean[:500], 0.001)


def test_rates_as_users_write_them():
    assert [parse_rate(rate) for rate in ("7%", " 0.07", "7 %", 0.07)] == [0.07] * 4
    for wrong in (5, 0, 1, "five", float("nan"), None):
        with pytest.raises(ValueError, match="5%"):
            parse_rate(wrong)


def test_near_chance_accuracy_and_absent_classes_are_reported(model, fashion):
    images, labels = (part[:300] for part in fashion)
    with pytest.warns(MeetSafeWarning, match="near chance"):
        fit(model, images, labels=(labels + 1) % 10)
    with pytest.warns(MeetSafeWarning, match="2 of the model's 10 classes have no image: 8, 9"):
        fit(model, images[labels < 8], labels=labels[labels < 8])


def test_a_broken_file_does_not_stop_the_fit(model, clean, tmp_path):
    write_folder(tmp_path, clean[:60])[7].write_bytes(b"broken")
    with pytest.warns(MeetSafeWarning, match=r"left out 1 unreadable: .*0007\.png"):
        calibration = scorer_of(fit(model, tmp_path)).calibration
    assert len(calibration.learned) + len(calibration.held_out) == 59


def test_fitting_streams_and_caps_what_it_keeps(monkeypatch):
    class Generated(Dataset):
        def __len__(self):
            return 3000

        def __getitem__(self, index):
            return smooth_images(1, size=(8, 8), seed=index)[0]

    monkeypatch.setattr(base, "MAX_MEMORISED_IMAGES", 200)
    monkeypatch.setattr(base, "MAX_HEAD_IMAGES", 100)
    net, sizes = colour_net(classes=1000), []
    net.register_forward_pre_hook(lambda module, inputs: sizes.append(len(inputs[0])))
    guard = fit(net, Generated(), detector="meetsafe", batch_size=50)
    assert max(sizes) == 50
    assert scorer_of(guard).detector.signals[0].references.shape == (200, 10)
    assert len(scorer_of(guard).calibration.scores) == 2700


@pytest.mark.parametrize(("detector", "noise"), [("default", 0.02), ("meetsafe", 0.1)])
@pytest.mark.parametrize("count", [90, 1200])
def test_recalibration_restores_the_rate_on_a_new_source(
    model, clean, fresh, detector, noise, count
):
    guard, source = fit(model, clean, detector=detector), noisy(fresh, noise)
    assert guard(source[1200:]).flagged.double().mean() > 0.3
    assert guard.recalibrate(source[:count], force=True) is guard
    low, high = guard.alarm_interval
    assert low - 0.03 < guard(source[1200:]).flagged.double().mean() < high + 0.03


def test_a_shifted_signal_does_not_drown_the_others_after_recalibration(
    model, clean, fresh, correct
):
    guard = fit(model, clean).recalibrate(noisy(fresh[500:1500]), force=True)
    result = meetsafe.attack(model, noisy(correct[0]), correct[1], "ddn")
    assert guard(result.images[result.distance > 0]).flagged.double().mean() > 0.8


def test_recalibration_never_uses_images_that_were_learned_from(model, clean):
    guard = fit(model, clean[:120])
    with pytest.warns(MeetSafeWarning, match="left out 60"):
        guard.recalibrate(clean[:120])
    assert not torch.isin(
        scorer_of(guard).calibration.held_out, scorer_of(guard).calibration.learned
    ).any()
    before = scorer_of(guard).calibration
    with pytest.raises(ValueError, match="at least 9 distinct"):
        guard.recalibrate(clean[200:205])
    assert scorer_of(guard).calibration is before


@pytest.mark.parametrize("detector", ["default", "meetsafe"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_image_without_finite_logits_gets_an_error(clean, model, detector, value):
    class Fails(Wrapped):
        def forward(self, images):
            return self.inner(images).masked_fill(images.mean((1, 2, 3))[:, None] > 0.99, value)

    net, images = Fails(model, None), torch.cat([clean[200:202], torch.ones(1, 1, 28, 28)])
    guard = fit(net, clean[:100], detector=detector)
    with pytest.raises(ValueError, match=r"image 2: .*NaN or infinite"):
        guard(images)
    assert [set(row) == {"file", "error"} for row in guard.scan(images)] == [False, False, True]
    with pytest.raises(ValueError, match="NaN or infinite"):
        fit(net, torch.cat([images, clean[:100]]), detector=detector)


@pytest.mark.parametrize("attacked", [150, 15])
def test_recalibration_refuses_to_learn_an_attack(model, clean, fresh, correct, attacked):
    guard = fit(model, clean[:600])
    few = (part[:attacked] for part in correct)
    images = torch.cat(
        [meetsafe.attack(model, *few, eps="25/255", steps=10).images, fresh[300:435]]
    )
    before = guard.threshold
    with pytest.raises(ValueError, match=r"pass the attack.*force=True"):
        guard.recalibrate(images)
    assert guard.threshold == before
    assert guard.recalibrate(images, force=True).threshold != before


def test_fit_prints_the_accuracy_when_there_are_labels(model, fashion, tmp_path):
    images, labels = (part[:200] for part in fashion)
    right = int((model(images).argmax(1) == labels).sum())
    fit(model, images, labels=labels).save(tmp_path / "guard")
    assert f"({right} of 200;" in meetsafe.load(tmp_path / "guard", model).summary()
    assert "accuracy" not in fit(model, images).summary()


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_nothing(model, clean, mode):
    expected = fit(model, clean[:100], detector="meetsafe")(clean[100:120]).score
    with mode():
        found = fit(model, clean[:100].clone(), detector="meetsafe")(clean[100:120]).score
    assert torch.equal(found, expected)
