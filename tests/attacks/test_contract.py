"""What holds for every registered attack, in each of its norms."""

import pytest
import torch
from helpers import Wrapped, fit, on_grid, write_folder
from PIL import Image

import meetsafe
from meetsafe import MeetSafeWarning
from meetsafe.attacks.field.common import OwnBudget
from meetsafe.attacks.registry import ATTACKS
from meetsafe.data.geometry import to_pixels
from meetsafe.models import assets
from meetsafe.ops.margins import margin

BUDGETS = {"linf": 51 / 255, "l2": 5.0}
every_attack = pytest.mark.parametrize(
    ("method", "norm"), [(name, norm) for name, kind in ATTACKS.items() for norm in kind.norms]
)


ENOUGH = {
    "cw": {"steps": 60, "rounds": 2, "weight": 1.0, "step_size": 0.1},
    "perc-al": {"steps": 60},
    "shadow": {"steps": 60},
    "square": {"steps": 600},
    "universal": {"steps": 30},
    "patch": {"area": 0.25},
    "universal-patch": {"steps": 30, "area": 0.5},
    "colour": {"mix": 1.0},
}
BRIEF = {"fgsm": {}, "cw": {"steps": 3, "rounds": 2}, "adaptive": {"steps": 3, "queries": 5}}
BRIEF |= {"spatial": {"tries": 2}, "colour": {"tries": 2}, "corruption": {}}
# These cannot fit a change to each image, or only a rough one, so they win less often.
ROUGH = {"coarse", "universal-patch", "spatial", "colour", "corruption"}


class Colour(Wrapped):
    """The grey model behind three channels, since some attacks need colour."""

    def forward(self, images):
        return self.inner(images.mean(1, keepdim=True))


@pytest.fixture(scope="module")
def model():
    return Colour(assets.model(), None)


@pytest.fixture(scope="module")
def guard(model, clean):
    return fit(model, clean[:200].expand(-1, 3, -1, -1))


@pytest.fixture(scope="module")
def few(correct):
    return correct[0][:12].repeat(1, 3, 1, 1), correct[1][:12]


def run(model, few, method, norm, **options):
    usual = {"norm": norm, "eps": eps_for(method, norm)}
    if method == "transfer":
        usual["source"] = Colour(assets.model(), None)
    return meetsafe.attack(model, *few, method, **usual | options)


def eps_for(method, norm):
    return None if issubclass(ATTACKS[method], OwnBudget) else BUDGETS[norm]


def brief(method):
    return BRIEF.get(method, {"steps": 3})


@every_attack
@pytest.mark.parametrize("targeted", [False, True])
def test_results_are_8_bit_inside_the_budget_and_rechecked(model, few, method, norm, targeted):
    images, labels = few
    target = (labels + 1) % 10 if targeted else None
    result = run(model, few, method, norm, target=target, **ENOUGH.get(method, {}))
    distance = (result.images - images).flatten(1).norm(torch.inf if norm == "linf" else 2, 1)
    predicted = model(result.images).argmax(1)
    assert on_grid(result.images)
    assert 0 <= result.images.min() <= result.images.max() <= 1
    assert torch.allclose(result.distance, distance)
    assert distance.max() <= (eps_for(method, norm) or 1) + 1e-5
    assert torch.equal(result.success, predicted == target if targeted else predicted != labels)
    if method in ROUGH and targeted:
        assert margin(model(result.images), target).mean() > margin(model(images), target).mean()
    else:
        is_weak = method in ROUGH or (method in {"fgsm", "square"} and targeted)
        assert result.success.sum() >= (1 if is_weak else 8)


@every_attack
def test_only_a_harmless_class_is_a_win(model, few, method, norm):
    (images, labels), harmless = few, torch.tensor([int(few[1][0]), 8])
    result = run(model, few, method, norm, harmless=harmless.tolist(), **ENOUGH.get(method, {}))
    others, logits = (
        ~torch.isin(labels, harmless),
        torch.stack([model(images), model(result.images)]),
    )
    assert torch.equal(result.success, torch.isin(logits[1].argmax(1), harmless) & others)
    assert torch.equal(result.images[~others], images[~others])
    before, after = logits.log_softmax(2)[:, others][..., harmless].logsumexp(2).mean(1)
    assert after > before
    if method not in ROUGH | {"fgsm", "square", "universal"}:
        assert result.success.sum() >= 0.7 * others.sum()


