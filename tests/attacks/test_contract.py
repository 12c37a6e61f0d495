"""What holds for every registered attack, in each of its norms."""

import pytest
import torch
from helpers import Wrapped, on_grid

import meetsafe
from meetsafe import MeetSafeWarning
from meetsafe.attacks.registry import ATTACKS

BUDGETS = {"linf": 51 / 255, "l2": 3.0}
every_attack = pytest.mark.parametrize(
    ("method", "norm"), [(name, norm) for name, kind in ATTACKS.items() for norm in kind.norms]
)


@pytest.fixture(scope="module")
def few(correct):
    return correct[0][:12], correct[1][:12]


def run(model, few, method, norm, **options):
    return meetsafe.attack(model, *few, method, **{"norm": norm, "eps": BUDGETS[norm]} | options)


def brief(method):
    return {"steps": 3} if hasattr(ATTACKS.make(method), "steps") else {}


@every_attack
@pytest.mark.parametrize("targeted", [False, True])
def test_results_are_8_bit_inside_the_budget_and_rechecked(model, few, method, norm, targeted):
    images, labels = few
    target = (labels + 1) % 10 if targeted else None
    result = run(model, few, method, norm, target=target)
    distance = (result.images - images).flatten(1).norm(torch.inf if norm == "linf" else 2, 1)
    predicted = model(result.images).argmax(1)
    assert on_grid(result.images)
    assert 0 <= result.images.min() <= result.images.max() <= 1
    assert torch.allclose(result.distance, distance)
    assert distance.max() <= BUDGETS[norm] + 1e-5
    assert torch.equal(result.success, predicted == target if targeted else predicted != labels)
    assert result.success.sum() >= (1 if method == "fgsm" else 8)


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
        ("pgd", {"eps": "8/255", "stepz": 1}, "no option 'stepz'"),
        ("ddn", {"norm": "linf"}, "works in l2"),
        ("pdg", {}, "unknown attack"),
    ],
)
def test_bad_arguments_are_refused(model, few, method, options, message):
    with pytest.raises(ValueError, match=message):
        meetsafe.attack(model, *few, method, **options)
