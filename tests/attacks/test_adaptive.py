import pytest
import torch
from helpers import Wrapped, fit, task_on
from torch import nn

import meetsafe
from meetsafe.attacks.budget import Budget
from meetsafe.attacks.descent import orthogonal, selective
from meetsafe.attacks.objective import Response
from meetsafe.detection.base import Detector
from meetsafe.detection.heads.tail_maximum import TailMaximum
from meetsafe.detection.registry import DETECTORS
from meetsafe.detection.signals.base import Signal


@pytest.fixture(scope="module")
def few(correct):
    return correct[0][:16], correct[1][:16]


def evasion(guard, few, method="adaptive", **options):
    result = meetsafe.attack(guard, *few, method, norm="linf", eps="40/255", **options)
    return result.success.double().mean()


@pytest.mark.parametrize("name", DETECTORS)
def test_it_evades_every_detector(guards, few, name):
    assert evasion(guards[name], few, steps=50, queries=0) > 0.9


def test_it_beats_an_attacker_who_ignores_the_guard(guard, model, few):
    unaware = meetsafe.attack(model, *few, "pgd", eps="40/255")
    assert guard(unaware.images).flagged.all()


def test_equation_8_returns_an_evasion_or_the_clean_image(guards, few):
    guard, options = (
        guards["squeezing"],
        {"steps": 60, "rounds": 3, "weight": 1.0, "step_size": 0.1},
    )
    result = meetsafe.attack(guard, *few, "cw", **options)
    assert result.success.sum() >= 8
    assert torch.equal(result.images[~result.success], few[0][~result.success])


def test_it_finds_the_one_class_that_passes(model, clean, few, monkeypatch):
    class OnlyBags(Signal):
        names = ("not-a-bag",)

        def forward(self, images, trace, classifier):
            return (trace.label != 8).float()[:, None]

    monkeypatch.setitem(DETECTORS, "bags", lambda: Detector([OnlyBags()], TailMaximum()))
    guard = fit(model, clean[model(clean).argmax(1) == 8], detector="bags")
    others = [part[few[1] != 8] for part in few]
    assert evasion(guard, others, "pgd") < 0.5
    assert evasion(guard, others, steps=30, queries=0) > 0.9


def test_square_takes_over_when_gradients_are_masked(model, clean, few):
    guard = fit(Wrapped(model, torch.Tensor.detach), clean[:200], detector="lrd", layer="logits")
    assert evasion(guard, few, steps=5, queries=0) < 0.3
    assert evasion(guard, few, steps=5, queries=500) > 0.5


@pytest.mark.filterwarnings("ignore::meetsafe.MeetSafeWarning")
def test_a_random_model_is_attacked_through_its_noise(model, few):
    net = nn.Sequential(Wrapped(nn.Identity(), lambda x: x + 0.05 * torch.randn_like(x)), model)
    first, again = (
        meetsafe.attack(net, *few, "adaptive", eps="40/255", steps=10, queries=0) for _ in range(2)
    )
    assert torch.equal(first.images, again.images)
    assert first.success.double().mean() > 0.9


@pytest.mark.parametrize(
    ("rule", "lead", "expected"),
    [
        (selective, -1, [1, 0]),
        (selective, 1, [-1, -1]),
        (orthogonal, -1, [0.5, -0.5]),
        (orthogonal, 1, [0, -1]),
    ],
)
def test_rules_by_hand(rule, lead, expected):
    leaf = torch.zeros(1, 1, 1, 2, requires_grad=True)
    first, second = leaf.view(2, 1, 1)
    response = Response(torch.cat([0 * first, lead + first], 1), 1 + first + second)
    task = task_on(None, leaf.detach(), torch.tensor([0]), Budget("l2", 1))
    assert rule(task, response, leaf)[1].flatten().tolist() == pytest.approx(expected, abs=1e-6)


def test_a_noise_floor_on_flat_backgrounds_does_not_stall_the_search(model, clean, few):
    def line_art(images):
        return (images > 0.3).float()

    guard, images = fit(model, line_art(clean[:400])), line_art(few[0][:10])
    labels, options = guard(images).label, {"steps": 30, "queries": 0, "targets": 1}
    result = meetsafe.attack(guard, images, labels, "adaptive", norm="l2", eps=4, **options)
    assert result.success.sum() >= 8
