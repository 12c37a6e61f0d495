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

# For each detector: an attack, and the least AUROC and share caught. Chance is 0.5 and 0.1.
FLOORS = {
    "default": ("pgd", 0.98, 0.95),
    "meetsafe": ("pgd", 0.9, 0.75),
    "bayes": ("ddn", 0.9, 0.9),
    "lrd": ("pgd", 0.93, 0.85),
    "squeezing": ("ddn", 0.9, 0.75),
    "whitening": ("fgsm", 0.78, 0.27),
    "lof": ("pgd", 0.87, 0.65),
    "lrd-brisque": ("pgd", 0.98, 0.95),
    "kde-bu": ("fgsm", 0.9, 0.7),
    "lid": ("fgsm", 0.9, 0.75),
    "mahalanobis": ("pgd", 0.87, 0.6),
    "i-defender": ("pgd", 0.9, 0.85),
    "exm": ("fgsm", 0.95, 0.9),
    "brisque-svm": ("pgd", 0.98, 0.95),
}


def successes(model, images, labels, method, eps):
    result = meetsafe.attack(model, images, labels, method, eps=eps)
    return result.images[result.success]


@pytest.fixture(scope="module")
def attacked(correct):
    budgets = {"fgsm": "25/255", "pgd": "25/255", "ddn": None}
    return {name: successes(assets.model(), *correct, name, eps) for name, eps in budgets.items()}


def caught(guard, images):
    return guard(images).flagged.double().mean()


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


@every_detector
def test_each_detector_catches_the_attack_that_suits_it(guards, clean, fresh, attacked, name):
    assert name in FLOORS, f"give {name} a detection floor"
    method, least_auroc, least_caught = FLOORS[name]
    guard = guards[name]
    if name == "lof":
        # Half of the clean images have all ten default units at zero, and this score divides
        # by the distances between such images. The logits have no ties.
        guard = fit(assets.model(), clean, detector=name, layer="logits")
    assert auroc(guard, fresh[:500], attacked[method]) > least_auroc
    assert caught(guard, attacked[method]) > least_caught


@pytest.mark.parametrize(
    ("method", "eps", "least"),
    [("fgsm", "2/255", 0.6), ("pgd", "2/255", 0.5), ("pgd", "4/255", 0.6)],
)
def test_small_budgets_are_caught(guards, model, correct, method, eps, least):
    images = successes(model, *correct, method, eps)
    assert len(images) > 20
    for name in ("default", "squeezing"):
        assert caught(guards[name], images) > least


@pytest.mark.parametrize(
    ("method", "eps", "floors"),
    [
        ("pgd", "16/255", {"default": 0.9, "meetsafe": 0.45, "lrd-brisque": 0.9}),
        ("pgd", "4/255", {"default": 0.6, "squeezing": 0.6, "brisque-svm": 0.85}),
        ("ddn", None, {"default": 0.9, "squeezing": 0.7, "bayes": 0.9}),
    ],
)
def test_attacks_on_colour_images_are_caught(fashion, model, method, eps, floors):
    tints = 0.7 + 0.3 * torch.rand(1750, 3, 1, 1, generator=torch.Generator().manual_seed(0))
    images, labels = (fashion[0][:1750] * tints * 255).round() / 255, fashion[1][1500:1750]
    # Pooling over the channels turns the images grey for the bundled model.
    net = torch.nn.Sequential(torch.nn.AvgPool3d((3, 1, 1)), model).eval()
    right = net(images[1500:]).argmax(1) == labels
    attacked = successes(net, images[1500:][right][:100], labels[right][:100], method, eps)
    assert len(attacked) > 20
    for name, least in floors.items():
        guard = fit(net, images[:500], detector=name)
        assert caught(guard, images[1500:]) < 0.2
        assert caught(guard, attacked) > least, name


def test_default_catches_nine_in_ten_and_beats_the_paper(guards, attacked):
    worst = {
        name: min(caught(guards[name], images) for images in attacked.values())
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