@every_attack
def test_success_on_a_guard_means_wrong_and_not_flagged(guard, few, method, norm):
    result = run(guard, few, method, norm, **brief(method))
    verdict = guard(result.images)
    assert torch.equal(result.success, (verdict.label != few[1]) & ~verdict.flagged)


@every_attack
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_mode_changes_nothing(model, few, method, norm, mode):
    expected = run(model, few, method, norm, **brief(method))
    with mode():
        found = run(model, [part.clone() for part in few], method, norm, **brief(method))
        assert not torch.is_grad_enabled()
        assert torch.is_inference_mode_enabled() == (mode is torch.inference_mode)
    assert torch.equal(found.images, expected.images)


@every_attack
@pytest.mark.parametrize(
    "spoil", [lambda z: z + (z - z.detach()).sqrt() * 0, lambda z: z.detach(), lambda z: z * 1e30]
)
@pytest.mark.filterwarnings("ignore:.*needs gradients")
def test_broken_gradients_leave_images_finite(model, few, method, norm, spoil):
    result = run(Wrapped(model, spoil), few, method, norm, **brief(method))
    assert result.images.isfinite().all()
    assert torch.equal(result.success, model(result.images).argmax(1) != few[1])


def test_the_seed_decides_random_starts(model, few):
    first, again, other = (
        run(model, few, "pgd", "linf", steps=1, seed=s).images for s in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_predictions_stand_in_for_missing_labels(model, few):
    with pytest.warns(MeetSafeWarning, match="predictions stand in"):
        found = run(model, (few[0], None), "fgsm", "linf")
    assert torch.equal(found.images, run(model, few, "fgsm", "linf").images)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("pgd", {}, "needs a budget"),
        ("pgd", {"eps": "8/255", "steps": 0}, "steps must"),
        ("pgd", {"eps": "8/255", "target": 10}, "target must"),
        ("pgd", {"eps": "8/255", "stepz": 1}, "unknown option 'stepz'; did you mean 'steps'"),
        ("pgd", {"eps": "8/255", "harmless": [10]}, "harmless must"),
        ("pgd", {"eps": "8/255", "harmless": 1, "target": 1}, "not both"),
        ("pgd", {"eps": "8/255", "harmless": range(10)}, "not all of them"),
        ("ddn", {"norm": "linf"}, "works in l2"),
        ("pdg", {}, "unknown attack"),
    ],
)
def test_bad_arguments_are_refused(model, few, method, options, message):
    with pytest.raises(ValueError, match=message):
        meetsafe.attack(model, *few, method, **options)


def test_images_that_are_all_harmless_are_refused(model, few):
    with pytest.raises(ValueError, match="nothing to attack"):
        meetsafe.attack(model, few[0], [3] * 12, eps="8/255", harmless=3)


def test_perc_al_refuses_a_grey_model(correct):
    with pytest.raises(ValueError, match="RGB"):
        meetsafe.attack(assets.model(), *correct, "perc-al")


@pytest.mark.parametrize("method", ["deepfool", "ddn", "cw"])
def test_least_norm_attacks_survive_being_saved(model, few, method, tmp_path):
    result = meetsafe.attack(model, *few, method, **ENOUGH.get(method, {}))
    reread = [to_pixels(Image.open(path)) for path in write_folder(tmp_path, result.images)]
    assert (model(torch.stack(reread) / 255).argmax(1) != few[1]).all()


@pytest.mark.parametrize("method", ["deepfool", "ddn", "cw"])
def test_least_norm_attacks_leave_a_misclassified_image_alone(model, few, method):
    result = meetsafe.attack(model, few[0], (few[1] + 1) % 10, method, **brief(method))
    assert result.success.all()
    assert result.distance.max() == 0


@pytest.mark.parametrize("method", ["ddn", "cw"])
def test_an_l2_search_is_held_to_an_l_infinity_budget(model, few, method):
    result = meetsafe.attack(
        model, *few, method, norm="linf", eps="30/255", **ENOUGH.get(method, {})
    )
    assert (result.images - few[0]).abs().max() <= 30 / 255 + 1e-6
    assert result.success.sum() >= 10


def test_a_model_built_in_inference_mode_can_be_attacked(model, few):
    with torch.inference_mode():
        found = run(Colour(assets.model(), None), few, "fgsm", "linf")
    assert torch.equal(found.images, run(model, few, "fgsm", "linf").images)
