import numpy as np
import pytest
import torch
from helpers import fit, linear_net, scorer_of, smooth_images, write_folder

import meetsafe
from meetsafe.ops.margins import supports

SHAPE, NAMES = (3, 16, 16), ["ok", "fine", "weapon", "nudity"]


@pytest.fixture(scope="module")
def model():
    return linear_net(SHAPE, 4)


@pytest.fixture(scope="module", params=[False, True], ids=["alone", "sentinel"])
def guard(request, model):
    options = {"sentinel": model} if request.param else {}
    return fit(model, smooth_images(1200), class_names=NAMES, harmless=["OK", 1], **options)


def test_only_harmless_labels_are_flagged_and_the_rate_holds_among_them(guard):
    verdict = guard(smooth_images(4000, seed=1))
    harmless = verdict.label < 2
    assert guard.harmless == (0, 1) and 0.2 < harmless.float().mean() < 0.8
    assert not verdict.flagged[~harmless].any() and (verdict.p_value[~harmless] == 1).all()
    assert 0.06 < verdict.flagged[harmless].float().mean() < 0.14
    assert torch.equal(verdict.flagged, verdict.score > guard.threshold)


@pytest.mark.parametrize(
    ("count", "held_out"), [(40, 20), (77, 39), (98, 59), (118, 59), (119, 79)]
)
def test_few_harmless_images_are_divided_so_that_the_whole_rate_is_used(model, count, held_out):
    images = smooth_images(600)
    harmless = model(images).argmax(1) < 2
    images = torch.cat([images[harmless][:count], images[~harmless][:50]])
    guard = fit(model, images, 0.05, harmless=[0, 1])
    assert len(scorer_of(guard).calibration.scores) == held_out


def test_names_and_harmless_classes_survive_saving_and_recalibration(guard, model, tmp_path):
    guard.save(tmp_path / "guard.safetensors")
    images = smooth_images(3000, seed=2)
    sentinel = model if "sentinel" in guard(images[:1]).signals else None
    loaded = meetsafe.load(tmp_path / "guard.safetensors", model, sentinel=sentinel)
    assert (loaded.class_names, loaded.harmless) == (NAMES, (0, 1))
    assert torch.equal(loaded(images).flagged, guard(images).flagged)
    assert all(row["class_name"] == NAMES[row["label"]] for row in loaded.scan(images[:9]))
    verdict = loaded.recalibrate(smooth_images(1200, seed=3), 0.2)(images)
    assert 0.14 < verdict.flagged[verdict.label < 2].float().mean() < 0.26


def test_the_last_class_of_the_module_wins_exactly_when_flagged(guard, model):
    images = torch.cat([smooth_images(200, seed=4), torch.rand(50, *SHAPE)]).requires_grad_()
    logits, verdict = guard.as_module()(images), guard(images.detach())
    assert 0 < verdict.flagged.sum() < len(images)
    assert torch.equal(logits.argmax(1), verdict.label.where(~verdict.flagged, 4))
    torch.testing.assert_close(logits[:, :4], model(images))
    (gradient,) = torch.autograd.grad((logits[:, 4] - logits[:, :4].amax(1)).sum(), images)
    assert gradient.isfinite().all() and gradient[verdict.flagged].flatten(1).any(1).all()


def test_the_module_rejects_what_it_cannot_check_and_leaves_the_model_alone(guard, model):
    module = guard.as_module().train().half()
    assert not model.training and model[1].weight.dtype == torch.float32
    assert module(torch.full((1, *SHAPE), torch.nan)).argmax(1).item() == 4
    with pytest.raises(ValueError, match=r"shaped \(3, 16, 16\)"):
        module(torch.rand(1, 3, 8, 8))


def test_a_mix_up_among_harmless_classes_costs_no_support():
    found = supports(torch.tensor([[2.0, 2.0, -1.0]]), harmless=(0, 1))
    gap = 3 + np.log(2)
    torch.testing.assert_close(found, torch.tensor([[gap, gap, -gap]]).float())


@pytest.mark.parametrize("scale", [1, 30])
def test_the_support_for_a_harmless_class_is_its_log_odds_against_all_others(scale):
    logits = scale * torch.randn(50, 6, generator=torch.Generator().manual_seed(0))
    found = supports(logits.requires_grad_(), harmless=(2,))
    for column in range(6):
        others = [each for each in range(6) if each != column]
        expected = logits[:, column] - logits[:, others].logsumexp(1)
        torch.testing.assert_close(found[:, column], expected)
        gradients = (
            torch.autograd.grad(each.sum(), logits, retain_graph=True)[0]
            for each in (found[:, column], expected)
        )
        torch.testing.assert_close(*gradients)


def test_a_verdict_says_what_the_sentinel_saw(model):
    other, images = linear_net(SHAPE, 4, seed=1), smooth_images(200)
    with pytest.warns(meetsafe.MeetSafeWarning, match="gives the model's answer on only"):
        guard = fit(model, images, sentinel=other, class_names=NAMES)
    expected = other(images).argmax(1)
    assert torch.equal(guard(images).sentinel_label, expected)
    assert next(guard.scan(images))["sentinel_class_name"] == NAMES[expected[0]]
    assert fit(model, images)(images).sentinel_label is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"harmless": "ok"}, "give them all with class_names"),
        ({"harmless": "safe", "class_names": NAMES}, "the classes are ok, fine"),
        ({"harmless": range(4)}, "but not all"),
        ({"harmless": []}, "some of the classes"),
        ({"harmless": 7}, "from 0 to 3"),
        ({"class_names": NAMES[:3]}, "4 classes, but class_names has 3"),
        ({"class_names": "abcd"}, "a list of names"),
        ({"harmless": 0, "alarm_rate": 0.01}, "only images that the model gives a harmless label"),
    ],
)
def test_wrong_classes_are_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        fit(model, smooth_images(160), **options)


@pytest.mark.parametrize(("folders", "names"), [("abcd", list("abcd")), ("abdc", None)])
def test_class_folders_name_the_classes_only_in_the_models_order(model, tmp_path, folders, names):
    images = smooth_images(160)
    labels = model(images).argmax(1).tolist()
    write_folder(tmp_path, images, [f"{folders[y]}/{i}.png" for i, y in enumerate(labels)])
    with pytest.warns(meetsafe.MeetSafeWarning):
        assert fit(model, tmp_path).class_names == names
