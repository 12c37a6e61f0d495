"""What holds for every registered detector."""

import pytest
import torch
from helpers import Wrapped, colour_net, fit, scorer_of, smooth_images
from scipy.stats import betabinom
from sklearn.metrics import roc_auc_score

import meetsafe
from meetsafe.detection.registry import DETECTORS
from meetsafe.guard.core import judge_of
from meetsafe.guard.objective import Guarded
from meetsafe.models import assets
from meetsafe.models.classifier import EXACT
from meetsafe.ops.conformal import alarm_ranks

every_detector = pytest.mark.parametrize("name", DETECTORS)


@pytest.fixture(scope="module")
def attacked(correct):
    results = {
        method: meetsafe.attack(assets.model(), *correct, method, eps=eps)
        for method, eps in [("fgsm", "25/255"), ("pgd", "25/255"), ("ddn", None)]
    }
    return {method: result.images[result.success] for method, result in results.items()}


def auroc(guard, clean, attacked):
    scores = torch.cat([guard(clean).score, guard(attacked).score])
    return roc_auc_score([0] * len(clean) + [1] * len(attacked), scores)


@every_detector
def test_false_alarms_are_within_sampling_error(guards, fresh, name):
    verdict, held_out = guards[name](fresh), len(scorer_of(guards[name]).calibration.scores)
    assert torch.equal(verdict.flagged, verdict.p_value <= 0.1)
    for rate in (0.01, 0.05, 0.1):
        ranks = alarm_ranks(rate, held_out)
        low, high = betabinom(len(fresh), ranks, held_out + 1 - ranks).interval(0.999)
        assert low <= (verdict.p_value <= rate).sum() <= high


@every_detector
def test_the_label_is_the_models_own(guards, model, attacked, name):
    images = attacked["ddn"]
    assert torch.equal(guards[name](images).label, model(images).argmax(1))


@every_detector
def test_a_score_is_the_same_alone_and_in_any_batch(guards, fresh, name):
    alone = torch.cat([guards[name](image).score for image in fresh[:20]])
    assert torch.allclose(alone, guards[name](fresh[:300]).score[:20], atol=1e-3, rtol=1e-3)


@every_detector
def test_a_saved_guard_scores_the_same(guards, model, fresh, name, tmp_path):
    guards[name].save(tmp_path / "guard.safetensors")
    before, after = (
        guards[name](fresh[:99]),
        meetsafe.load(tmp_path / "guard.safetensors", model)(fresh[:99]),
    )
    assert torch.equal(before.score, after.score)
    assert torch.equal(before.p_value, after.p_value)


@every_detector
def test_alarms_are_differentiable_and_agree_with_the_verdict(guards, fresh, name):
    images = fresh[:100].clone().requires_grad_()
    alarms = Guarded(judge_of(guards[name])).respond(images, lambda z: z.argmax(1), EXACT).alarms
    assert torch.equal((alarms > 0).any(1), guards[name](fresh[:100]).flagged)
    (gradient,) = torch.autograd.grad(alarms.sum(), images)
    assert gradient.isfinite().all()
    assert (gradient[(alarms > 0).any(1)].flatten(1).abs().amax(1) > 0).all()


@every_detector
def test_the_fewest_images_that_are_asked_for_suffice(name):
    fewest = DETECTORS.make(name).image_range[0] + 9
    assert (
        fit(colour_net(), smooth_images(fewest), detector=name)(smooth_images(5))
        .score.isfinite()
        .all()
    )
    with pytest.raises(ValueError, match=f"at least {fewest} distinct.*there are {fewest - 1}"):
        fit(colour_net(), smooth_images(fewest - 1), detector=name)


@pytest.mark.parametrize(
    ("name", "method", "least"),
    [
        ("lrd", "pgd", 0.6),
        ("squeezing", "ddn", 0.8),
        ("whitening", "fgsm", 0.7),
        ("meetsafe", "pgd", 0.8),
    ],
)
def test_each_of_the_papers_scores_detects(guards, fresh, attacked, name, method, least):
    assert auroc(guards[name], fresh[:500], attacked[method]) > least


def test_default_catches_nine_in_ten_and_beats_the_paper(guards, attacked):
    worst = {
        name: min(guards[name](images).flagged.double().mean() for images in attacked.values())
        for name in ("default", "meetsafe")
    }
    assert worst["default"] > max(0.9, worst["meetsafe"])


@pytest.mark.parametrize("scale", [1e-15, 1e15])
@pytest.mark.parametrize("name", ["default", "lrd"])
def test_detection_does_not_depend_on_the_scale_of_features(
    model, clean, fresh, attacked, name, scale
):
    options = {"detector": name} | ({"layer": "logits"} if name == "lrd" else {})
    plain, scaled = (
        auroc(fit(net, clean[:400], **options), fresh[:300], attacked["ddn"])
        for net in (model, Wrapped(model, lambda z: scale * z))
    )
    assert scaled == pytest.approx(plain, abs=0.03)


def test_options_are_checked(model, clean):
    with pytest.raises(ValueError, match=r"unknown detector 'best'.*default"):
        fit(model, clean, detector="best")
    with pytest.raises(ValueError, match="no option 'layer'"):
        fit(model, clean, layer="blocks.1")
    for wrong in ({"components": 0}, {"neighbours": "many"}, {"bits": -1}, {"literal": "no"}):
        with pytest.raises(ValueError, match=f"{next(iter(wrong))} must be"):
            fit(model, clean, detector="meetsafe", **wrong)
